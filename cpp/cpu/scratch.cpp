#include "cpu/scratch.h"

#include <memory>
#include <new>

namespace anyattn::cpu {
namespace {

class Scratch {
 public:
  std::byte* get(size_t bytes) {
    if (bytes > bytes_ || !memory_) {
      memory_.reset();
      memory_.reset(static_cast<std::byte*>(operator new(bytes, kAlignment)));
      bytes_ = bytes;
    }
    return memory_.get();
  }

  void trim() {
    if (bytes_ > kMostKept) memory_.reset();
  }

 private:
  static constexpr std::align_val_t kAlignment{64};
  static constexpr size_t kMostKept = size_t{16} << 20;
  struct Free {
    void operator()(std::byte* memory) const { operator delete(memory, kAlignment); }
  };

  std::unique_ptr<std::byte, Free> memory_;
  size_t bytes_ = 0;
};

thread_local Scratch scratch;

}  // namespace

std::byte* thread_scratch(size_t bytes) { return scratch.get(bytes); }

void trim_thread_scratch() { scratch.trim(); }

}  // namespace anyattn::cpu

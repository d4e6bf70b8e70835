// cpp/cpu/amx.h for any processor, from the instructions' definitions in Intel's manual.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "cpu/rows.h"

namespace anyattn::cpu::ANYATTN_ISA::amx {

class Session {
 public:
  using Tile = Vector<float>[16];

  Session() { current_ = this; }
  ~Session() { current_ = nullptr; }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  static Tile& tile(int index) {
    if (current_ == nullptr) std::abort();  // the processor would fault
    return current_->tiles_[index];
  }

 private:
  static inline thread_local Session* current_ = nullptr;
  Tile tiles_[8];
};

template <int kTile>
void zero() {
  std::memset(Session::tile(kTile), 0, sizeof(Session::Tile));
}

template <int kTile>
void load(const void* from, int64_t row_bytes) {
  for (int row = 0; row < 16; ++row)
    std::memcpy(&Session::tile(kTile)[row], static_cast<const char*>(from) + row * row_bytes, 64);
}

template <int kTile>
void store(void* to, int64_t row_bytes) {
  for (int row = 0; row < 16; ++row)
    std::memcpy(static_cast<char*>(to) + row * row_bytes, &Session::tile(kTile)[row], 64);
}

template <int kC, int kA, int kB>
void add_product() {
  const auto half = [](Vector<float> pairs, int which) {
    const Vector<uint32_t> bits = bits_as<Vector<uint32_t>>(pairs) >> 16 * which << 16;
    return bits_as<Vector<float>>((bits & 0x7f800000) == 0 ? 0 : bits);  // subnormals are flushed
  };
  for (int row = 0; row < 16; ++row) {
    Vector<float> sums[2] = {};
    for (int which = 0; which < 2; ++which) {
      const Vector<float> a = half(Session::tile(kA)[row], which);
      for (int i = 0; i < 16; ++i) sums[which] += a[i] * half(Session::tile(kB)[i], which);
    }
    Session::tile(kC)[row] += sums[0] + sums[1];
  }
}

inline Vector<uint16_t> narrow(Vector<float> first, Vector<float> second) {
  const BFloat16<float>::Stored halves[] = {BFloat16<float>::narrow(first),
                                            BFloat16<float>::narrow(second)};
  return __builtin_bit_cast(Vector<uint16_t>, halves);
}

}  // namespace anyattn::cpu::ANYATTN_ISA::amx

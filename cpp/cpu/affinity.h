// The cores that a thread may run on.
#pragma once

#ifdef __linux__
#include <sched.h>
#endif

#include <algorithm>
#include <thread>

namespace anyattn::cpu {

class Affinity {
 public:
#ifdef __linux__
  /// The calling thread's.
  Affinity() : known_(sched_getaffinity(0, sizeof(cores_), &cores_) == 0) {}

  [[nodiscard]] int count() const { return known_ ? CPU_COUNT(&cores_) : every_core(); }

  /// Moves the calling thread, whose affinity this is, to `other`'s cores.
  void follow(const Affinity& other) {
    if (!other.known_ || CPU_EQUAL(&cores_, &other.cores_)) return;
    if (sched_setaffinity(0, sizeof(cores_), &other.cores_) == 0) *this = other;
  }

 private:
  cpu_set_t cores_{};
  bool known_;
#else
  [[nodiscard]] int count() const { return every_core(); }
  void follow(const Affinity&) {}

 private:
#endif
  static int every_core() {
    return std::max(static_cast<int>(std::thread::hardware_concurrency()), 1);
  }
};

}  // namespace anyattn::cpu

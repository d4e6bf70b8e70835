// Kernels that start before the one ahead of them in the stream has ended. See runtime::Grid.
#pragma once

#include <cstdint>

#include "ptx/warp.cuh"

namespace anyattn::ptx {

/// A thread of such a kernel must call this before it touches global memory, unless only to read
/// what the kernel just before had itself waited for. Some thread must in any case. The next kernel
/// may then start in turn. The compiler may move an `__ldg` above this, so none may read what the
/// kernel just before wrote.
ANYATTN_DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// The same, but the next kernel starts only when each CTA has admitted it, or ended.
ANYATTN_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel start. One that is not worth a gap of its own does so at once.
ANYATTN_DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// A word, which only grows, by which one CTA tells another that its earlier writes can be seen.
ANYATTN_DEVICE void raise_release(uint32_t* word, uint32_t value) {
  asm volatile("red.release.gpu.global.max.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}
/// Returns what it held. Unlike an atomic that acquires, this lets the thread go on meanwhile.
ANYATTN_DEVICE uint32_t raise(uint32_t* word, uint32_t value) {
  asm volatile("atom.relaxed.gpu.global.max.u32 %0, [%1], %0;"
               : "+r"(value)
               : "l"(word)
               : "memory");
  return value;
}
/// Makes up for that, once the answer has come.
ANYATTN_DEVICE void acquire() { asm volatile("fence.acquire.gpu;" ::: "memory"); }
ANYATTN_DEVICE uint32_t load_acquire(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

/// Keeps ptxas from dropping loads that are only meant to fill a cache. With a sleep in place of
/// the profiler's event, it would take all the code that follows for divergent.
ANYATTN_DEVICE void pretend_to_use(uint32_t loaded) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, 0x5eed5eed; @p pmevent 0; }" ::"r"(loaded));
}

/// Has a warp fetch all of a kernel's argument at once. Otherwise each first use of a part of it
/// waits for L2, one after another.
template <class Argument>
ANYATTN_DEVICE void prefetch_argument(const Argument& argument) {
  constexpr uint32_t kLine = 64;
  uint32_t all = 0;
#pragma unroll
  for (uint32_t first = 0; first < sizeof(Argument); first += kLine * kLanes) {
    const uint32_t byte = min(first + lane_index() * kLine, uint32_t{sizeof(Argument) - 4});
    all |= reinterpret_cast<const uint32_t*>(&argument)[byte / 4];
  }
  pretend_to_use(all);
}

}  // namespace anyattn::ptx

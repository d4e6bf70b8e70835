// Warps and warpgroups: who runs, with how many registers, and when.
#pragma once

#include <cstdint>

#define ANYATTN_DEVICE __device__ __forceinline__

namespace anyattn::ptx {

inline constexpr int kLanes = 32;
inline constexpr uint32_t kAllLanes = 0xffffffff;

/// For Blackwell, ptxas works out more from threadIdx ahead of a loop, and then spills it.
#if __CUDA_ARCH__ >= 1000
inline constexpr bool kHoistsEagerly = true;
#else
inline constexpr bool kHoistsEagerly = false;
#endif

/// Tells the compiler that all lanes agree, so that what follows can live in uniform registers.
ANYATTN_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

/// Emits nothing, but stops the compiler from moving uses of a register across a fence or a wait.
ANYATTN_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
ANYATTN_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

/// Emits nothing, and leaves the register with no value that the compiler need keep.
ANYATTN_DEVICE void forget(float& value) { asm volatile("" : "=f"(value)); }

ANYATTN_DEVICE int warp_index() { return uniform(threadIdx.x / kLanes); }
ANYATTN_DEVICE int lane_index() { return threadIdx.x % kLanes; }

ANYATTN_DEVICE bool all_lanes(bool holds) { return __all_sync(kAllLanes, holds); }

template <class T>
ANYATTN_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

/// The value held by the lane whose index is this one's XOR `mask`.
template <class T>
ANYATTN_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}

/// Every lane gets it, and it is always taken in the same order.
template <class T>
ANYATTN_DEVICE T sum_over_warp(T x) {
  for (int step = 1; step < kLanes; step *= 2) x += shuffle_xor(x, step);
  return x;
}

/// The sum over this lane and those below it.
ANYATTN_DEVICE uint32_t sum_up_to_lane(uint32_t x) {
  for (int step = 1; step < kLanes; step *= 2) {
    const uint32_t below = __shfl_up_sync(kAllLanes, x, step);
    if (lane_index() >= step) x += below;
  }
  return x;
}

/// The value held by the lane that has this one's place in that quad, a run of four lanes.
ANYATTN_DEVICE uint32_t shuffle_from_quad(uint32_t value, int quad) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, 0x031f, 0xffffffff;" : "+r"(value) : "r"(4 * quad));
  return value;
}

/// True in one lane of a converged warp.
ANYATTN_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

/// One lane runs a last job, and then the warp ends. Since its lanes never meet again, ptxas lets
/// the job use the uniform registers.
template <class Job>
ANYATTN_DEVICE void run_alone(Job job) {
  if (!elect_one()) asm volatile("exit;");
  job();
  asm volatile("exit;");
  __builtin_unreachable();
}

/// Warpgroups trade registers within what the block got at launch. All four warps must call.
template <int kCount>
ANYATTN_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
ANYATTN_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

/// Named barriers, which open once `threads` have arrived or synced. Id 0 is __syncthreads's.
ANYATTN_DEVICE void barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
ANYATTN_DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace anyattn::ptx

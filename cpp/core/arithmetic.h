// Small arithmetic that host and device code share.
#pragma once

#include <cstdint>

// Always inlined: the CPU kernels are compiled once per instruction set, and the linker would
// hand one of their out-of-line copies to every caller.
#ifdef __CUDACC__
#define ANYATTN_INLINE __host__ __device__ __forceinline__
#else
#define ANYATTN_INLINE __attribute__((always_inline)) inline
#endif

namespace anyattn::core {

/// For a >= 0 and b > 0. Cannot overflow.
template <class T>
ANYATTN_INLINE constexpr T ceil_div(T a, T b) {
  return a == 0 ? 0 : (a - 1) / b + 1;
}

template <class T>
ANYATTN_INLINE constexpr T round_up(T a, T multiple) {
  return ceil_div(a, multiple) * multiple;
}

template <class T>
ANYATTN_INLINE constexpr T clamp(T x, T low, T high) {
  const T raised = x < low ? low : x;
  return raised > high ? high : raised;
}

}  // namespace anyattn::core

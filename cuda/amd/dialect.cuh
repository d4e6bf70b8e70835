// The words of CUDA C++ that the shared kernels use.
//
// hip_runtime.h has them too, but through ROCm's device libraries. These need only the intrinsics,
// so they build with any ROCm, and the emulator runs the same definitions.
#pragma once

#include <bit>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include "amd/intrinsics.cuh"

#define __grid_constant__
#define threadIdx ::anyattn::amd::thread_index()
#define blockIdx ::anyattn::amd::block_index()
#define blockDim ::anyattn::amd::block_size()
#define gridDim ::anyattn::amd::grid_size()

namespace anyattn {

// clang-format off
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };
// clang-format on

ANYATTN_DEVICE void __syncthreads() { amd::sync_block(); }
ANYATTN_DEVICE void __syncwarp() { amd::sync_wave(); }

template <class T>
ANYATTN_DEVICE T __ldg(const T* from) {
  return *amd::in_global(from);
}
template <class T>
ANYATTN_DEVICE T atomicAdd(T* to, std::type_identity_t<T> x) {
  return amd::atomic_add(to, x);
}
template <class T>
ANYATTN_DEVICE T atomicMax(T* to, std::type_identity_t<T> x) {
  return amd::atomic_max(to, x);
}
template <class T>
ANYATTN_DEVICE T atomicMin(T* to, std::type_identity_t<T> x) {
  return amd::atomic_min(to, x);
}
template <class T>
ANYATTN_DEVICE T atomicOr(T* to, std::type_identity_t<T> x) {
  return amd::atomic_or(to, x);
}

/// As in CUDA, a signed and an unsigned number are compared as unsigned.
template <class A, class B, class Both = std::common_type_t<A, B>>
ANYATTN_DEVICE Both min(A a, B b) {
  return static_cast<Both>(a) < static_cast<Both>(b) ? a : b;
}
template <class A, class B, class Both = std::common_type_t<A, B>>
ANYATTN_DEVICE Both max(A a, B b) {
  return static_cast<Both>(a) > static_cast<Both>(b) ? a : b;
}

ANYATTN_DEVICE int __clz(uint32_t x) { return x == 0 ? 32 : __builtin_clz(x); }

/// 0xff for each byte that differs.
ANYATTN_DEVICE uint32_t __vcmpne4(uint32_t a, uint32_t b) {
  const uint32_t x = a ^ b, tops = (((x & 0x7f7f7f7f) + 0x7f7f7f7f) | x) & 0x80808080;
  return (tops >> 7) * 0xff;
}

ANYATTN_DEVICE float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
ANYATTN_DEVICE float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
ANYATTN_DEVICE float floorf(float x) { return __builtin_floorf(x); }
ANYATTN_DEVICE float fminf(float a, float b) { return __builtin_fminf(a, b); }
ANYATTN_DEVICE float fabsf(float x) { return __builtin_fabsf(x); }
ANYATTN_DEVICE float ceilf(float x) { return __builtin_ceilf(x); }
ANYATTN_DEVICE float __fdividef(float a, float b) { return a * amd::reciprocal(b); }
ANYATTN_DEVICE float __expf(float x) { return amd::exp2(x * std::numbers::log2e_v<float>); }
ANYATTN_DEVICE float __log2f(float x) { return amd::log2(x); }
ANYATTN_DEVICE float __logf(float x) { return amd::log2(x) * std::numbers::ln2_v<float>; }
ANYATTN_DEVICE float logf(float x) { return __logf(x); }

/// Near 0 the quotient would lose its digits, so there it is Taylor's series.
ANYATTN_DEVICE float tanhf(float x) {
  float series = 21844.F / 6081075;
  for (const float term : {-1382.F / 155925, 62.F / 2835, -17.F / 315, 2.F / 15, -1.F / 3})
    series = fmaf(series, x * x, term);
  return fabsf(x) < 0.5F ? fmaf(series * x * x, x, x) : 1 - __fdividef(2, __expf(2 * x) + 1);
}

}  // namespace anyattn

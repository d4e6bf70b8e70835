// Arithmetic instructions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "ptx/warp.cuh"

namespace anyattn {

using bf16 = __nv_bfloat16;
using fp16 = __half;

namespace ptx {

/// 2^x to 2 ulp, in one instruction. Results under 2^-126 become 0.
ANYATTN_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Unlike fminf, this keeps a NaN.
ANYATTN_DEVICE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

/// An atomic that returns nothing.
ANYATTN_DEVICE void add_to_global(float4* to, float4 x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(x.x), "f"(x.y),
               "f"(x.z), "f"(x.w)
               : "memory");
}

/// Rounds two floats to T, into one register.
template <class T>
ANYATTN_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

}  // namespace ptx
}  // namespace anyattn

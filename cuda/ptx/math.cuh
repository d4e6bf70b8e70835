// Arithmetic instructions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <type_traits>

#include "ptx/warp.cuh"

namespace anyattn {

using bf16 = __nv_bfloat16;
using fp16 = __half;
using fp8 = __nv_fp8_e4m3;

namespace ptx {

ANYATTN_DEVICE int bits_of(float x) { return __float_as_int(x); }

/// 2^x to 2 ulp, in one instruction. Results under 2^-126 become 0.
ANYATTN_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// In one instruction, with a relative error under 2^-11.
ANYATTN_DEVICE float tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// 2 * bits + (x > limit), through the carry flag.
ANYATTN_DEVICE uint32_t shift_in_greater(uint32_t bits, uint32_t x, uint32_t limit) {
  asm("{.reg .u32 t; add.cc.u32 t, %1, %2; addc.u32 %0, %0, %0;}"
      : "+r"(bits)
      : "r"(x), "r"(~limit));
  return bits;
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

ANYATTN_DEVICE void add_to_global(float* to, float x) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(x) : "memory");
}

/// For an aligned pair.
ANYATTN_DEVICE void add_to_global(float* to, float first, float second) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float2*>(to), {first, second});
#else
  add_to_global(to, first), add_to_global(to + 1, second);
#endif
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

template <class T>
ANYATTN_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<T, bf16>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  } else {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  }
}

/// For `widen`, where no instruction does it. In a bfloat16's places the bits mean 2^-120 of their
/// value. NaN's then mean 480, the only value that overflows when multiplied by 1.125 x 2^119.
ANYATTN_DEVICE uint32_t widen_to_bfloat16(uint32_t two) {
  const auto fma = [](uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
  };
  asm("prmt.b32 %0, %0, 0, 0x9180;" : "+r"(two));  // each in a half, under copies of its sign
  const uint32_t x = fma(two << 4 & 0x87f087f0, 0x7b807b80, 0x80008000);
  return fma(fma(x, 0x7b107b10, 0x80008000), 0, x);
}

/// Two float8 as two T, exactly.
template <class T>
ANYATTN_DEVICE uint32_t widen(uint16_t two) {
  uint32_t halves;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(two));
#else
  if constexpr (std::is_same_v<T, bf16>) return widen_to_bfloat16(two);
  // In a float16's places the bits mean 2^-8 of their value. NaN's then mean 480, the only value
  // that overflows when multiplied by 144, and infinity times 0 is NaN.
  const uint32_t spread = __byte_perm(two, 0, 0x1404);  // each in its half's high byte
  halves = (spread & 0x80008000) | (spread >> 1 & 0x3f803f80);
  __half2& x = reinterpret_cast<__half2&>(halves);
  x = __hmul2(x, __float2half2_rn(256));
  x = __hfma2(__hmul2(x, __float2half2_rn(144)), __float2half2_rn(0), x);
#endif
  if constexpr (std::is_same_v<T, fp16>) return halves;
  const float2 wide = unpack<fp16>(halves);
  return pack<T>(wide.x, wide.y);
}

}  // namespace ptx
}  // namespace anyattn

// The narrow types, and arithmetic. See ptx/math.cuh for the meanings.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>

#include "amd/dialect.cuh"

namespace anyattn {

using fp16 = _Float16;

struct bf16 {
  uint16_t bits;

  bf16() = default;
  /// The nearest, or the even one of two.
  ANYATTN_DEVICE bf16(float x) {
    const auto wide = std::bit_cast<uint32_t>(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  ANYATTN_DEVICE operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

/// e4m3 as the frameworks store it, which is not gfx942's own. Shifted into a float16's places,
/// the bits mean 2^-8 of their value.
struct fp8 {
  uint8_t bits;

  fp8() = default;
  /// The same rounding, up to 448.
  ANYATTN_DEVICE fp8(float x) {
    const float size = __builtin_fminf(fabsf(x), 448);
    // Adding this leaves three bits after the point.
    const float shifter =
        0x1p20F * std::bit_cast<float>(std::bit_cast<uint32_t>(fmaxf(size, 0x1p-6F)) & 0x7f800000);
    const auto half = static_cast<fp16>((size + shifter - shifter) * 0x1p-8F);
    bits = x != x ? 0x7f : std::bit_cast<uint16_t>(half) >> 7 | (__builtin_signbit(x) ? 0x80 : 0);
  }
  ANYATTN_DEVICE operator float() const {
    const uint16_t half = (bits & 0x80) << 8 | (bits & 0x7f) << 7;
    return (bits & 0x7f) == 0x7f ? NAN : 0x1p8F * std::bit_cast<fp16>(half);
  }
};

namespace amd {

ANYATTN_DEVICE int bits_of(float x) { return std::bit_cast<int>(x); }
ANYATTN_DEVICE float tanh(float x) { return tanhf(x); }

ANYATTN_DEVICE uint32_t shift_in_greater(uint32_t bits, uint32_t x, uint32_t limit) {
  return 2 * bits + (x > limit);
}

/// Only `a` may be NaN.
ANYATTN_DEVICE float min_or_nan(float a, float b) { return a > b ? b : a; }

ANYATTN_DEVICE void add_to_global(float* to, float x) { atomic_add(in_global(to), x); }
ANYATTN_DEVICE void add_to_global(float* to, float first, float second) {
  add_to_global(to, first), add_to_global(to + 1, second);
}

template <class T>
ANYATTN_DEVICE uint32_t pack(float low, float high) {
  return std::bit_cast<uint32_t>(std::array<T, 2>{static_cast<T>(low), static_cast<T>(high)});
}

template <class T>
ANYATTN_DEVICE float2 unpack(uint32_t pair) {
  const auto [low, high] = std::bit_cast<std::array<T, 2>>(pair);
  return {static_cast<float>(low), static_cast<float>(high)};
}

template <class T>
ANYATTN_DEVICE uint32_t widen(uint16_t two) {
  const auto [low, high] = std::bit_cast<std::array<fp8, 2>>(two);
  return pack<T>(low, high);
}

}  // namespace amd
}  // namespace anyattn

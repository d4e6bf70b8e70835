// A warp's own matrix product: c += a b, where c is 16 x 8 and each row of a is 32 bytes long.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ptx/math.cuh"

namespace anyattn::ptx {

#define ANYATTN_MMA(shape, type)                                             \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type                \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

/// A float is read as TF32: its last 13 bits are ignored.
template <class T>
ANYATTN_DEVICE void mma(float* c, const uint32_t* a, const uint32_t* b) {
  if constexpr (std::is_same_v<T, bf16>) {
    ANYATTN_MMA("m16n8k16", "bf16");
  } else if constexpr (std::is_same_v<T, fp16>) {
    ANYATTN_MMA("m16n8k16", "f16");
  } else {
    ANYATTN_MMA("m16n8k8", "tf32");
  }
}

#undef ANYATTN_MMA

}  // namespace anyattn::ptx

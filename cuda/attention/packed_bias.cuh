// A bias as the shared-bias kernels read it. support/pack_bias.cu writes it before each kernel,
// with that kernel's rows, so that a tile's part of a block is one run of memory:
//
//   [block of columns] [plane] [16 rows] [16 columns] [lane] 16 bytes
//
// A lane finds its 8 elements of a 16 x 16 patch in the order of its scores. In float32 they take
// two planes, and are already times log2(e). A bias that hides its key is -inf, and so are the keys
// that pad the last mask block.
//
// Its gradient is added up in `dbias_accum`, in the fragments of attention/accum.cuh.
#pragma once

#include <cstdint>
#include <numbers>

#include "core/problem/problem.h"
#include "tile/registers.cuh"

namespace anyattn::attention {

ANYATTN_DEVICE float2 in_base_2(float2 bias) {
  return {bias.x * std::numbers::log2e_v<float>, bias.y * std::numbers::log2e_v<float>};
}

/// Its sizes count 16 bytes.
struct BiasLayout {
  static constexpr uint32_t kPatch = tile::kWarpRows;

  uint32_t rows, block_columns, planes;
  uint64_t plane_size = size_of_rows(rows);

  BiasLayout(const core::Problem& p, core::Side side, int block_columns)
      : rows(core::round_up<uint32_t>(side == core::Side::kKeys ? p.keys : p.queries,
                                      core::Problem::kMaskBlock)),
        block_columns(block_columns),
        planes(size_of(p.packed_bias.dtype) / 2) {}

  ANYATTN_INLINE uint64_t size_of_rows(uint32_t count) const {
    return uint64_t{count} * (block_columns / 8);
  }

  /// Where a patch starts in a head's first plane. The block's size is a power of 2.
  ANYATTN_DEVICE uint64_t place(uint32_t row, uint32_t column) const {
    const uint32_t within = column & (block_columns - 1);
    return uint64_t{(column - within) / 8 * planes} * rows + size_of_rows(row) +
           within / kPatch * ptx::kLanes;
  }
};

/// Makes a warp's block of base-2 exponents from this lane's vector(plane, patch).
template <class T, int kColumns, class Vector>
ANYATTN_DEVICE void unpack_bias(bool is_float32, Vector vector, tile::Accumulator<kColumns>& to) {
  constexpr int kPatches = kColumns / BiasLayout::kPatch;
  const auto set = [&](int patch, int pair, float2 x) {
    to.values[8 * patch + 2 * pair] = x.x, to.values[8 * patch + 2 * pair + 1] = x.y;
  };
  if (sizeof(T) == sizeof(float) || is_float32) {
#pragma unroll
    for (int i = 0; i < kPatches; ++i) {
      const auto a = reinterpret_cast<const float4&>(vector(0, i));
      const auto b = reinterpret_cast<const float4&>(vector(1, i));
      set(i, 0, {a.x, a.y}), set(i, 1, {a.z, a.w}), set(i, 2, {b.x, b.y}), set(i, 3, {b.z, b.w});
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPatches; ++i) {
      const auto scaled = [](uint32_t pair) { return in_base_2(ptx::unpack<T>(pair)); };
      const uint4 pairs = vector(0, i);
      set(i, 0, scaled(pairs.x)), set(i, 1, scaled(pairs.y));
      set(i, 2, scaled(pairs.z)), set(i, 3, scaled(pairs.w));
    }
  }
}

/// One plane of a tile's block, in shared memory.
template <int kRows, int kColumns>
struct alignas(128) BiasPlane {
  uint4 patches[kRows / BiasLayout::kPatch][kColumns / BiasLayout::kPatch][ptx::kLanes];

  /// A warp reads its rows. A bias of float32 goes on in the `second` plane.
  template <class T>
  ANYATTN_DEVICE void read(int warp, bool is_float32, const BiasPlane& second,
                           tile::Accumulator<kColumns>& to) const {
    const auto vector = [&](int plane, int patch) -> const uint4& {
      return (plane == 0 ? patches : second.patches)[warp][patch][ptx::lane_index()];
    };
    unpack_bias<T>(is_float32, vector, to);
  }
};

}  // namespace anyattn::attention

// A bias as the kernels that work in strips read it. portable/pack_bias.cu writes it before each
// sweep, with that sweep's rows, so that a tile's part of a block is one run of memory:
//
//   [block of columns] [plane] [16 rows] [16 columns] [lane] 16 bytes
//
// A lane finds its 8 elements of a 16 x 16 patch in the order of its scores. In float32 they take
// two planes. A bias that hides its key is -inf, and so are the keys that pad the last cell.
//
// Its gradient is added up in `dbias_sums`, in the pieces of attention/sums.cuh.
#pragma once

#include <cstdint>
#include <numbers>

#include "core/problem.h"
#include "ptx/tma.cuh"
#include "tile/registers.cuh"

namespace anyattn::attention {

/// Its sizes count 16 bytes.
struct BiasLayout {
  static constexpr uint32_t kPatch = tile::kWarpRows;

  uint32_t rows, block_columns, planes;

  BiasLayout(const core::Problem& p, core::Side side, int block_columns)
      : rows(core::round_up<uint32_t>(side == core::Side::kKeys ? p.keys : p.queries,
                                      core::Problem::kCell)),
        block_columns(block_columns),
        planes(size_of(p.packed_bias.dtype) / 2) {}

  ANYATTN_DEVICE uint64_t plane_size() const { return size_of_rows(rows); }
  ANYATTN_DEVICE uint64_t size_of_rows(uint32_t count) const {
    return uint64_t{count} * (block_columns / 8);
  }

  /// Where a patch starts in a head's first plane. The block's size is a power of 2.
  ANYATTN_DEVICE uint64_t place(uint32_t row, uint32_t column) const {
    const uint32_t within = column & (block_columns - 1);
    return uint64_t{(column - within) / 8 * planes} * rows + size_of_rows(row) +
           within / kPatch * ptx::kLanes;
  }
};

/// One plane of a tile's block, in shared memory.
template <int kRows, int kColumns>
struct alignas(128) BiasPlane {
  static constexpr int kPatches = kColumns / BiasLayout::kPatch;

  uint4 patches[kRows / BiasLayout::kPatch][kPatches][ptx::kLanes];

  /// A warp reads its rows of a bias of T, as base-2 exponents.
  template <class T>
  ANYATTN_DEVICE void read_pairs(int warp, tile::Accumulator<kColumns>& to) const {
    read(warp, [&](int patch, int i, uint32_t word) {
      const float2 pair = ptx::unpack<T>(word);
      to.values[8 * patch + 2 * i] = pair.x * kLog2e;
      to.values[8 * patch + 2 * i + 1] = pair.y * kLog2e;
    });
  }

  /// The same for one of float32, of which this is half.
  template <int kPlane>
  ANYATTN_DEVICE void read_floats(int warp, tile::Accumulator<kColumns>& to) const {
    read(warp, [&](int patch, int i, uint32_t word) {
      to.values[8 * patch + 4 * kPlane + i] = __uint_as_float(word) * kLog2e;
    });
  }

 private:
  static constexpr float kLog2e = std::numbers::log2e_v<float>;

  template <class Use>
  ANYATTN_DEVICE void read(int warp, Use use) const {
#pragma unroll
    for (int patch = 0; patch < kPatches; ++patch) {
      const uint4 words = patches[warp][patch][ptx::lane_index()];
      use(patch, 0, words.x), use(patch, 1, words.y), use(patch, 2, words.z),
          use(patch, 3, words.w);
    }
  }
};

}  // namespace anyattn::attention

#include <cmath>
#include <cstdint>
#include <utility>

#include "attention/bias.cuh"
#include "attention/packed_bias.cuh"
#include "attention/real.cuh"
#include "support/chunks.cuh"
#include "support/pack_bias.h"

namespace anyattn::support {
namespace {

using attention::BiasLayout;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr int kPatchesAtOnce = 2;
#else
[[maybe_unused]] constexpr int kPatchesAtOnce = 1;  // two would spill
#endif

/// A warp takes 16 rows of a mask block. Adjacent warps take its heads, which are often adjacent in
/// memory, and a Chunk's token counts all of a head's patches.
template <class Given, class Packed>
struct PackBias {
  static constexpr int kMaskBlock = core::Problem::kMaskBlock, kPatch = BiasLayout::kPatch;
  static constexpr float kLargest = 0x1p127f;  // times log2(e), still finite

  core::Operand bias, packed;  // the bias's tokens are the rows
  BiasLayout layout;
  uint32_t rows, columns, mask_blocks;
  bool rows_are_keys;

  __device__ void operator()(const Chunk& at) const {
    const uint32_t index = at.token, row = index / mask_blocks * kPatch,
                   first = index % mask_blocks * kMaskBlock;
    const Given* from = bias.row_of<const Given>(at.batch, row + tile::row_of(0), at.head);
    uint4* to = reinterpret_cast<uint4*>(packed.row_of<Packed>(at.batch, 0, at.head));
#pragma unroll kPatchesAtOnce
    for (uint32_t column = first; column < first + kMaskBlock; column += kPatch)
      write(to + layout.place(row, column) + ptx::lane_index(), read(from, row, column).values);
  }

  /// `from` is this lane's first row.
  __device__ tile::Accumulator<kPatch> read(const Given* from, uint32_t row,
                                            uint32_t column) const {
    from += (column + tile::column_of(0)) * bias.strides.column;
    tile::Accumulator<kPatch> patch{};
    patch.transform([&](float, int half, int n) {
      const bool has_row = row + tile::row_of(half) < rows;
      const bool has_column = column + tile::column_of(n) < columns;
      const int64_t step =
          8 * half * bias.strides.token + (n / 2 * 8 + n % 2) * bias.strides.column;
      const float padding = (rows_are_keys ? has_row : has_column) ? 0 : -INFINITY;
      return has_row && has_column ? static_cast<float>(from[step]) : padding;
    });
    patch.transform(
        [](float x, int, int) { return attention::effective(ptx::min_or_nan(x, kLargest)); });
    return patch;
  }

  __device__ void write(uint4* to, const float (&x)[8]) const {
    if constexpr (sizeof(Packed) == 2) {
      *to = {ptx::pack<Packed>(x[0], x[1]), ptx::pack<Packed>(x[2], x[3]),
             ptx::pack<Packed>(x[4], x[5]), ptx::pack<Packed>(x[6], x[7])};
    } else {
#pragma unroll
      for (int plane = 0; plane < 2; ++plane) {
        const float2 a = attention::in_base_2({x[4 * plane], x[4 * plane + 1]});
        const float2 b = attention::in_base_2({x[4 * plane + 2], x[4 * plane + 3]});
        *reinterpret_cast<float4*>(to + plane * layout.plane_size) = {a.x, a.y, b.x, b.y};
      }
    }
  }
};

template <class Given, class Packed>
void pack(const core::Launch& launch, core::Side side, int block) {
  const core::Problem& p = launch.problem;
  core::Operand bias = p.bias;
  core::Extents own = p.extents_of(bias);
  if (side == core::Side::kKeys)
    std::swap(bias.strides.token, bias.strides.column), std::swap(own.token, own.column);
  const BiasLayout layout(p, side, block);
  const auto rows = static_cast<uint32_t>(own.token), columns = static_cast<uint32_t>(own.column);
  const uint32_t mask_blocks = core::ceil_div<uint32_t>(columns, core::Problem::kMaskBlock);
  for_each_warp({own.batch, int64_t{layout.rows} / BiasLayout::kPatch * mask_blocks, own.head, 1},
                launch.device, launch.context,
                PackBias<Given, Packed>{bias, p.packed_bias, layout, rows, columns, mask_blocks,
                                        side == core::Side::kKeys});
}

}  // namespace

void pack_bias(const core::Launch& launch, core::Side side, int columns) {
  const core::Problem& p = launch.problem;
  attention::with_type(p.bias.dtype, [&]<class Given>(Given) {
    if constexpr (sizeof(Given) == 2) {
      if (p.packed_bias.dtype == p.bias.dtype) return pack<Given, Given>(launch, side, columns);
    }
    pack<Given, float>(launch, side, columns);
  });
}

}  // namespace anyattn::support

// Float32 rows that many CTAs add to.
//
// They are stored as an NVIDIA warp holds them, in fragments of 16 rows by 8 columns with four
// floats for each lane. An addition then covers whole cache lines, as L2 needs to keep up.
#pragma once

#include "attention/accum_order.h"
#include "attention/work.cuh"
#include "core/problem/problem.h"
#include "tile/registers.cuh"

namespace anyattn::attention {

struct AccumFragment {
  static constexpr int kRows = core::Problem::kAccumRows, kColumns = core::Problem::kAccumColumns;
  static constexpr int kLanes = 32, kFloats = kRows * kColumns;

  float4 lanes[kLanes];

  /// An element's place in a row of fragments that are kByValue.
  ANYATTN_DEVICE static constexpr uint32_t by_value(uint32_t row, uint32_t column) {
    const uint32_t value = row / 8 * 2 + column % 2, lane = row % 8 * 4 + column % kColumns / 2;
    return column / kColumns * kFloats + value * kLanes + lane;
  }
};

/// The first of the fragments that hold a token's row.
ANYATTN_DEVICE AccumFragment* first_fragment(const core::Operand& sums, core::Batch batch,
                                             uint32_t token, int64_t head) {
  return reinterpret_cast<AccumFragment*>(
      sums.row_of<float>(batch, token - token % AccumFragment::kRows, head));
}

/// The row of `dq_accum` for a column of a work on the key side.
ANYATTN_DEVICE uint32_t accum_row(const Work& work, int column, const core::Problem& p) {
  return p.first_accum_row(work.batch_inner, work.first_column) + column;
}

/// Adds some rows of a warp's tile to sums that are kByValue. Each 16 of its columns go `kEvery`
/// times 16 after those before. Only `count` fragments exist from `to` on.
template <int kEvery, int kColumns>
ANYATTN_DEVICE void add_by_value(AccumFragment* to, int count, core::Span rows,
                                 tile::Accumulator<kColumns>& terms) {
  if (!rows.covers({0, AccumFragment::kRows})) {
    if ((rows & core::Span{0, AccumFragment::kRows}).empty()) return;
    terms.transform(
        [&](float x, int half, int) { return rows.contains(tile::row_of(half)) ? x : 0; });
  }
  float* mine = reinterpret_cast<float*>(to);
  if constexpr (isa::kLanes == AccumFragment::kLanes) {
    mine += isa::lane_index();
  } else {
    mine += AccumFragment::by_value(tile::row_of(0), tile::column_of(0));
    count -= tile::column_of(0) / AccumFragment::kColumns;
  }
#pragma unroll
  for (int n = 0; n < terms.kPerRow; n += tile::kRun) {
    const int column = tile::across(n) / 16 * 16 * kEvery + tile::across(n) % 16;
    if (column / AccumFragment::kColumns >= count) return;
#pragma unroll
    for (int i = 0; i < tile::kHalves * tile::kRun; ++i) {
      const int half = i / tile::kRun, step = i % tile::kRun;
      isa::add_to_global(mine + AccumFragment::by_value(tile::down(half), column + step),
                         terms.at(half, n + step));
    }
  }
}

}  // namespace anyattn::attention

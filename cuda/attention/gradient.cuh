// The backward pass's arithmetic on a block of scores.
//
//   P = exp(scale * S - lse)      dS = P * (dP - delta)      delta = rowsum(dO * O) - dlse
#pragma once

#include "ptx/math.cuh"
#include "tile/registers.cuh"

namespace anyattn::attention {

/// What the backward pass needs of a query, and of the next one. TMA's rows are at least this long,
/// and a lane that holds two adjacent queries gets both in one load.
struct alignas(16) Statistics {
  float lse_log2[2];
  float delta[2];
};

/// The statistics of a warp's rows, when those are queries. They stay in registers.
struct RowStatistics {
  tile::PerRow lses, deltas;

  ANYATTN_DEVICE explicit RowStatistics(const Statistics* first)
      : lses{first[tile::row_of(0)].lse_log2[0], first[tile::row_of(1)].lse_log2[0]},
        deltas{first[tile::row_of(0)].delta[0], first[tile::row_of(1)].delta[0]} {}
  ANYATTN_DEVICE float lse_log2(int half, int) const { return lses[half]; }
  ANYATTN_DEVICE float delta(int half, int) const { return deltas[half]; }
};

/// Those of a block's columns, when the rows are keys. They stay in shared memory.
struct ColumnStatistics {
  const Statistics* first;

  ANYATTN_DEVICE float lse_log2(int, int n) const { return pair(n).lse_log2[n % 2]; }
  ANYATTN_DEVICE float delta(int, int n) const { return pair(n).delta[n % 2]; }
  ANYATTN_DEVICE const Statistics& pair(int n) const { return first[tile::column_of(n - n % 2)]; }
};

/// S becomes P. A huge lse has lost the digits that would keep the exponent from being positive,
/// so that is clamped.
template <int kColumns, class Source>
ANYATTN_DEVICE void to_weights(tile::Accumulator<kColumns>& scores, float scale_log2,
                               const Source& statistics) {
  scores.transform([&](float x, int half, int n) {
    return ptx::exp2(ptx::min_or_nan(fmaf(x, scale_log2, -statistics.lse_log2(half, n)), 0));
  });
}

/// dP becomes dP - delta.
template <int kColumns, class Source>
ANYATTN_DEVICE void centre(tile::Accumulator<kColumns>& slopes, const Source& statistics) {
  slopes.transform([&](float x, int half, int n) { return x - statistics.delta(half, n); });
}

/// That becomes dS.
template <int kColumns>
ANYATTN_DEVICE void weigh(tile::Accumulator<kColumns>& slopes,
                          const tile::Accumulator<kColumns>& weights) {
  slopes.transform([&](float x, int half, int n) { return weights.at(half, n) * x; });
}

}  // namespace anyattn::attention

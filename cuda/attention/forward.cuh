// The forward pass's steps on a warp's 16 queries, besides the products and the softmax.
//
// `share` says which 16 of the tile's. Those that are padding copy the last that is not, so that
// they neither need a mask of their own nor slow the softmax by seeing no key.
#pragma once

#include <cmath>

#include "attention/mask.cuh"
#include "attention/row_max.cuh"
#include "attention/softmax.cuh"
#include "attention/work.cuh"

namespace anyattn::attention {

/// The blocks whose scores these queries, none of them padding, can exponentiate as they come.
template <int kKeys, bool kMasked>
ANYATTN_DEVICE Span ready_blocks(const Work& work, Span queries, Scale scale) {
  Span keys = work.band.seen_by_all(queries);
  if (kMasked) keys = keys.within(work.columns);
  return uniform(scale.early == 1 ? Blocks<kKeys>{work.columns}.inside(keys) : Span{});
}

/// Readies any other block's scores.
template <int kKeys>
ANYATTN_DEVICE void scale_and_mask(tile::Accumulator<kKeys>& scores, const Work& work, int share,
                                   int block, Scale scale) {
  if (scale.early != 1) scores.scale(scale.early);
  const Span live = work.live_share(share, tile::kWarpRows);
  const auto seen_by = [&](int row) {
    return work.band.seen_by(live.begin + min(row, live.size() - 1));
  };
  Mask<kKeys>::of_spans(Blocks<kKeys>{work.columns}.start_of(block), seen_by)
      .apply(scores, -INFINITY);
}

/// For `return_max`, once a block's scores are masked.
template <int kKeys>
ANYATTN_DEVICE void note_max(const tile::Accumulator<kKeys>& scores, const Work& work, int share,
                             Scale scale, const core::Problem& p) {
  if (!p.row_max.present) return;
  const Span live = work.share(share, tile::kWarpRows) & work.band.rows();
  raise_row_max(scores, tile::in_each_row(scale.log2), live.size(), [&](int row) {
    return p.row_max.row_of<float>(work.batch(), work.first_row + live.begin + row, work.row_head);
  });
}

/// Turns the sums of weighted values into out, and returns lse. Of the `rows`, only the first
/// `live` are not padding. If there are sinks, `sink_of(half)` gives them.
template <int kColumns, class SinkOf>
ANYATTN_DEVICE tile::PerRow normalise(tile::Accumulator<kColumns>& out, RowTotals totals,
                                      float gain, int rows, int live, bool has_sinks,
                                      SinkOf sink_of) {
  tile::PerRow sinks = tile::in_each_row(-INFINITY);
  if (has_sinks) {
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) sinks[half] = sink_of(half);
    totals.add_sink(sinks);
  }
#pragma unroll
  for (float& inverse : totals.inverse) inverse *= gain;
  out.scale_rows(totals.inverse);
  if (isa::uniform(live < rows)) {
    out.transform([&](float x, int half, int) { return tile::row_of(half) < live ? x : 0; });
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      if (tile::row_of(half) >= live) totals.lse[half] = sinks[half];
    }
  }
  return totals.lse;
}

/// The same for some queries of one head.
template <int kColumns>
ANYATTN_DEVICE tile::PerRow normalise(tile::Accumulator<kColumns>& out, RowTotals totals,
                                      float gain, const Work& work, Span queries,
                                      const core::Problem& p) {
  return normalise(out, totals, gain, queries.size(), work.band.rows().end - queries.begin,
                   p.sinks.present,
                   [&](int) { return real_of(p.sinks, p.sinks_for(work.batch()), work.row_head); });
}

}  // namespace anyattn::attention

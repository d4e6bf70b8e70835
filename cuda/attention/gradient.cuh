// The backward pass's arithmetic on a block of scores.
//
//   P = exp(scale * S - lse)      dS = P * (dP - delta)      delta = rowsum(dO * O) - dlse
#pragma once

#include <cstdint>

#include "attention/mask.cuh"
#include "attention/work.cuh"
#include "tile/registers.cuh"

namespace anyattn::attention {

/// What one kernel computes. For wide heads, dK and dV do not fit in the registers together.
enum class Gradients { kQ, kKV, kK, kV, kQKV };

template <Gradients kGradients>
struct Computing {
  static constexpr bool kOfKeys = kGradients != Gradients::kQ;
  static constexpr bool kNeedsDs = kGradients != Gradients::kV;  ///< dQ or dK is computed
  static constexpr bool kValues = kOfKeys && kGradients != Gradients::kK;
  static constexpr bool kAddsDq = kGradients == Gradients::kQKV;
  static constexpr core::Side kSide = kOfKeys ? core::Side::kKeys : core::Side::kQueries;
};

/// What the backward pass needs of a query, and of the next one. TMA's rows are at least this long,
/// and a lane that holds two adjacent queries gets both in one load.
struct alignas(16) LseDelta {
  float lse_log2[2];
  float delta[2];
};

/// The LSE and delta of a warp's rows, when those are queries. They stay in registers.
struct RowLseDelta {
  tile::PerRow lses, deltas;

  ANYATTN_DEVICE explicit RowLseDelta(const LseDelta* first)
      : lses(tile::for_each_row([&](int half) { return first[tile::row_of(half)].lse_log2[0]; })),
        deltas(tile::for_each_row([&](int half) { return first[tile::row_of(half)].delta[0]; })) {}
  ANYATTN_DEVICE float lse_log2(int half, int) const { return lses[half]; }
  ANYATTN_DEVICE float delta(int half, int) const { return deltas[half]; }
};

/// Those of a block's columns, when the rows are keys. They stay in shared memory, which has the
/// item of every query, or of every second one.
template <int kEvery = 1>
struct ColumnLseDelta {
  const LseDelta* first;

  ANYATTN_DEVICE float lse_log2(int, int n) const { return pair(n).lse_log2[n % 2]; }
  ANYATTN_DEVICE float delta(int, int n) const { return pair(n).delta[n % 2]; }
  ANYATTN_DEVICE const LseDelta& pair(int n) const {
    return first[tile::column_of(n - n % 2) / kEvery];
  }
};

/// S becomes P. A huge lse has lost the digits that would keep the exponent from being positive,
/// so that is clamped.
template <int kColumns, class Source>
ANYATTN_DEVICE void to_weights(tile::Accumulator<kColumns>& scores, float scale_log2,
                               const Source& lse_delta) {
  scores.transform([&](float x, int half, int n) {
    return isa::exp2(isa::min_or_nan(fmaf(x, scale_log2, -lse_delta.lse_log2(half, n)), 0));
  });
}

/// dP becomes dP - delta.
template <int kColumns, class Source>
ANYATTN_DEVICE void centre(tile::Accumulator<kColumns>& dp, const Source& lse_delta) {
  dp.transform([&](float x, int half, int n) { return x - lse_delta.delta(half, n); });
}

/// S gains the policy's terms. If the kernel needs dS, dP is taken back through dropout and becomes
/// dP - delta.
template <bool kNeedsDs, bool kBiased>
ANYATTN_DEVICE void apply_policy(auto& policy, auto& scores, auto& dp, const auto& lse_delta) {
  if constexpr (kNeedsDs) {
    policy.undrop(dp);
    centre(dp, lse_delta);
    if (kBiased) __syncwarp();  // or the lses are loaded with the deltas, and held
    policy.add_terms(scores, dp);
  } else {
    policy.add_terms(scores);
  }
}

/// dP - delta becomes dS.
template <int kColumns>
ANYATTN_DEVICE void weigh(tile::Accumulator<kColumns>& dp,
                          const tile::Accumulator<kColumns>& weights) {
  dp.transform([&](float x, int half, int n) { return weights.at(half, n) * x; });
}

/// The blocks that need no `band_mask` for these rows.
template <int kColumns, bool kMasked>
ANYATTN_DEVICE Span unmasked_blocks(const Work& work, Span rows) {
  const bool live = !rows.empty() && work.band.rows().covers(rows);
  Span seen = work.band.seen_by_all(rows);
  if (kMasked) seen = seen.within(work.columns);
  return uniform(live ? Blocks<kColumns>{work.columns}.inside(seen) : Span{});
}

/// On the key side: how many of a block's first queries see no key at all. They may hold NaN.
template <int kColumns>
ANYATTN_DEVICE int leading_padding(const Work& work, int block) {
  const int first = work.band.seen_by(work.band.rows().begin).begin;
  return isa::uniform(first - Blocks<kColumns>{work.columns}.start_of(block));
}

/// Likewise for the keys before `kv_starts`, among the `index`-th `count` of the tile's.
ANYATTN_DEVICE int leading_padding(const Work& work, int index, int count) {
  return isa::uniform(min(work.band.rows().begin - work.share(index, count).begin, count));
}

/// For the `share`-th 16 of the tile's rows. It hides those that are padding. Apply it to dS as
/// well as P, since padding may have made dP or delta NaN.
template <int kColumns>
ANYATTN_DEVICE Mask<kColumns> band_mask(const Work& work, int share, int block) {
  const core::Band band = work.band;
  const uint32_t first = work.share(share, tile::kWarpRows).begin;
  return Mask<kColumns>::of_spans(Blocks<kColumns>{work.columns}.start_of(block), [&](int row) {
    const int index = min(first + row, static_cast<uint32_t>(band.rows().end - 1));
    const Span seen = band.seen_by(index);
    return Span{seen.begin,
                ((index == first + row) & (index >= band.rows().begin)) ? seen.end : seen.begin};
  });
}

}  // namespace anyattn::attention

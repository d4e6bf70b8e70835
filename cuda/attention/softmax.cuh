// Online softmax over a warp's 16 rows, one block of keys at a time.
//
// Softmax is the same whatever is subtracted from a row, so the running maximum is needed only to
// keep the weights in range. A row therefore keeps the maximum of its first block as its reference,
// and later blocks are exponentiated at once, with no maximum, no shuffle and no rescaling. Their
// sums show whether a weight grew too large. Only then is the reference moved and the block redone.
#pragma once

#include <cmath>
#include <numbers>
#include <type_traits>

#include "attention/real.cuh"
#include "core/problem/problem.h"
#include "tile/registers.cuh"

namespace anyattn::attention {

/// The call's scale, split so that the softmax's share is positive and far from float32's limits.
struct Scale {
  float log2;   ///< Turns a score into a base-2 exponent
  float early;  ///< Multiplies the scores before they are masked. 1 for any usual scale.

  ANYATTN_INLINE static Scale of(double scale) {
    constexpr double kLog2e = std::numbers::log2e;
    if (core::Problem::is_usual(scale)) return {static_cast<float>(scale * kLog2e), 1};
    return {kLog2e, narrowed(scale)};
  }
};

/// A softmax over some of a row's keys: the sum of its weights, 2^(scale * (score - reference)).
struct alignas(8) Partial {
  float reference = -INFINITY, sum = 0;

  /// What its weights must be multiplied by, to have a reference that is no lower.
  ANYATTN_DEVICE float factor_for(float higher, float scale) const {
    return reference == -INFINITY ? 0 : isa::exp2((reference - higher) * scale);
  }
};
using Partials = std::array<Partial, tile::kHalves>;

/// From the sums of each lane's weights.
ANYATTN_DEVICE Partials partials_of(tile::PerRow references, tile::PerRow sums) {
  Partials partials;
#pragma unroll
  for (int half = 0; half < tile::kHalves; ++half)
    partials[half] = {references[half], tile::row_sum(sums[half])};
  return partials;
}

/// What a row's output must be multiplied by, and the row's log-sum-exp.
struct RowTotals {
  tile::PerRow inverse;
  tile::PerRow lse;

  ANYATTN_DEVICE static RowTotals of(const Partials& whole, tile::PerRow scales) {
    constexpr float kLn2 = std::numbers::ln2_v<float>;
    RowTotals totals;
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const auto [reference, sum] = whole[half];
      totals.inverse[half] = sum == 0 ? 0 : __fdividef(1, sum);
      totals.lse[half] = fmaf(reference, scales[half] * kLn2, __log2f(sum) * kLn2);
    }
    return totals;
  }

  /// Counts one more logit, whose value is zero.
  ANYATTN_DEVICE void add_sink(tile::PerRow sinks) {
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const float sink = sinks[half], top = fmaxf(lse[half], sink);
      if (top == -INFINITY) continue;
      const float keys = __expf(lse[half] - top), total = keys + __expf(sink - top);
      inverse[half] *= __fdividef(keys, total);
      lse[half] = fmaf(__log2f(total), std::numbers::ln2_v<float>, top);
    }
  }
};

inline constexpr float kLargestWeight = 0x1p15f;  ///< Within float16

struct NoPause {
  ANYATTN_DEVICE void operator()() const {}
};

/// Sets each weight to 2^exponent(half, n), and returns the sums of this lane's. It calls `pause`
/// after the first half of the keys.
template <class T, int kKeys, class Exponent, class Pause = NoPause>
ANYATTN_DEVICE tile::PerRow exponentiate(tile::Fragment<T, kKeys>& weights, Exponent exponent,
                                         Pause pause = {}) {
  tile::PerRow sums;
#pragma unroll
  for (int n = 0; n < kKeys / 4; n += 2) {
    if (n == kKeys / 8) pause();
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const float a = isa::exp2(exponent(half, n)), b = isa::exp2(exponent(half, n + 1));
      sums[half] = n == 0 ? a + b : sums[half] + (a + b);
      weights.set_pair(half, n, a, b);
    }
  }
  return sums;
}

template <class T, int kKeys>
class OnlineSoftmax {
 public:
  using Scores = tile::Accumulator<kKeys>;
  using Weights = tile::Fragment<T, kKeys>;

  ANYATTN_DEVICE explicit OnlineSoftmax(float scale_log2)
      : OnlineSoftmax(tile::in_each_row(scale_log2), false) {}

  /// When one row's reference has to move, all the warp's do, which makes the next move rarer. If
  /// rows are `independent`, only that one does, and no row's bits depend on another's scores.
  ANYATTN_DEVICE OnlineSoftmax(tile::PerRow scales_log2, bool independent)
      : scales_(scales_log2), independent_(independent) {}

  /// Turns the first block's scores into weights.
  ANYATTN_DEVICE void start(Scores& scores, Weights& weights) {
    sum_ = recentre(scores, weights, tile::in_each_row<Flag>(true)).sums;
  }

  /// Turns a block's scores into weights, and rescales `out` if a reference has to move. A loop
  /// that has no `start` before it says which block is the `first`. Otherwise `out`, and the
  /// second half of the weights, are untouched until `pause` has returned.
  template <class Output, class Pause = NoPause>
  ANYATTN_DEVICE void advance(Scores& scores, Weights& weights, Output& out, bool first = false,
                              Pause pause = {}) {
    tile::PerRow sums;
    if (!first) sums = exponentiate(scores, weights, pause);
    if (first || !isa::all_lanes(total_of(sums) < kLargestWeight)) [[unlikely]] {  // NaN fails too
      auto moves = tile::in_each_row<Flag>(true);
      if (independent_ && !first) {
        moves = tile::for_each_row<Flag>(
            [&](int half) { return tile::row_max(sums[half] < kLargestWeight ? 0 : 1) != 0; });
      }
      const Recentred redone = recentre(scores, weights, moves);
      out.scale_rows(redone.correction);
#pragma unroll
      for (int half = 0; half < tile::kHalves; ++half) sum_[half] *= redone.correction[half];
      sums = redone.sums;
    }
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) sum_[half] += sums[half];
  }

  ANYATTN_DEVICE Partials partials() const { return partials_of(reference_, sum_); }

  /// A row that saw no key gets 0 and -inf.
  ANYATTN_DEVICE RowTotals finish() const { return RowTotals::of(partials(), scales_); }

 private:
  /// Clang keeps an array of one bool in scratch memory.
  using Flag = std::conditional_t<tile::kHalves == 1, int, bool>;

  static constexpr float kLargestOffset = 0x1p14f, kMostHeadroom = 40;

  struct Recentred {
    tile::PerRow correction;  // for all that was summed under the old reference
    tile::PerRow sums;
  };

  ANYATTN_DEVICE static float total_of(tile::PerRow sums) {
    return tile::kHalves == 1 ? sums.front() : sums.front() + sums.back();
  }

  template <class Pause = NoPause>
  ANYATTN_DEVICE tile::PerRow exponentiate(const Scores& scores, Weights& weights,
                                           Pause pause = {}) const {
    return attention::exponentiate(
        weights,
        [&](int half, int n) { return fmaf(scores.at(half, n), scales_[half], -offset_[half]); },
        pause);
  }

  /// The larger a score, the further a later one may pass it. bfloat16 has the range for weights
  /// that start far under 1, so peaked rows seldom move. A whole power of 2 keeps the top one
  /// exact.
  ANYATTN_DEVICE float with_headroom(float score, int half) const {
    if constexpr (!std::is_same_v<T, bf16>) return score;
    const float size = fabsf(score * scales_[half]), bits = floorf(fminf(2 * size, kMostHeadroom));
    return size < kLargestOffset / 8 ? score + __fdividef(bits, scales_[half]) : score;
  }

  /// Moves these rows' references up to this block's maximum, and exponentiates.
  ANYATTN_DEVICE Recentred recentre(Scores& scores, Weights& weights,
                                    std::array<Flag, tile::kHalves> moves) {
    Recentred result;
    tile::PerRow finite;
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const float highest =
          fmaxf(reference_[half], with_headroom(tile::row_max(scores.lane_max(half)), half));
      const float top = moves[half] ? highest : reference_[half];
      finite[half] = top == -INFINITY ? 0 : top;
      result.correction[half] = isa::exp2((reference_[half] - finite[half]) * scales_[half]);
      reference_[half] = top;
      offset_[half] = top * scales_[half];
    }
    // Scaling and subtracting in one instruction leaves the offset's rounding error in the
    // exponent, and for huge scores that is thousands. A warp with such a row, or with one that
    // has seen no key yet, subtracts first, and leaves an offset that sends the next block here.
    const bool tame =
        isa::all_lanes(fmaxf(fabsf(offset_.front()), fabsf(offset_.back())) < kLargestOffset);
    const auto wild = tile::for_each_row<Flag>(
        [&](int half) { return independent_ ? !(fabsf(offset_[half]) < kLargestOffset) : !tame; });
    if (!tame) [[unlikely]] {
      scores.transform([&](float x, int half, int) { return x - (wild[half] ? finite[half] : 0); });
      offset_ = tile::for_each_row([&](int half) { return wild[half] ? 0 : offset_[half]; });
    }
    result.sums = exponentiate(scores, weights);
    if (wild.front()) offset_.front() = -INFINITY;
    if (independent_ && wild.back()) offset_.back() = -INFINITY;
    return result;
  }

  tile::PerRow scales_;
  bool independent_;
  tile::PerRow reference_ = tile::in_each_row(-INFINITY);  // an unscaled score
  tile::PerRow offset_;                                    // the reference, scaled
  tile::PerRow sum_ = {};                                  // of this lane's weights
};

}  // namespace anyattn::attention

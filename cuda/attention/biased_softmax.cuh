// Online softmax for scores that have a bias, where subtracting a reference would take one more
// instruction for each of them.
//
// Floating point is as precise at any scale, so while a row's sum stays in range nothing is
// subtracted at all. Once a sum leaves it, the warp goes on as attention/softmax.cuh describes.
#pragma once

#include <cfloat>
#include <type_traits>

#include "attention/softmax.cuh"
#include "tile/warpgroup.cuh"

namespace anyattn::attention {

template <class T, int kKeys>
class BiasedSoftmax {
 public:
  using Scores = tile::Accumulator<kKeys>;
  using Weights = tile::Fragment<T, kKeys>;

  /// Turns the base-2 exponents, scale * scores + bias, into weights. hide(scores) must set those
  /// of masked keys to -inf. `out` is rescaled if a reference has to move.
  template <class Hide, int kColumns>
  ANYATTN_DEVICE void advance(Scores& scores, float scale, const Scores& bias, Hide hide,
                              Weights& weights, tile::Accumulator<kColumns>& out) {
    const auto exponent = [&](int half, int n) {
      return fmaf(scores.at(half, n), scale, bias.at(half, n));
    };
    if (!shifted_) {
      hide(scores);
      const tile::PerRow sums = exponentiate(weights, exponent);
      const float upper = sum_[0] + sums[0], lower = sum_[1] + sums[1];
      if (ptx::all_lanes(fminf(upper, lower) > kLeastSum && upper + lower < kGreatestSum)) {
        sum_ = {upper, lower};
        return;
      }
      shifted_ = true;
      if (sum_[0] == 0) reference_ = {-FLT_MAX, -FLT_MAX};  // it was the first block
      tile::pin(scores);  // or the exponents are kept for here, in registers of their own
    }
    scores.transform([&](float, int half, int n) { return exponent(half, n); });
    hide(scores);  // after the bias, which may be NaN there
    advance_shifted(scores, weights, out);
  }

  ANYATTN_DEVICE RowTotals finish() const { return RowTotals::of(sum_, reference_, 1); }

 private:
  // Of one lane. bfloat16 has float32's range, and leaves the values most of it.
  static constexpr float kLeastSum = std::is_same_v<T, bf16> ? 0x1p-50f : 0x1p-2f;
  static constexpr float kGreatestSum = std::is_same_v<T, bf16> ? 0x1p50f : kLargestWeight;

  template <int kColumns>
  ANYATTN_DEVICE void advance_shifted(const Scores& exponents, Weights& weights,
                                      tile::Accumulator<kColumns>& out) {
    const auto shifted = [&](int half, int n) { return exponents.at(half, n) - reference_[half]; };
    tile::PerRow sums = exponentiate(weights, shifted);
    if (!ptx::all_lanes(sums[0] + sums[1] < kLargestWeight)) [[unlikely]] {
      tile::PerRow correction;
#pragma unroll
      for (int half = 0; half < tile::kHalves; ++half) {
        const float top = tile::row_max(fmaxf(reference_[half], exponents.lane_max(half)));
        correction[half] = ptx::exp2(reference_[half] - top);
        reference_[half] = top, sum_[half] *= correction[half];
      }
      out.scale_rows(correction);
      sums = exponentiate(weights, shifted);
    }
    sum_[0] += sums[0], sum_[1] += sums[1];
  }

  tile::PerRow reference_ = {0, 0};
  tile::PerRow sum_ = {0, 0};  // of this lane's weights
  bool shifted_ = false;
};

}  // namespace anyattn::attention

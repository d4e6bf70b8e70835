// Online softmax for scores that have a bias, where subtracting a reference would take one more
// instruction for each of them.
//
// Floating point is as precise at any scale, so while a row's sum stays in range nothing is
// subtracted at all. Once a sum leaves it, the warp goes on as attention/softmax.cuh describes.
#pragma once

#include <cfloat>
#include <type_traits>

#include "attention/softmax.cuh"

namespace anyattn::attention {

template <class T, int kKeys>
class BiasedSoftmax {
 public:
  using Scores = tile::Accumulator<kKeys>;
  using Weights = tile::Fragment<T, kKeys>;

  /// Sets each weight to 2^exponent(half, n). If that fails, nothing has been counted, and this and
  /// all later blocks must be shifted.
  template <class Exponent>
  ANYATTN_DEVICE bool try_unshifted(Weights& weights, Exponent exponent) {
    const tile::PerRow sums = exponentiate(weights, exponent);
    const float upper = sum_[0] + sums[0], lower = sum_[1] + sums[1];
    if (!ptx::all_lanes(fminf(upper, lower) > kLeastSum && upper + lower < kGreatestSum))
      return false;
    sum_ = {upper, lower};
    return true;
  }

  ANYATTN_DEVICE void start_shifting() {
    if (sum_[0] == 0) reference_ = {-FLT_MAX, -FLT_MAX};  // no block has been counted
  }

  /// Turns base-2 exponents into weights, and rescales `out` if a reference has to move.
  template <int kColumns>
  ANYATTN_DEVICE void advance_shifted(Scores& exponents, Weights& weights,
                                      tile::Accumulator<kColumns>& out) {
    const auto shifted = [&](int half, int n) { return exponents.at(half, n) - reference_[half]; };
    tile::PerRow sums = exponentiate(weights, shifted);
    if (!ptx::all_lanes(sums[0] + sums[1] < kLargestWeight)) [[unlikely]] {
      // A finite score may have overflowed on its way to base 2.
      exponents.transform([](float x, int, int) { return ptx::min_or_nan(x, FLT_MAX); });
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

  ANYATTN_DEVICE RowTotals finish() const {
    return RowTotals::of(partials_of(reference_, sum_), tile::in_each_row(1.F));
  }

 private:
  // Of one lane. The other types leave the values most of float32's range.
  static constexpr float kLeastSum = std::is_same_v<T, fp16> ? 0x1p-2f : 0x1p-50f;
  static constexpr float kGreatestSum = std::is_same_v<T, fp16> ? kLargestWeight : 0x1p50f;

  tile::PerRow reference_ = {0, 0};
  tile::PerRow sum_ = {0, 0};  // of this lane's weights
};

}  // namespace anyattn::attention

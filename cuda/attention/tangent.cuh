// Forward mode's arithmetic on a warp's 16 queries. The forward pass has given O and lse, so the
// weights P need no running maximum, and both terms go into one sum: five products.
//
//   T = scale (tQ K^T + Q tK^T)    tlse = rowsum(P * T)    tO = (P * T) V + P tV - tlse O
#pragma once

#include <cmath>
#include <numbers>

#include "attention/gradient.cuh"
#include "attention/store.cuh"

namespace anyattn::attention {

class RowTangents {
 public:
  /// `share` says which 16 of the tile's rows.
  ANYATTN_DEVICE RowTangents(const Work& work, int share, const core::Problem& p) : share_(share) {
    const Span live = work.share(share, tile::kWarpRows) & work.band.rows();
    lses_ = tile::for_each_row([&](int half) {
      if (tile::row_of(half) >= live.size()) return INFINITY;
      const float lse = *p.lse.row_of<float>(
          work.batch(), work.first_row + live.begin + tile::row_of(half), work.row_head);
      return lse == -INFINITY ? INFINITY : lse * std::numbers::log2e_v<float>;
    });
  }

  ANYATTN_DEVICE float lse_log2(int half, int) const { return lses_[half]; }

  /// From a block's Q K^T and its tangent, to P and P * T.
  template <int kColumns>
  ANYATTN_DEVICE void weigh(tile::Accumulator<kColumns>& scores,
                            tile::Accumulator<kColumns>& tangents, const Work& work, int block,
                            bool is_unmasked, auto& policy, const auto& params) {
    policy.add_terms(scores, tangents);
    to_weights(scores, params.scale_log2, *this);
    tangents.scale(params.scale);
    attention::weigh(tangents, scores);
    const auto hide = [&](const auto& mask) { mask.apply(scores, 0), mask.apply(tangents, 0); };
    if (!is_unmasked) hide(band_mask<kColumns>(work, share_, block));
    policy.with_mask(hide);
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      float sum = 0;
#pragma unroll
      for (int n = 0; n < tangents.kPerRow; n += 2)
        sum += tangents.at(half, n) + tangents.at(half, n + 1);
      sums_[half] += sum;
    }
  }

  /// Turns the sum of both terms into tO, for the columns from the `first` on. It stores tlse.
  template <class T, int kColumns>
  ANYATTN_DEVICE void finish(tile::Accumulator<kColumns>& sum, float gain, int first,
                             const Work& work, const core::Problem& p) const {
    const tile::TileCoord at = work.coord_of_results(work.share(share_, tile::kWarpRows));
    const auto sees = [&](int half) { return lses_[half] != INFINITY; };
    tile::PerRow tlse = tile::for_each_row([&](int half) { return tile::row_sum(sums_[half]); });
    const auto subtract = [&](float out, int half, int n) {
      sum.at(half, n) = sees(half) ? fmaf(-tlse[half], out, gain * sum.at(half, n)) : 0;
    };
    const Rows out{p.out, at, first};
    const int columns = min(kColumns, p.value_dim - first);
    if (sizeof(T) == sizeof(float) || p.out.dtype == core::DType::kFloat32) {
      out.read<float, kColumns>(columns, subtract);
    } else {
      out.read<T, kColumns>(columns, subtract);
    }
    tlse = tile::for_each_row([&](int half) { return sees(half) ? tlse[half] : 0; });
    if (p.tlse.present && first == 0) Rows{p.tlse, at}.store(tlse);
  }

 private:
  int share_;
  tile::PerRow lses_;       // +inf for padding, and for a query that sees no key
  tile::PerRow sums_ = {};  // of this lane's P * T
};

}  // namespace anyattn::attention

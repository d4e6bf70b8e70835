// The forward pass on a bias group.
#pragma once

#include "attention/biased_softmax.cuh"
#include "portable/shared_bias/cta.cuh"

namespace anyattn::portable {

template <class Config>
class SharedBiasForward : public SharedBiasCta<Config> {
  using Base = SharedBiasCta<Config>;
  using Base::kSequences, Base::kMTiles, Base::kColumns, Base::p_, Base::group_;
  using T = typename Config::T;
  using Softmax = attention::BiasedSoftmax<T, kColumns>;

 public:
  using Base::Base;

  ANYATTN_DEVICE void run() const {
    typename Base::Result out[kSequences] = {};
    Softmax softmax[kSequences][kMTiles];
    uint32_t shifted = 0;  // a bit for each softmax
    Base::for_each_block([&](const auto& block, auto read_next_bias) {
#pragma unroll
      for (int m = 0; m < kSequences; ++m) {
        const uint64_t keys = group_.template keys<kColumns>(m, block.first);
        typename Base::Scores scores = {};
        Base::score(scores, block, m, Part::kQk);
        Base::add_bias(scores, block);
        if (m == kSequences - 1) read_next_bias();
        Base::mask(scores, keys, -INFINITY);
        typename Base::Operand weights;
#pragma unroll
        for (int i = 0; i < kMTiles; ++i) {
          const uint32_t bit = 1U << (m * kMTiles + i);
          if ((shifted & bit) == 0) {
            const auto exponent = [&](int half, int n) { return scores[i].at(half, n); };
            if (softmax[m][i].try_unshifted(weights[i], exponent)) continue;
            softmax[m][i].start_shifting(), shifted |= bit;
          }
          softmax[m][i].advance_shifted(scores[i], weights[i], out[m][i]);
        }
        Base::sum(out[m], weights, block, m, Part::kVDo);
      }
    });
    const core::Problem& problem = p_.problem;
#pragma unroll
    for (int each = 0; each < kSequences * kMTiles; ++each) {
      const int m = each / kMTiles, i = each % kMTiles;
      const attention::RowTotals totals = softmax[m][i].finish();
      out[m][i].scale_rows(totals.inverse);
      attention::Rows{problem.out, Base::rows_of(m, i)}.write<T>(out[m][i], problem.value_dim);
      if (problem.lse.present) attention::Rows{problem.lse, Base::rows_of(m, i)}.store(totals.lse);
    }
  }
};

}  // namespace anyattn::portable

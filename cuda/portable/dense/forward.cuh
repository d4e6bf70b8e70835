// The forward pass, on any card's matrix instructions. While one CTA exponentiates, another on the
// same multiprocessor keeps the tensor cores busy.
#pragma once

#include <array>
#include <cmath>
#include <utility>

#include "attention/forward.cuh"
#include "portable/dense/cta.cuh"

namespace anyattn::portable {

template <class Config>
class ForwardCta : public Cta<Config> {
  using T = typename Config::T;
  using Base = Cta<Config>;
  using Base::p_, Base::work;
  using Softmax = attention::OnlineSoftmax<T, Config::kColumns>;
  using Softmaxes = std::array<Softmax, Config::kMTiles>;

 public:
  using Base::Base;

  ANYATTN_DEVICE void run() const {
    Base::take_source();
    Softmaxes softmax = fresh(std::make_index_sequence<Config::kMTiles>());
    typename Config::Result out = {};
    if (!work().columns.empty()) mainloop(softmax, out);
#pragma unroll
    for (int i = 0; i < Config::kMTiles; ++i) store(i, softmax[i].finish(), out[i]);
  }

 private:
  template <size_t... kEach>
  ANYATTN_DEVICE Softmaxes fresh(std::index_sequence<kEach...>) const {
    return {(static_cast<void>(kEach), Softmax(p_.softmax_scale.log2))...};
  }

  ANYATTN_DEVICE void mainloop(Softmaxes& softmax, typename Config::Result& out) const {
    const int share = Config::first_share();
    const Span ready = attention::ready_blocks<Config::kColumns, Config::kGeneral>(
        work(), work().live_share(share / Config::kMTiles, Config::kWarpRows), p_.softmax_scale);
    bool first = true;
    Base::for_each_step(ready, [&](Step step, auto& loader, auto& policy) {
      typename Config::Scores scores = {};
      typename Config::Operand weights;
      loader.template score<kQk>(scores, step);  // S = Q K^T
      policy.add_terms(scores[0]);
      if (!Base::unmasked().contains(step.block)) {
#pragma unroll
        for (int i = 0; i < Config::kMTiles; ++i)
          attention::scale_and_mask(scores[i], work(), share + i, step.block, p_.softmax_scale);
      }
      policy.with_mask([&](const auto& mask) { mask.apply(scores[0], -INFINITY); });
      if (Config::kGeneral)
        attention::note_max(scores[0], work(), share, p_.softmax_scale, p_.problem);
#pragma unroll
      for (int i = 0; i < Config::kMTiles; ++i)
        softmax[i].advance(scores[i], weights[i], out[i], first);
      first = false;
      policy.drop(weights[0]);
      loader.template sum<kVDo>(out, tile::left_in(weights), step);  // O += P V
      loader.release(step);
    });
  }

  ANYATTN_DEVICE void store(int i, attention::RowTotals totals,
                            tile::Accumulator<Config::kResult>& out) const {
    const core::Problem& problem = p_.problem;
    const int first = Config::first_result();
    const tile::PerRow lse = attention::normalise(
        out, totals, Config::Policy::gain_of(work(), p_.policy), work(), Base::share(i), problem);
    Base::rows_of(problem.out, i, first)
        .template write<T>(out, min(Config::kResult, problem.value_dim - first));
    if (problem.lse.present && first == 0) Base::rows_of(problem.lse, i).store(lse);
  }
};

}  // namespace anyattn::portable

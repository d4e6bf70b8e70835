// Forward mode, on any card's matrix instructions. attention/tangent.cuh has the formula.
#pragma once

#include "attention/tangent.cuh"
#include "portable/dense/cta.cuh"

namespace anyattn::portable {

/// As SlicedLoader, but each slice comes with its tangent's.
template <class Config>
class JvpLoader : Copies<Config> {
  using T = typename Config::T;
  using Scores = typename Config::Scores;
  using Operand = typename Config::Operand;
  using Base = Copies<Config>;
  using Base::p_, Base::job_;
  static constexpr int kSlice = Config::kSlice;
  static constexpr bool kHoldsRows = Config::kBuffering == Buffering::kSliced;
  static_assert(!kHoldsRows || kSlice == Config::kDim);

  template <int kTokens>
  struct Pair {
    tile::Swizzled<T, kTokens, kSlice> primal, tangent;
  };

 public:
  struct Memory {
    Pair<Config::kColumns> columns[2];
    Pair<Config::kRows> rows[kHoldsRows ? 1 : 2];
  };

  ANYATTN_DEVICE JvpLoader(const Base& copies, Memory& memory, int first_block)
      : Base(copies), memory_(memory) {
    if (kHoldsRows) fetch_queries(0, 0);
    fetch_keys(first_block, 0);
  }

  /// Adds Q K^T, and its tangent.
  ANYATTN_DEVICE void score(Scores& scores, Scores& tangents, Step step) {
#pragma unroll 1
    for (int first = 0;; first += kSlice) {
      const int slot = take();
      const bool last = kHoldsRows || first + kSlice >= p_.problem.dim;
      last ? fetch_values(step.block, 0) : fetch_keys(step.block, first + kSlice);
      const auto add = [&](Scores& to, const auto& queries, const auto& keys) {
        p_.multiplier.template add<kSlice, Config::kColumns>(
            to, tile::left_in(queries, Config::first_row()), tile::right_in_transposed(keys));
      };
      const auto& q = memory_.rows[kHoldsRows ? 0 : slot];
      const auto& k = memory_.columns[slot];
      add(scores, q.primal, k.primal);
      add(tangents, q.tangent, k.primal);
      add(tangents, q.primal, k.tangent);
      if (last) return;
    }
  }

  /// Adds (P * T) V + P tV.
  ANYATTN_DEVICE void sum(typename Config::Result& result, const Operand& weights,
                          const Operand& weighed, Step step) {
#pragma unroll
    for (int first = 0; first < Config::kResult; first += kSlice) {
      const auto& v = memory_.columns[take()];
      if (first + kSlice < Config::kResult) {
        fetch_values(step.block, first + kSlice);
      } else if (step.next >= 0) {
        fetch_keys(step.next, 0);
      }
      const auto add = [&](const Operand& left, const auto& values) {
        p_.multiplier.template add<Config::kColumns, kSlice>(result, tile::left_in(left),
                                                             tile::right_in(values), first);
      };
      add(weighed, v.primal), add(weights, v.tangent);
    }
  }

 private:
  /// Returns the slot that was being filled. The other is then free.
  ANYATTN_DEVICE int take() {
    Base::await_copies();
    filling_ ^= 1;
    return filling_ ^ 1;
  }

  /// A tangent that the call lacks arrives as zeros.
  ANYATTN_DEVICE void copy(auto& to, const core::Operand& primal, const core::Operand& tangent,
                           int token, int head, Span rows, int first, int width) const {
    const auto start = [&](auto& tile, const core::Operand& from, int columns) {
      tile::start_copy<Config::kThreads>(
          tile, from.row_of<const T>(job_.work.batch(), token, head) + first, from.strides.token,
          rows, columns, isa::shuffle_xor(threadIdx.x, 0));
    };
    start(to.primal, primal, width - first);
    start(to.tangent, tangent.present ? tangent : primal, tangent.present ? width - first : 0);
  }

  ANYATTN_DEVICE void fetch_queries(int slot, int first) const {
    const attention::Work& work = job_.work;
    copy(memory_.rows[slot], p_.problem.q, p_.problem.tq, work.first_row + work.rows.begin,
         work.row_head, {0, (work.rows & work.band.rows()).size()}, first, p_.problem.dim);
  }

  ANYATTN_DEVICE void fetch_columns(const core::Operand& primal, const core::Operand& tangent,
                                    int block, int first, int width) const {
    const attention::Work& work = job_.work;
    const int start = attention::Blocks<Config::kColumns>{work.columns}.start_of(block);
    copy(memory_.columns[filling_], primal, tangent, work.first_column + start,
         work.column_heads.begin, {job_.seen.begin - start, job_.seen.end - start}, first, width);
    isa::commit_copies();
  }

  ANYATTN_DEVICE void fetch_keys(int block, int first) const {
    if (!kHoldsRows) fetch_queries(filling_, first);
    fetch_columns(p_.problem.k, p_.problem.tk, block, first, p_.problem.dim);
  }

  ANYATTN_DEVICE void fetch_values(int block, int first) const {
    fetch_columns(p_.problem.v, p_.problem.tv, block, Config::first_result() + first,
                  p_.problem.value_dim);
  }

  Memory& memory_;
  int filling_ = 0;
};

template <class Config>
class JvpCta : public Cta<Config> {
  using Base = Cta<Config>;
  using Base::p_, Base::work;

 public:
  using Base::Base;

  ANYATTN_DEVICE void run() const {
    using T = typename Config::T;
    const core::Problem& problem = p_.problem;
    Base::take_source();
    attention::RowTangents rows(work(), Config::first_share(), problem);
    typename Config::Result sum = {};
    if (!work().columns.empty()) mainloop(rows, sum);
    const int first = Config::first_result();
    rows.finish<T>(sum[0], p_.policy.gain, first, work(), problem);
    Base::rows_of(problem.tout, 0, first)
        .template write<T>(sum[0], min(Config::kResult, problem.value_dim - first));
  }

 private:
  ANYATTN_DEVICE void mainloop(attention::RowTangents& rows, typename Config::Result& sum) const {
    const Span unmasked =
        attention::unmasked_blocks<Config::kColumns, true>(work(), Base::share(0));
    Base::for_each_step(unmasked, [&](Step step, auto& loader, auto& policy) {
      typename Config::Scores scores = {}, tangents = {};
      loader.score(scores, tangents, step);
      rows.weigh(scores[0], tangents[0], work(), step.block, Base::unmasked().contains(step.block),
                 policy, p_);
      typename Config::Operand weights, weighed;
      weights[0].set(scores[0]), weighed[0].set(tangents[0]);
      policy.drop(weights[0]), policy.drop(weighed[0]);
      loader.sum(sum, weights, weighed, step);
    });
  }
};

}  // namespace anyattn::portable

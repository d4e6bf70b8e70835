// The backward pass of a call with `indices`, on any card's matrix instructions. It is the split
// method, so each result has one writer at a time, and every run gives the same bits.
#pragma once

#include "attention/store.cuh"
#include "portable/sparse/copies.cuh"
#include "portable/sparse/listing.cuh"
#include "portable/sparse/scores.cuh"

namespace anyattn::portable {

template <class Config>
struct SparseShared {
  using Loader = LoaderFor<Config, ListedCopies<Config>>;
  using ScoreTile = tile::Swizzled<typename Config::T, Config::kRows, Config::kColumns>;

  typename Loader::Memory loader;
  If<(Config::kWarpsN > 1), ScoreTile> ds;
  If<(Config::kWarpsN > 1 && Config::kValues), ScoreTile> weights;
  typename Config::Job job;
};

/// The LSE and delta of columns that are queries, and need not be adjacent ones.
struct ListedLseDelta {
  const attention::LseDelta* first;

  ANYATTN_DEVICE float lse_log2(int, int n) const { return first[tile::column_of(n)].lse_log2[0]; }
  ANYATTN_DEVICE float delta(int, int n) const { return first[tile::column_of(n)].delta[0]; }
};

template <class Config>
class SparseBackwardCta {
  using Shared = SparseShared<Config>;
  using Scores = typename Config::Scores;
  using Result = typename Config::Result;
  static constexpr bool kOfKeys = Config::kOfKeys, kNeedsDs = Config::kNeedsDs,
                        kValues = Config::kValues;

 public:
  ANYATTN_DEVICE SparseBackwardCta(const typename Config::Params& p, Shared& shared)
      : p_(p), shared_(shared), listing_(p, shared.job) {}

  ANYATTN_DEVICE void run() const {
    Result d_qk = {}, dv = {};  // the first is dQ or dK
    bool summed = false;
#pragma unroll 1
    for (uint32_t source = 0; source < (kOfKeys ? p_.lists.sources : 1); ++source) {
      const int blocks = listing_.open(source);
      if (blocks > 0) mainloop(blocks - 1, d_qk, dv), summed = true;
    }
    const core::Problem& problem = p_.problem;
    if constexpr (kNeedsDs)
      store(d_qk, p_.scale, kOfKeys ? problem.dk : problem.dq, problem.dim, summed);
    if constexpr (kValues) store(dv, 1, problem.dv, problem.value_dim, summed);
  }

 private:
  /// Blocks go from last to first, so the tiles of keys in flight start on the same queries.
  ANYATTN_DEVICE void mainloop(int block, Result& d_qk, Result& dv) const {
    typename Shared::Loader loader({p_, shared_.job}, shared_.loader, block);
#pragma unroll 1
    for (; block >= 0; --block) {
      const Step step{block, block - 1};
      listing_.list_columns(step.next);
      Scores weights = {}, dp = {};
      loader.template score<kQk>(weights, step);                      // S
      if constexpr (kNeedsDs) loader.template score<kVDo>(dp, step);  // dP
      differentiate(weights[0], dp[0], loader.lse_delta(), block);

      typename Config::Operand p, ds;
      p[0].set(weights[0]), ds[0].set(dp[0]);
      if constexpr (Config::kWarpsN == 1) {
        if constexpr (kValues) loader.template sum<kVDo>(dv, tile::left_in(p), step);
        if constexpr (kNeedsDs) loader.template sum<kQk>(d_qk, tile::left_in(ds), step);
      } else {
        const int row = Config::first_row(), column = Config::first_column();
        if constexpr (kValues) tile::write(shared_.weights, row, column, p[0]);
        tile::write(shared_.ds, row, column, ds[0]);
        __syncthreads();
        if constexpr (kValues)
          loader.template sum<kVDo>(dv, tile::left_in(shared_.weights, row), step);
        loader.template sum<kQk>(d_qk, tile::left_in(shared_.ds, row), step);
      }
      loader.release(step);
    }
  }

  /// From S and dP to P and dS. A key that no list names may have made them NaN, so what is hidden
  /// is replaced last.
  ANYATTN_DEVICE void differentiate(auto& scores, auto& dp, const attention::LseDelta* of_queries,
                                    int block) const {
    const auto lse_delta = [&] {
      if constexpr (kOfKeys) return ListedLseDelta{of_queries + Config::first_column()};
      if constexpr (!kOfKeys) return attention::RowLseDelta(of_queries + Config::first_row());
    }();
    const ListedScores<Config> policy(p_, shared_.job, block);
    attention::apply_policy<kNeedsDs, true>(policy, scores, dp, lse_delta);
    attention::to_weights(scores, p_.scale_log2, lse_delta);
    if constexpr (kNeedsDs) attention::weigh(dp, scores);
    policy.with_mask([&](const auto& mask) {
      if constexpr (kValues) mask.apply(scores, 0);
      if constexpr (kNeedsDs) mask.apply(dp, 0);
    });
    if constexpr (Config::kMakesDbias) policy.add_to_dbias(dp);
  }

  ANYATTN_DEVICE void store(Result& sums, float factor, const core::Operand& tensor, int width,
                            bool summed) const {
    const attention::PackedRows& rows = shared_.job.results;
    if (!tensor.present || rows.rows <= 0 || (tensor.accumulates && !summed)) return;
    const int first = Config::first_result() + Config::warp_n() * Config::kWarpResult;
    const int columns = core::clamp(width - first, 0, Config::kWarpResult);
    const attention::RowsAt<attention::PackedRows> to{tensor, rows.from(Config::first_row()),
                                                      first};
    sums[0].scale(factor);
    if (kOfKeys && tensor.accumulates) return to.add(sums[0], columns);
    to.template store<typename Config::T>(sums[0], columns);
  }

  const typename Config::Params& p_;
  Shared& shared_;
  const Listing<Config> listing_;
};

}  // namespace anyattn::portable

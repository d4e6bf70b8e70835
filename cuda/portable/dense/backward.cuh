// The backward pass, on any card's matrix instructions. It has the same two methods as Hopper's:
// fused, in which the key side's kernel also adds dQ up in memory, or split, with a kernel for each
// side.
#pragma once

#include "portable/dense/cta.cuh"

namespace anyattn::portable {

template <class Config>
class BackwardCta : public Cta<Config> {
  using T = typename Config::T;
  using Base = Cta<Config>;
  using Base::p_, Base::shared_, Base::work;
  using Scores = typename Config::Scores;
  using Result = typename Config::Result;
  static constexpr int kMTiles = Config::kMTiles, kWarpColumns = Config::kWarpColumns;
  static constexpr bool kNeedsDs = Config::kNeedsDs, kValues = Config::kValues;

 public:
  using Base::Base;

  /// A tile of keys sums over its sources. Each of the query side's is a tile of its own.
  ANYATTN_DEVICE void run() const {
    do {
      Result d_qk = {}, dv = {};  // the first is dQ or dK
      do {
        Base::take_source();
        if (!work().columns.empty()) mainloop(d_qk, dv);
        if constexpr (Config::kStoresDq) store_dq();
      } while (Config::kOfKeys && !shared_.job.last);
      const core::Problem& problem = p_.problem;
      if constexpr (kNeedsDs)
        store(d_qk, p_.scale, Config::kOfKeys ? problem.dk : problem.dq, problem.dim);
      if constexpr (kValues) store(dv, p_.policy.gain, problem.dv, problem.value_dim);
    } while (Config::kMakesDbias && !shared_.job.last);
  }

 private:
  ANYATTN_DEVICE void mainloop(Result& d_qk, Result& dv) const {
    const Span unmasked = attention::unmasked_blocks<kWarpColumns, Config::kGeneral>(
        work(), work().share(Config::first_share() / kMTiles, Config::kWarpRows));
    Base::for_each_step(unmasked, [&](Step step, auto& loader, auto& policy) {
      Scores weights = {}, dp = {};
      loader.template score<kQk>(weights, step);                      // S
      if constexpr (kNeedsDs) loader.template score<kVDo>(dp, step);  // dP
      differentiate(weights, dp, loader.lse_delta(), policy);
      hide(weights, dp, step.block * Config::kWarpsN + Config::warp_n(), policy);
      if constexpr (Config::kMakesDbias) store_dbias(dp[0], step.block);

      typename Config::Operand p, ds;
#pragma unroll
      for (int i = 0; i < kMTiles; ++i) p[i].set(weights[i]), ds[i].set(dp[i]);
      if constexpr (kValues) policy.drop(p[0]);
      if constexpr (Config::kStoresDq)
        tile::write(shared_.ds, Config::first_row(), step.block * Config::kColumns, ds[0]);
      if constexpr (Config::kAddsDq) {
        sum_all_three(d_qk, dv, p, ds, loader, step);
      } else {
        if constexpr (kValues) loader.template sum<kVDo>(dv, tile::left_in(p), step);
        if constexpr (kNeedsDs) loader.template sum<kQk>(d_qk, tile::left_in(ds), step);
        loader.release(step);
      }
    });
  }

  /// From S and dP to P and dS.
  ANYATTN_DEVICE void differentiate(Scores& scores, Scores& dp,
                                    const attention::LseDelta* of_queries, auto& policy) const {
#pragma unroll
    for (int i = 0; i < kMTiles; ++i) {
      const auto lse_delta = [&] {
        if constexpr (Config::kOfKeys) {
          return attention::ColumnLseDelta<>{of_queries + Config::first_column()};
        } else {
          return attention::RowLseDelta(of_queries + Config::first_row() + i * tile::kWarpRows);
        }
      }();
      attention::apply_policy<kNeedsDs, Config::kGeneral>(policy, scores[i], dp[i], lse_delta);
      attention::to_weights(scores[i], p_.scale_log2, lse_delta);
      if constexpr (kNeedsDs) attention::weigh(dp[i], scores[i]);
    }
  }

  /// `block` counts in a warp's columns.
  ANYATTN_DEVICE void hide(Scores& weights, Scores& dp, int block, const auto& policy) const {
    const auto apply = [&](const auto& mask, int i) {
      if constexpr (kValues) mask.apply(weights[i], 0);
      if constexpr (kNeedsDs) mask.apply(dp[i], 0);
    };
    if (!Base::unmasked().contains(block)) {
#pragma unroll
      for (int i = 0; i < kMTiles; ++i)
        apply(attention::band_mask<kWarpColumns>(work(), Config::first_share() + i, block), i);
    }
    policy.with_mask([&](const auto& mask) { apply(mask, 0); });
  }

  /// dQ sums over all the tile's keys, so dS goes through shared memory. If warps share rows, P
  /// does too.
  ANYATTN_DEVICE void sum_all_three(Result& dk, Result& dv, const typename Config::Operand& p,
                                    const typename Config::Operand& ds, auto& loader,
                                    Step step) const {
    constexpr bool kOneBuffer = Config::kBuffering == Buffering::kSingle;
#pragma unroll
    for (int i = 0; i < kMTiles; ++i) {
      const int row = Config::first_row() + i * tile::kWarpRows, column = Config::first_column();
      tile::write(shared_.ds, row, column, ds[i]);
      if constexpr (Config::kWarpsN > 1) tile::write(shared_.weights, row, column, p[i]);
    }
    if constexpr (Config::kWarpsN == 1) {
      loader.template sum<kVDo>(dv, tile::left_in(p), step);
      loader.template sum<kQk>(dk, tile::left_in(ds), step);
    }
    __syncthreads();
    // Other products hide dQ's additions, unless dQ must itself hide the next block's copies.
    if constexpr (!kOneBuffer) add_dq(loader.qk_rows(), step.block);
    if constexpr (Config::kWarpsN > 1) {
      loader.template sum<kVDo>(dv, tile::left_in(shared_.weights, Config::first_row()), step);
      loader.template sum<kQk>(dk, tile::left_in(shared_.ds, Config::first_row()), step);
    }
    loader.release(step);
    if constexpr (kOneBuffer) add_dq(loader.qk_rows(), step.block);
  }

  /// The warps that lie side by side along the head in dQ, each with 32 queries if that can be.
  static constexpr int kDqAcross = [] {
    int across = std::max(Config::kWarps * 32 / Config::kColumns, 1);
    while (Config::kDim / 16 % across != 0) across /= 2;
    return across;
  }();

  /// dQ = dS^T K. A warp takes every kDqAcross-th 16 of the head.
  ANYATTN_DEVICE void add_dq(const auto& keys, int block) const {
    using attention::AccumFragment;
    constexpr int kQueries = Config::kColumns * kDqAcross / Config::kWarps;
    constexpr int kWidth = Config::kDim / kDqAcross;
    const int warp = threadIdx.x / isa::kLanes;
    const int query = warp / kDqAcross * kQueries, element = warp % kDqAcross * 16;
    tile::Accumulator<kWidth> dq[kQueries / tile::kWarpRows] = {};
    p_.multiplier.template add<Config::kRows, kWidth>(
        dq, tile::left_in_transposed(shared_.ds, query), tile::right_in<kDqAcross>(keys, element));

    const int fragments =
        static_cast<int>(p_.problem.dq_accum.strides.token) / AccumFragment::kColumns;
    const Span seen = shared_.job.seen;
#pragma unroll
    for (int i = 0; i < kQueries / tile::kWarpRows; ++i) {
      const uint32_t ahead = block * Config::kColumns + query + i * tile::kWarpRows;
      const int first = work().columns.begin + ahead, fragment = element / AccumFragment::kColumns;
      attention::add_by_value<kDqAcross>(
          shared_.job.dq + int64_t{ahead / AccumFragment::kRows} * fragments + fragment,
          fragments - fragment, {seen.begin - first, seen.end - first}, dq[i]);
    }
  }

  /// dQ = dS^T K, for all the sequence's queries.
  ANYATTN_DEVICE void store_dq() const {
    static_assert(kMTiles == 1 && Config::kWarpsN == 1);
    __syncthreads();
    const core::Problem& problem = p_.problem;
    const int query = Config::first_row();
    if (query >= problem.queries) return;
    Result dq = {};
    if (!work().columns.empty() && query < work().columns.end) {
      p_.multiplier.template add<Config::kRows, Config::kDim>(
          dq, tile::left_in_transposed(shared_.ds, query), tile::right_in(shared_.loader.rows.qk));
    }
    dq[0].scale(p_.scale);
    const tile::TileCoord at{work().batch(), query, work().column_heads.begin,
                             problem.queries - query};
    attention::Rows{problem.dq, at}.template put<T>(dq[0], problem.dim);
  }

  ANYATTN_DEVICE void store_dbias(const tile::Accumulator<kWarpColumns>& dp, int block) const {
    if (!p_.problem.dbias.present || Config::first_result() != 0) return;
    p_.dbias.store(dp, work(), Base::share(0),
                   attention::Blocks<kWarpColumns>{work().columns}.start_of(block), p_.problem);
    __syncwarp();
  }

  ANYATTN_DEVICE void store(Result& sums, float factor, const core::Operand& tensor,
                            int width) const {
    if (!tensor.present) return;
    const int first = Config::first_result() + Config::warp_n() * Config::kWarpResult;
#pragma unroll
    for (int i = 0; i < kMTiles; ++i) {
      sums[i].scale(factor);
      Base::rows_of(tensor, i, first)
          .template put<T>(sums[i], core::clamp(width - first, 0, Config::kWarpResult));
    }
  }
};

}  // namespace anyattn::portable

// The backward pass on Hopper. A CTA holds a tile of one side's rows, streams the other side's past
// it, and recomputes the scores. As in the forward pass, the warpgroups take turns on the tensor
// cores (ping-pong).
//
// The key side's kernel gives dK and dV. In the fused backward it also adds dQ up through memory,
// five products in all. In the split backward its mirror image gives dQ. That is seven products,
// but each result has one writer, so there is no float32 scratch and every run gives the same bits.
#pragma once

#include <cstdint>

#include "attention/mask.cuh"
#include "hopper/backward/config.cuh"
#include "hopper/backward/dq_adder.cuh"

namespace anyattn::hopper {

template <class Config>
class BackwardLoader {
  using Params = typename Config::Params;
  using Shared = typename Config::Shared;
  using Work = typename Config::Work;

 public:
  ANYATTN_DEVICE BackwardLoader(const Params& p, Shared& shared)
      : p_(p), shared_(shared), columns_(shared.columns, shared.column_barriers) {}

  ANYATTN_DEVICE void run() {
    load_each_work(shared_, [&](const Work& work, Request& request) { load(work, request); });
  }

 private:
  ANYATTN_DEVICE void load(const Work& work, Request& request) {
    for_each_step<Config>(work, request, p_.problem, [&](const tile::TileCoord& at, bool first) {
      if constexpr (Config::kAddsDq && !Config::kHasWriter) {
        const uint32_t row = attention::accum_row(work, at.token - work.first_column, p_.problem);
        shared_.dq_blocks[columns_.count() % Config::kDqSteps] = {
            attention::first_fragment(p_.problem.dq_accum, at.batch, row, at.head), at.rows};
      }
      push<Config::kOfKeys && !Config::kHasWriter>(columns_, p_.columns, shared_.lse_delta, at);
      if constexpr (Config::kHasWriter) push_lse_delta(at);
      if (first) load_rows(work);  // second, since their buffers may still be in use
    });
  }

  ANYATTN_DEVICE void push_lse_delta(const tile::TileCoord& at) {
    const uint32_t token = at.token;
    tile::Ring(shared_.lse_delta, shared_.writer.lse_delta, steps_++)
        .push(p_.lse_delta[token % 2],
              {at.batch, static_cast<int>(token / 2), at.head, at.rows - at.rows / 2});
  }

  ANYATTN_DEVICE void load_rows(const Work& work) {
#pragma unroll 1
    for (int group = 0; group < Config::kGroups; ++group) {
      tile::Ring rows(shared_.rows[group], shared_.row_barriers[group], row_count_);
      push<!Config::kOfKeys>(rows, p_.rows, shared_.lse_delta + group * Config::kRowStages,
                             work.coord_of_rows(work.share(group, tile::kGroupRows)));
    }
    ++row_count_;
  }

  template <bool kQueries, class Tiles, int kDepth>
  ANYATTN_DEVICE void push(tile::Ring<Tiles, kDepth>& ring, const typename Config::Maps& maps,
                           typename Config::LseDeltaTile* lse_delta,
                           const tile::TileCoord& at) const {
    ring.push_loads(sizeof(Tiles) + (kQueries ? sizeof(*lse_delta) : 0),
                    [&](Tiles& tiles, uint32_t slot, ptx::Mbarrier& landed) {
                      tiles.start_load(maps, at, landed);
                      if constexpr (kQueries)
                        lse_delta[slot].start_load(p_.lse_delta[0], at, landed);
                    });
  }

  const Params& p_;
  Shared& shared_;
  tile::Ring<typename Config::ColumnTiles, Config::kStages> columns_;
  uint32_t row_count_ = 0, steps_ = 0;
};

/// A math warp. The four of a warpgroup run in step.
template <class Config>
class BackwardWarp {
  using T = typename Config::T;
  using Policy = typename Config::Policy;
  using Work = typename Config::Work;
  using Blocks = attention::Blocks<Config::kColumns>;
  using Scores = tile::Accumulator<Config::kColumns>;
  using Mask = attention::Mask<Config::kColumns>;
  using Operand = tile::Fragment<T, Config::kColumns>;
  using ColumnTiles = typename Config::ColumnTiles;
  static constexpr bool kNeedsDs = Config::kNeedsDs, kValues = Config::kValues,
                        kAddsDq = Config::kAddsDq;

  struct RowFragments {
    tile::Fragment<T, Config::kDim> qk;
    tile::Fragment<T, Config::kValueDim> v_do;
  };

 public:
  /// The accumulators are the caller's variables: as members they would make this object too large
  /// for the compiler to keep in registers.
  ANYATTN_DEVICE BackwardWarp(const typename Config::Params& p, typename Config::Shared& shared,
                              int warp, tile::Accumulator<Config::kDim>& d_qk,
                              tile::Accumulator<Config::kValueDim>& dv)
      : p_(p),
        shared_(shared),
        warp_(warp),
        works_(shared.work, shared.work_barriers),
        rows_(shared.rows[group()], shared.row_barriers[group()]),
        columns_(shared.columns, shared.column_barriers),
        ping_pong_(group()),
        dq_(p, shared, warp),
        d_qk_(d_qk),
        dv_(dv) {}

  ANYATTN_DEVICE void run() {
    while (!ptx::uniform(works_.wait().rows.empty())) {
      d_qk_ = {}, dv_ = {};
      while (true) {
        const Work& work = works_.front();
        if (!ptx::uniform(work.columns.empty())) mainloop(work);
        if (!Config::kOfKeys || ptx::uniform(work.completes)) break;
        works_.release();
        works_.wait();
      }
      store(works_.front());
      __syncwarp();
      works_.release();
    }
    ptx::wait_for_tma_stores();
  }

 private:
  ANYATTN_DEVICE int group() const { return warp_ / tile::kGroupWarps; }
  ANYATTN_DEVICE int first_row() const { return warp_ % tile::kGroupWarps * tile::kWarpRows; }

  /// Goes through the tile's steps, a block of one head each, and takes those that this warpgroup
  /// sees. For dQ both take them all.
  ANYATTN_DEVICE void mainloop(const Work& work) {
    const int heads =
        Config::kOfKeys && !Policy::kBiased ? ptx::uniform(work.column_heads.size()) : 1;
    const auto [mine, before, after] =
        kAddsDq ? Share{{0, ptx::uniform(Blocks{work.columns}.count())}, 0, 0}
                : share_of<Config>(work, group(), p_.problem);
    if (!kAddsDq && mine.empty()) rows_.skip();
    pass_over(before * heads);
    if (!kAddsDq && mine.empty()) return;
    if (Config::kTakesBias && p_.problem.bias.present) Config::OutputStage::drain();
    Policy policy(p_.problem, p_.policy, work, work.live_share(warp_, tile::kWarpRows),
                  mine.end - 1, shared_.own[warp_].policy);
    const auto& rows = rows_.wait();
    if constexpr (kAddsDq) {  // dQ sums over all the tile's keys
      const int padding = attention::leading_padding(work, group(), tile::kGroupRows);
      if (padding > 0) rows.qk.clear_rows(padding);
    }
    if constexpr (Config::kRowsInRegisters) {
      RowFragments fragments;
      rows.qk.read(first_row(), fragments.qk);
      if constexpr (kNeedsDs) rows.v_do.read(first_row(), fragments.v_do);
      attend(work, mine, heads, fragments, policy);
    } else {
      attend(work, mine, heads, rows, policy);
    }
    pass_over(after * heads);
  }

  ANYATTN_DEVICE void pass_over(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      ping_pong_.take();
      ping_pong_.pass();
      columns_.skip();
    }
  }

  template <class Rows>
  ANYATTN_DEVICE void attend(const Work& work, Span blocks, int heads, const Rows& rows,
                             Policy& policy) {
    Scores scores, dp;
    Operand p, ds;
    const Span plain = attention::unmasked_blocks<Config::kColumns, Policy::kMasked>(
        work, work.share(warp_, tile::kWarpRows));
    const attention::RowLseDelta row_lse_delta(
        shared_.lse_delta[Config::kOfKeys ? 0 : group() * Config::kRowStages + rows_.slot()].items +
        (Config::kOfKeys ? 0 : first_row()));
    int block = blocks.end - 1, head = 0, steps = blocks.size() * heads;

    // From S and dP, both started, to P and dS.
    const auto differentiate = [&](const auto& lse_delta) {
      tile::finish<kNeedsDs ? 1 : 0>(scores);
      if (!Policy::kBiased) attention::to_weights(scores, p_.scale_log2, lse_delta);
      if constexpr (kNeedsDs) tile::finish(dp);
      if (!kAddsDq && !Config::kRowsInRegisters && steps == 1) rows_.release();
      attention::apply_policy<kNeedsDs, Policy::kBiased>(policy, scores, dp, lse_delta);
      if (Policy::kBiased) attention::to_weights(scores, p_.scale_log2, lse_delta);
      if constexpr (kNeedsDs) attention::weigh(dp, scores);
      if (!plain.contains(block)) {
        hide(attention::band_mask<Config::kColumns>(work, warp_, block), scores, dp);
        if (kAddsDq && !Policy::kBiased) clear_padding(work, block);
      }
      const auto apply = [&](const auto& mask) { hide(mask, scores, dp); };
      policy.with_mask(apply);
      if constexpr (kAddsDq && !Config::kHasWriter)
        Config::with_mask(p_, work, shared_.dq_blocks[columns_.count() % Config::kDqSteps], warp_,
                          apply);
      if constexpr (Config::kMakesDbias) store_dbias(work, block, dp);
      if constexpr (kNeedsDs) ds.set(dp);
      if constexpr (kValues) p.set(scores), policy.drop(p);
      if constexpr (kAddsDq) dq_.share(ds);
    };
    const auto finish_step = [&] {
      const int gap = policy.open(block, blocks.begin);
      if (Policy::kBiased || head + 1 == heads) steps -= gap * heads;
      if constexpr (Config::kHasWriter) {
        tile::Ring lse_delta(shared_.lse_delta, shared_.writer.lse_delta, dq_.steps());
        differentiate(attention::ColumnLseDelta<2>{lse_delta.wait().items});
        lse_delta.release();
      } else if constexpr (Config::kOfKeys) {
        differentiate(attention::ColumnLseDelta<>{shared_.lse_delta[columns_.slot()].items});
      } else {
        differentiate(row_lse_delta);
      }
      if (++head == heads) head = 0, block -= 1 + gap;
    };

    const ColumnTiles& first = columns_.wait();
    ping_pong_.take();
    tile::start_times_transposed(scores, rows.qk, first.qk);
    if constexpr (kNeedsDs) tile::start_times_transposed(dp, rows.v_do, first.v_do);
    ping_pong_.pass();
    finish_step();
    if (!kAddsDq && Config::kRowsInRegisters) rows_.release();

    // Each of the last step's products frees the registers that one of this step's needs.
    while (--steps > 0) {
      const ColumnTiles& coming = columns_.next().wait();
      const auto addition = dq_.prepare();
      ping_pong_.take();
      start_gradients_and(p, ds, addition, [&] {
        tile::start_times_transposed(scores, rows.qk, coming.qk);  // S
      });
      if constexpr (!kNeedsDs) ping_pong_.pass();
      finish_gradients<1>();
      if constexpr (kNeedsDs) {
        tile::start_times_transposed(dp, rows.v_do, coming.v_do);  // dP
        ping_pong_.pass();
      }
      dq_.send(addition);
      finish_step();
    }
    policy.clear_padding(columns_.front().qk, columns_.front().v_do);
    const auto addition = dq_.prepare();
    start_gradients(p, ds, addition);
    dq_.send(addition);
    finish_gradients<0>();
    if constexpr (kAddsDq) add_last_dq();
  }

  /// A policy with masks does this itself. A weight of 0 would not keep NaN out of a product.
  ANYATTN_DEVICE void clear_padding(const Work& work, int block) const {
    const int padding = attention::leading_padding<Config::kColumns>(work, block);
    if (padding <= 0) return;
    columns_.front().qk.clear_rows(padding), columns_.front().v_do.clear_rows(padding);
  }

  ANYATTN_DEVICE void add_last_dq() {
    const auto addition = dq_.prepare();
    typename DqAdder<Config>::Half dq;
    dq_.start(dq);
    tile::finish(dq);
    dq_.end(), rows_.release();
    dq_.add(addition, dq);
    dq_.release();
    dq_.send_last(addition);
  }

  template <class Addition>
  ANYATTN_DEVICE void start_gradients(Operand& p, Operand& ds, const Addition& addition) {
    const ColumnTiles& columns = columns_.front();
    if constexpr (kAddsDq) {
      typename DqAdder<Config>::Half dq;
      dq_.start(dq);
      tile::start_add_times(dv_, p, columns.v_do);
      tile::finish<1>(dq);
      dq_.add(addition, dq);  // while dV runs: starting dK would hold the warp until that ends
      tile::start_add_times(d_qk_, ds, columns.qk);
      dq_.release();
    } else {
      if constexpr (kValues) tile::start_add_times(dv_, p, columns.v_do);
      if constexpr (kNeedsDs) tile::start_add_times(d_qk_, ds, columns.qk);
    }
  }

  /// The same, and then the next step's scores, which take P's registers.
  template <class Addition, class StartScores>
  ANYATTN_DEVICE void start_gradients_and(Operand& p, Operand& ds, const Addition& addition,
                                          StartScores start_scores) {
    if constexpr (Config::kStagesLate) {
      typename DqAdder<Config>::Half dq;
      tile::start_add_times(dv_, p, columns_.front().v_do);
      dq_.start(dq);
      tile::start_add_times(d_qk_, ds, columns_.front().qk);
      tile::finish<2>(dv_);
      start_scores();
      tile::finish<2>(dq);
      dq_.add(addition, dq);
      dq_.release();
    } else {
      start_gradients(p, ds, addition);
      if constexpr (kNeedsDs && kValues) tile::finish<1>(dv_);
      start_scores();
    }
  }

  template <int kLater>
  ANYATTN_DEVICE void finish_gradients() {
    if constexpr (kNeedsDs) tile::finish<kLater>(d_qk_);
    if constexpr (kValues) tile::finish<kLater>(dv_);
    columns_.release();
  }

  ANYATTN_DEVICE static void hide(const Mask& mask, Scores& weights, Scores& dp) {
    mask.apply(weights, 0);
    if constexpr (kNeedsDs) mask.apply(dp, 0);
  }

  ANYATTN_DEVICE void store_dbias(const Work& work, int block, const Scores& dp) const {
    if (!p_.problem.dbias.present) return;
    p_.dbias.store(dp, work, work.share(warp_, tile::kWarpRows),
                   Blocks{work.columns}.start_of(block), p_.problem);
    __syncwarp();
  }

  ANYATTN_DEVICE void store(const Work& work) {
    const core::Problem& problem = p_.problem;
    const Span mine = work.share(warp_, tile::kWarpRows);
    if (ptx::uniform(mine.empty())) return;
    const tile::TileCoord at = work.coord_of_results(mine);
    constexpr core::Pass kPass = core::Pass::kBackward;
    const core::Operand& d_qk = Config::kOfKeys ? problem.dk : problem.dq;
    if (kNeedsDs && d_qk.present) {
      d_qk_.scale(p_.scale);
      p_.d_qk.template store<kPass>(d_qk_, d_qk, problem.dim, at, shared_.own[warp_].output);
    }
    if (kValues && problem.dv.present) {
      dv_.scale(p_.policy.gain);
      p_.dv.template store<kPass>(dv_, problem.dv, problem.value_dim, at,
                                  shared_.own[warp_].output);
    }
  }

  const typename Config::Params& p_;
  typename Config::Shared& shared_;
  const int warp_;
  tile::Ring<Work, kWorkStages> works_;
  tile::Ring<typename Config::RowTiles, Config::kRowStages> rows_;
  tile::Ring<ColumnTiles, Config::kStages> columns_;
  tile::PingPong<Config::kGroups> ping_pong_;
  std::conditional_t<kAddsDq, DqAdder<Config>, NoDqAdder> dq_;
  tile::Accumulator<Config::kDim>& d_qk_;  // dQ or dK
  tile::Accumulator<Config::kValueDim>& dv_;
};

template <class T, int kDim, int kValueDim, Gradients kGradients, BackwardShape kShape,
          Scoring kScoring>
ANYATTN_DEVICE void Backward<T, kDim, kValueDim, kGradients, kShape, kScoring>::load(
    const Params& p, Shared& shared) {
  BackwardLoader<Backward>(p, shared).run();
}

template <class T, int kDim, int kValueDim, Gradients kGradients, BackwardShape kShape,
          Scoring kScoring>
ANYATTN_DEVICE void Backward<T, kDim, kValueDim, kGradients, kShape, kScoring>::compute(
    const Params& p, Shared& shared, int warp) {
  tile::Accumulator<kDim> d_qk;
  tile::Accumulator<kValueDim> dv;
  BackwardWarp<Backward>(p, shared, warp, d_qk, dv).run();
}

}  // namespace anyattn::hopper

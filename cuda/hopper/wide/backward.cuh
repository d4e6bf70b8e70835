// The backward pass for wide heads. As in their forward pass, three math warpgroups share 64 rows.
// The scorer makes S and dP, and from them P and dS, which it passes on through shared memory. Each
// of two summers multiplies one of those into 256 columns of a gradient.
//
// At a head size of 256, one summer has dK and the other dV, and both also make dQ: five
// products. Adding dQ up in memory once for every 64 keys would be too much for L2. So the CTAs of
// a pair exchange their dS, and each makes half of dQ's columns from all 128 keys.
//
// Above that, the summers together hold only one gradient, and each has a kernel: eight products.
#pragma once

#include <cstdint>

#include "hopper/addition.cuh"
#include "hopper/vectors.cuh"
#include "hopper/wide/backward_loader.cuh"

namespace anyattn::hopper {

/// What the warps of both roles have. `warp` counts within its warpgroup.
template <class Config>
class WideBackwardWarp {
 protected:
  ANYATTN_DEVICE WideBackwardWarp(const typename Config::Params& p, typename Config::Shared& shared,
                                  int warp)
      : p_(p), shared_(shared), warp_(warp), works_(shared.work, shared.work_barriers) {}

  /// Which 16 of the pair's rows it has.
  ANYATTN_DEVICE int share() const { return ptx::cluster_rank() * tile::kGroupWarps + warp_; }

  ANYATTN_DEVICE auto qk() const { return tile::Ring(shared_.qk, shared_.qk_barriers, step_); }
  ANYATTN_DEVICE auto v_do() const {
    return tile::Ring(shared_.v_do, shared_.v_do_barriers, step_);
  }
  ANYATTN_DEVICE auto factors() const {
    return tile::Ring(shared_.factors, shared_.factor_barriers, step_);
  }
  ANYATTN_DEVICE auto weights() const {
    return tile::Ring(shared_.weights, shared_.weight_barriers, step_);
  }
  ANYATTN_DEVICE uint32_t parity() const { return step_ % 2; }
  ANYATTN_DEVICE void advance() { step_ = Config::step_after(step_); }

  const typename Config::Params& p_;
  typename Config::Shared& shared_;
  const int warp_;
  tile::Ring<typename Config::Work, kWorkStages> works_;

 private:
  uint32_t step_ = 0;
};

template <class Config>
class WideBackwardScorer : WideBackwardWarp<Config> {
  using Base = WideBackwardWarp<Config>;
  using Base::p_, Base::shared_, Base::warp_, Base::works_, Base::share;
  using Base::qk, Base::v_do, Base::factors, Base::weights;
  using T = typename Config::T;
  using Policy = typename Config::Policy;
  using Work = typename Config::Work;
  using Blocks = attention::Blocks<Config::kColumns>;
  using Scores = tile::Accumulator<Config::kColumns>;
  using Held = tile::Fragment<T, Config::kInRegisters>;
  static constexpr bool kNeedsDs = Config::kNeedsDs, kValues = Config::kValues;

 public:
  ANYATTN_DEVICE WideBackwardScorer(const typename Config::Params& p,
                                    typename Config::Shared& shared, int warp)
      : Base(p, shared, warp), rows_(shared.rows, shared.row_barriers) {}

  ANYATTN_DEVICE void run() {
    for (; !ptx::uniform(works_.wait().rows.empty()); works_.release()) {
      const Work& work = works_.front();
      if (ptx::uniform(work.columns.empty())) continue;
      Held held;
      load_held(work, held);
      const Span unmasked = attention::unmasked_blocks<Config::kColumns, Policy::kGeneral>(
          work, work.share(share(), tile::kWarpRows));
      const int last = ptx::uniform(Blocks{work.columns}.count()) - 1;
      rows_.wait();
      if constexpr (Config::kAddsDq) {
        fused(work, held, unmasked, last);
      } else {
        split(work, held, unmasked, last);
      }
      __syncwarp();
    }
  }

 private:
  ANYATTN_DEVICE int first_row() const { return warp_ * tile::kWarpRows; }
  ANYATTN_DEVICE static uint32_t first_held() {
    return Config::kAddsDq && ptx::cluster_rank() == 0 ? Config::kInShared : 0;
  }

  /// Rows that are padding copy one that is not, and are masked.
  ANYATTN_DEVICE void load_held(const Work& work, Held& held) const {
    const core::Operand& tensor = Config::kOfKeys ? p_.problem.k : p_.problem.q;
    const Span live = work.live_share(share(), tile::kWarpRows);
    const int columns = p_.problem.dim - static_cast<int>(first_held());
    load_vectors(held, columns, [&](int half) {
      const int row = min(live.begin + tile::row_of(half), live.end - 1);
      return tensor.row_of<const T>(work.batch(), work.first_row + row, work.row_head) +
             first_held();
    });
    if (columns % 8 != 0) clear_from(held, columns);
  }

  ANYATTN_DEVICE void start_scores(Scores& scores, const Held& held) const {
    const auto& columns = qk().wait();
    tile::start_times_transposed(scores, held,
                                 columns.template columns_from<Config::kInRegisters>(first_held()));
    tile::start_times_transposed<true>(
        scores, rows_.front().qk[Config::kAddsDq ? ptx::cluster_rank() : 0],
        columns.template columns_from<Config::kInShared>(Config::first_in_shared()));
  }

  ANYATTN_DEVICE auto lse_delta() const {
    if constexpr (Config::kOfKeys) {
      return attention::ColumnLseDelta<>{shared_.lse_delta[qk().slot()].items};
    } else {
      return attention::RowLseDelta(shared_.lse_delta[0].items + first_row());
    }
  }

  /// Rounds this warp's rows into a ring's next tile. The summers make the fence for wgmma, since
  /// the scorer has no time to spare.
  template <class Ring>
  ANYATTN_DEVICE static void write(Ring ring, int row, const Scores& values, auto change) {
    tile::Fragment<T, Config::kColumns> rounded;
    rounded.set(values);
    change(rounded);
    ring.claim().write(row, rounded);
    __syncwarp();
  }

  ANYATTN_DEVICE void split(const Work& work, const Held& held, Span unmasked, int block) {
    Policy policy(p_.problem, p_.policy, work, work.live_share(share(), tile::kWarpRows), block,
                  shared_.policy);
#pragma unroll 1
    for (int next; block >= 0; block = next, Base::advance()) {
      Scores scores, dp;
      start_scores(scores, held);  // S
      if constexpr (kNeedsDs) tile::start_times_transposed(dp, rows_.front().v_do, v_do().wait());
      next = block - 1 - policy.open(block, 0);
      tile::finish(scores);
      if constexpr (kNeedsDs) tile::pin(dp), v_do().release_in_cluster();

      const auto statistics = lse_delta();
      attention::apply_policy<kNeedsDs, true>(policy, scores, dp, statistics);
      attention::to_weights(scores, p_.scale_log2, statistics);
      if constexpr (kNeedsDs) attention::weigh(dp, scores);
      Scores& factor = kNeedsDs ? dp : scores;
      if (!unmasked.contains(block))
        attention::band_mask<Config::kColumns>(work, share(), block).apply(factor, 0);
      policy.with_mask([&](const auto& mask) { mask.apply(factor, 0); });
      if (Config::kMakesDbias && p_.problem.dbias.present) {
        p_.dbias.store(dp, work, work.share(share(), tile::kWarpRows),
                       Blocks{work.columns}.start_of(block), p_.problem);
        __syncwarp();
      }

      if constexpr (kNeedsDs) policy.clear_padding(qk().front());
      if (kValues && next < 0) policy.clear_padding(v_do().wait());
      write(factors(), first_row(), factor, [&](auto& rounded) {
        if (kValues) policy.drop(rounded);
      });
      shared_.is_last[factors().slot()] = next < 0;
      __syncwarp();
      factors().publish();
      if (kValues) qk().release_in_cluster();
    }
    rows_.release();
  }

  /// A weight of 0 would not keep NaN out of a product.
  ANYATTN_DEVICE void clear_padding(const Work& work, int block) const {
    const int padding = attention::leading_padding<Config::kColumns>(work, block);
    if (padding > 0) qk().front().clear_rows(padding), v_do().front().clear_rows(padding);
  }

  /// The summers fill the tensor cores' gaps: with the last step's dQ while P is made, and with dV
  /// while dS is.
  ANYATTN_DEVICE void fused(const Work& work, const Held& held, Span unmasked, int last) {
    const int heads = ptx::uniform(work.column_heads.size());
    const auto as_it_is = [](auto&) {};
#pragma unroll 1
    for (int rank = 0; rank < 2; ++rank) {  // dQ sums over all the pair's keys
      const int padding = attention::leading_padding(work, rank, tile::kGroupRows);
      if (padding > 0) rows_.front().qk[rank].clear_rows(padding);
    }
    const auto give_turn = [&] {
      if (ptx::elect_one()) shared_.dq_turn.arrive();
    };
#pragma unroll 1
    for (int block = last, head = 0; block >= 0; Base::advance()) {
      const auto hide = [&](Scores& values) {
        if (!unmasked.contains(block))
          attention::band_mask<Config::kColumns>(work, share(), block).apply(values, 0);
      };
      Scores scores, dp;
      if (block != last || head != 0) give_turn();
      start_scores(scores, held);
      tile::start_times_transposed(dp, rows_.front().v_do, v_do().wait());
      tile::finish<1>(scores);
      attention::to_weights(scores, p_.scale_log2, lse_delta());
      hide(scores);
      if (!unmasked.contains(block)) clear_padding(work, block);
      write(weights(), first_row(), scores, as_it_is);
      tile::finish(dp);  // before dV can end, and free what this reads
      weights().publish();

      attention::centre(dp, lse_delta());
      attention::weigh(dp, scores);
      hide(dp);
      write(factors(), share() * tile::kWarpRows, dp, as_it_is);
      factors().publish();
      if (++head == heads) head = 0, --block;
    }
    give_turn();
    rows_.pass();
  }

  tile::Ring<typename Config::RowTiles, 1> rows_;
};

template <class Config>
class WideBackwardSummer : WideBackwardWarp<Config> {
  using Base = WideBackwardWarp<Config>;
  using Base::p_, Base::shared_, Base::works_;
  using T = typename Config::T;
  using Work = typename Config::Work;
  using Blocks = attention::Blocks<Config::kColumns>;
  using Sum = tile::Accumulator<Config::kHalf>;
  static constexpr bool kHasTail = Config::kTail > 0;
  using TailSum = tile::Accumulator<kHasTail ? Config::kTail : 8>;

 public:
  ANYATTN_DEVICE WideBackwardSummer(const typename Config::Params& p,
                                    typename Config::Shared& shared, int warp, int number)
      : Base(p, shared, warp), number_(number) {}

  ANYATTN_DEVICE void run() {
    for (; !ptx::uniform(works_.wait().rows.empty()); works_.release()) {
      Sum sum = {};
      TailSum tail = {};
      while (true) {
        const Work& work = works_.front();
        if (!ptx::uniform(work.columns.empty())) {
          if constexpr (Config::kAddsDq)
            has_dv() ? fused<true>(work, sum) : fused<false>(work, sum);
          if constexpr (!Config::kAddsDq) split(sum, tail);
        }
        if (!Config::kOfKeys || ptx::uniform(work.completes)) break;
        works_.release();
        works_.wait();
      }
      store(sum, first_column());
      if constexpr (kHasTail) store(tail, first_of_tail());
      __syncwarp();
    }
  }

 private:
  ANYATTN_DEVICE bool has_dv() const { return Config::kAddsDq ? number_ == 1 : Config::kValues; }
  ANYATTN_DEVICE int first_column() const { return Config::kAddsDq ? 0 : number_ * Config::kHalf; }
  ANYATTN_DEVICE int first_of_tail() const { return 2 * Config::kHalf + number_ * Config::kTail; }

  ANYATTN_DEVICE void split(Sum& sum, TailSum& tail) {
#pragma unroll 1
    for (bool is_last = false; !is_last; Base::advance()) {
      auto columns = [&] {
        if constexpr (Config::kValues) return Base::v_do();
        if constexpr (!Config::kValues) return Base::qk();
      }();
      const auto& factor = Base::factors().wait();
      ptx::expose_to_async_units();
      is_last = ptx::uniform(shared_.is_last[Base::factors().slot()]);
      tile::start_add_times(sum, factor, columns.wait(), first_column());
      if constexpr (kHasTail) tile::start_add_times(tail, factor, columns.front(), first_of_tail());
      tile::finish(sum);
      if constexpr (kHasTail) tile::pin(tail);
      columns.release_in_cluster();
      Base::factors().release();
    }
  }

  template <bool kDv>
  ANYATTN_DEVICE void fused(const Work& work, Sum& sum) {
    const int heads = ptx::uniform(work.column_heads.size());
    int block = ptx::uniform(Blocks{work.columns}.count()) - 1;
#pragma unroll 1
    for (int head = 0; block >= 0; Base::advance()) {
      kDv ? add_dv(sum) : add_dk(sum);
      const int start = Blocks{work.columns}.start_of(block) + Base::warp_ * tile::kWarpRows;
      add_dq({work.batch(), static_cast<int>(attention::accum_row(work, start, p_.problem)),
              work.column_heads.begin + head, work.columns.end - start});
      if (++head == heads) head = 0, --block;
    }
    tile::Ring(shared_.rows, shared_.row_barriers).release();
  }

  /// dV += P^T dO
  ANYATTN_DEVICE void add_dv(Sum& sum) const {
    const auto& weights = Base::weights().wait();
    ptx::expose_to_async_units();
    tile::start_add_times(sum, weights, Base::v_do().wait());
    tile::finish(sum);
    Base::v_do().release_in_cluster(), Base::weights().release();
  }

  /// dK += dS^T Q. It also sends this warp's rows of dS to the other CTA.
  ANYATTN_DEVICE void add_dk(Sum& sum) const {
    const auto& both = Base::factors().wait();
    ptx::expose_to_async_units();
    if (ptx::elect_one()) {
      const auto& part = both.template rows_from<tile::kWarpRows>(Base::share() * tile::kWarpRows);
      ptx::send_bytes(ptx::cluster_rank() ^ 1, &part, sizeof(part), shared_.exchanged);
      shared_.exchanged.arrive_expecting(sizeof(part));
    }
    __syncwarp();
    const auto& ds = both.template rows_from<tile::kGroupRows>(Config::Worker::first_row());
    tile::start_add_times(sum, ds, Base::qk().wait());
    tile::finish(sum);
    Base::qk().release_in_cluster();
  }

  /// This warp has 16 of the block's queries. The summers divide the CTA's half of the columns, in
  /// pieces that they have the registers for.
  ANYATTN_DEVICE void add_dq(const tile::TileCoord& at) const {
    using attention::AccumFragment;
    constexpr int kPiece = 32, kFragments = kPiece / AccumFragment::kColumns;
    constexpr int kPieces = Config::kInShared / 2 / kPiece;
    const int column = number_ * kPieces * kPiece;
    const int first = (Config::first_in_shared() + column) / AccumFragment::kColumns;
    const int width = (p_.problem.dim + AccumFragment::kColumns - 1U) / AccumFragment::kColumns;
    const int count = ptx::uniform(at.rows > 0 ? width - first : 0);
    AccumFragment* to =
        attention::first_fragment(p_.problem.dq_accum, at.batch, at.token, at.head) + first;
    const auto& keys = shared_.rows[0].qk;
    shared_.exchanged.wait(Base::parity());  // which is also after this CTA's dS and its fence
    shared_.dq_turn.wait(Base::parity());
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      tile::Accumulator<kPiece> dq;
      tile::forget(dq);
      tile::start_transposed_times(dq, shared_.factors[0], keys[0], keys[1], column + i * kPiece);
      tile::finish(dq);
      if (i == kPieces - 1) Base::factors().release_in_cluster();
      AccumAddition<0>(to + i * kFragments, count - i * kFragments, nullptr).add(dq);
    }
  }

  template <int kColumns>
  ANYATTN_DEVICE void store(tile::Accumulator<kColumns>& sum, int first) const {
    const core::Problem& problem = p_.problem;
    const Work& work = works_.front();
    const Span mine = work.share(Base::share(), tile::kWarpRows);
    const core::Operand& tensor = has_dv() ? problem.dv : Config::kOfKeys ? problem.dk : problem.dq;
    if (ptx::uniform(mine.empty()) || !tensor.present) return;
    sum.scale(has_dv() ? p_.policy.gain : p_.scale);
    const attention::Rows rows{tensor, work.coord_of_results(mine), first};
    const int columns =
        core::clamp((has_dv() ? problem.value_dim : problem.dim) - first, 0, kColumns);
    if (tensor.dtype == core::DType::kFloat32) return rows.add(sum, columns);
    p_.is_vectorized[has_dv()] ? store_vectors<T>(rows, sum, columns) : rows.store<T>(sum, columns);
  }

  const int number_;
};

template <class T, int kDim, int kValueDim, Gradients kGradients>
ANYATTN_DEVICE void WideBackward<T, kDim, kValueDim, kGradients>::compute(const Params& p,
                                                                          Shared& shared,
                                                                          int warp) {
  if (warp < tile::kGroupWarps) {
    ptx::grow_registers<Registers::kScorer>();
    WideBackwardScorer<WideBackward>(p, shared, warp).run();
  } else {
    ptx::grow_registers<Registers::kSummer>();
    WideBackwardSummer<WideBackward>(p, shared, warp % tile::kGroupWarps,
                                     warp / tile::kGroupWarps - 1)
        .run();
  }
}

}  // namespace anyattn::hopper

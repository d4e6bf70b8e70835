// The forward pass for heads over 256, with packed rows and split keys.
//
// 64 rows of out fill half of a multiprocessor's registers. So the three math warpgroups share the
// same rows, and have roles. The scorer makes Q K^T and the softmax, and passes the weights on
// through shared memory. Each of two summers multiplies them by one half of V's columns.
//
// The second half's summer gets a block's weights before or during the next Q K^T, and so frees its
// part of the block in time for another to arrive. The first half's gets them only at the end of
// that. Its product then runs while the scorer exponentiates, and the tensor cores have no gap.
#pragma once

#include <cstdint>

#include "hopper/wide/forward_loader.cuh"

namespace anyattn::hopper {

/// What the warps of both roles have. `warp` counts within its warpgroup.
template <class Config>
class WideWarp {
 protected:
  using T = typename Config::T;
  using Work = typename Config::Work;
  using Options =
      attention::PackedScores<T, Config::kColumns, true, typename Config::Scheduler::Work>;

  ANYATTN_DEVICE WideWarp(const typename Config::Params& p, typename Config::Shared& shared,
                          int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  /// Of the work's.
  ANYATTN_DEVICE int first_row() const { return WideWorker::first_row() + warp_ * tile::kWarpRows; }

  ANYATTN_DEVICE Options options_of(const Work& work) const {
    return {p_.problem, p_.terms, work, first_row()};
  }

  ANYATTN_DEVICE typename Config::RowNews& news_in(uint32_t slot) const {
    return shared_.news[slot][warp_ * tile::kWarpRows / tile::kHalves + tile::row_of(0)];
  }

  const typename Config::Params& p_;
  typename Config::Shared& shared_;
  const int warp_;
};

template <class Config>
class WideScorer : WideWarp<Config> {
  using Base = WideWarp<Config>;
  using Base::p_, Base::shared_, Base::warp_;
  using typename Base::T, typename Base::Work;
  using Softmax = attention::OnlineSoftmax<T, Config::kColumns>;
  using Queries = tile::Fragment<T, Config::kHalf>;

  /// Stands in for out, which the summers have.
  struct Corrections {
    tile::PerRow factors = tile::in_each_row(1.F);

    ANYATTN_DEVICE void scale_rows(tile::PerRow by) { factors = by; }
  };

 public:
  ANYATTN_DEVICE WideScorer(const typename Config::Params& p, typename Config::Shared& shared,
                            int warp)
      : Base(p, shared, warp), keys_(shared.keys, shared.key_barriers) {}

  ANYATTN_DEVICE void take(const Work& work) {
    const int last = Config::blocks_of(work) - 1;
    if (last < 0) return;
    Queries q;
    load_queries(work, q);
    const auto options = Base::options_of(work);
    const auto ready = options.ready();
    Softmax softmax(options.log2(), p_.problem.batch_invariant);
    typename Softmax::Weights weights = {};
    Corrections corrections;
#pragma unroll 1
    for (int block = last; block >= 0; --block) {
      typename Softmax::Scores scores;
      const bool has_weights = block != last;
      if (Config::kMla && has_weights) write(weights, corrections), early().publish();
      tile::start_times_transposed(scores, q, keys_.wait());  // S = Q K^T, in up to three parts
      if (!Config::kMla && has_weights) write(weights, corrections);
      if (p_.two_key_halves)
        tile::start_times_transposed<true>(scores, shared_.q_half, second_halves().wait());
      if (!Config::kMla && has_weights) early().publish();
      if (has_weights && !Config::kSparse) late().publish();
      if (p_.has_tail) tile::start_times_transposed<true>(scores, shared_.q_tail, tails().wait());
      if (has_weights && Config::kSparse) late().publish();
      const auto start = [&] {
        return attention::Blocks<Config::kColumns>{work.columns}.start_of(block);
      };
      const bool is_ready = ready.contains(block) || options.proves_ready(start());
      tile::finish(scores);
      release_keys();
      if (!is_ready) [[unlikely]]
        options.apply(scores, block, start());
      corrections = {};
      softmax.advance(scores, weights, corrections, !has_weights);
    }
    write(weights, corrections);
    Base::news_in(late().slot()).partials = softmax.partials();
    __syncwarp();
    early().publish(), late().publish();
  }

 private:
  /// Each block takes one step in every ring but `keys_`, so they can all go by one count. The
  /// weights are those of the block whose scores finished last.
  ANYATTN_DEVICE auto late() const {
    return tile::Ring(shared_.weights, shared_.weight_barriers[0], count_ - 1);
  }
  ANYATTN_DEVICE auto early() const {
    return tile::Ring(shared_.weights, shared_.weight_barriers[1], count_ - 1);
  }
  ANYATTN_DEVICE auto tails() const {
    return tile::Ring(shared_.tail, shared_.tail_barriers, count_);
  }
  ANYATTN_DEVICE auto second_halves() const {
    if constexpr (Config::kMla) {
      return tile::Ring(shared_.values[0], shared_.value_barriers[0], count_);
    } else {
      return keys_.next();
    }
  }

  /// Each quad takes its own two rows, for shared memory too. The tensor cores wait for this, and
  /// code that runs once takes its time by the instruction.
  ANYATTN_DEVICE void load_queries(const Work& work, Queries& first_half) const {
    const core::Problem& p = p_.problem;
    const auto rows = tile::for_each_row<const T*>([&](int half) {
      return reinterpret_cast<const T*>(p.q.data) +
             offset_of_row(p.q, work.packed, work.live(Base::first_row() + tile::row_of(half)));
    });
    ptx::barrier_sync(Config::kOwnBarrier, tile::kGroupThreads);  // the last work's products ended
    copy_vectors(shared_.q_half, warp_, rows, Config::kHalf, p.dim);
    copy_vectors(shared_.q_tail, warp_, rows, p_.tail_column, p.dim);
    load_vectors(first_half, p.dim, [&](int half) { return rows[half]; });
    ptx::wait_for_copies();
    ptx::expose_to_async_units();
    ptx::barrier_sync(Config::kOwnBarrier, tile::kGroupThreads);
  }

  /// With MLA the summers release the halves.
  ANYATTN_DEVICE void release_keys() {
    if (p_.has_tail) tails().release_in_cluster();
    Config::kMla ? keys_.pass() : keys_.release_in_cluster();
    if (!Config::kMla && p_.two_key_halves) keys_.release_in_cluster();
    ++count_;
  }

  /// The summers make the fence for wgmma, since the scorer has no time to spare.
  ANYATTN_DEVICE void write(const typename Softmax::Weights& weights,
                            Corrections corrections) const {
    if (p_.two_value_halves) early().claim();
    late().claim().write(warp_ * tile::kWarpRows, weights);
    Base::news_in(late().slot()).corrections = corrections.factors;
    __syncwarp();
  }

  tile::Ring<typename Config::Half, 3> keys_;
  uint32_t count_ = 0;  // of blocks
};

template <class Config>
class WideSummer : WideWarp<Config> {
  using Base = WideWarp<Config>;
  using Base::p_, Base::shared_;
  using typename Base::T, typename Base::Work;
  using Output = tile::Accumulator<Config::kHalf>;
  using Result = attention::PackedResult<Config::kHalf>;

 public:
  ANYATTN_DEVICE WideSummer(const typename Config::Params& p, typename Config::Shared& shared,
                            int warp, int half)
      : Base(p, shared, warp), half_(half) {}

  ANYATTN_DEVICE void take(const Work& work) {
    Output out = {};
    Result result{out, {}, tile::in_each_row(1.F), Base::first_row(), half_ * Config::kHalf};
    const int blocks = Config::blocks_of(work);
    if (blocks > 0 && (half_ == 0 || p_.two_value_halves)) {
      if (Config::kMla && half_ == 0) {
        sum(blocks, tile::Ring(shared_.keys, shared_.key_barriers, count_), result);
      } else {
        const int ring = Config::kMla ? 0 : half_;
        sum(blocks, tile::Ring(shared_.values[ring], shared_.value_barriers[ring], count_), result);
      }
      result.scales = Base::options_of(work).log2();
    }
    const auto has_rows = [&] { return ptx::uniform(result.first_row < work.packed.rows); };
    // The first half's warps write what both halves read.
    if (!Config::kSparse && ptx::uniform(work.resumes)) {
      ptx::barrier_sync(Config::kOwnBarrier + 1, 2 * tile::kGroupThreads);
      if (has_rows()) p_.partials.template resume<true>(work, result);
      ptx::barrier_sync(Config::kOwnBarrier + 1, 2 * tile::kGroupThreads);
    }
    if (!has_rows()) return;
    Config::template finish<T>(p_, work, result);
  }

 private:
  /// Two laps of each of the rings.
  static constexpr uint32_t kPeriod = 12;

  template <class Values>
  ANYATTN_DEVICE void sum(int blocks, Values values, Result& result) {
    tile::Ring weights(shared_.weights, shared_.weight_barriers[half_], count_);
    count_ = (count_ + blocks) % kPeriod;
#pragma unroll 1
    for (; blocks > 0; --blocks) {
      weights.wait();
      ptx::expose_to_async_units();
      const auto& news = Base::news_in(weights.slot());
      const tile::PerRow corrections = news.corrections;
      if (!ptx::all_lanes(corrections[0] == 1 && corrections[1] == 1)) [[unlikely]]
        result.out.scale_rows(corrections);
      tile::start_add_times(result.out, weights.front(), values.wait());  // O += P V
      result.partials = news.partials;
      tile::finish(result.out);
      values.release_in_cluster();
      weights.release();
    }
  }

  const int half_;
  uint32_t count_ = 0;  // of blocks
};

template <class Element, bool kValuesInKeys, class Base>
ANYATTN_DEVICE void WideForward<Element, kValuesInKeys, Base>::compute(const Params& p,
                                                                       Shared& shared, int warp) {
  Base::find_share(p, shared);
  if (warp < tile::kGroupWarps) {
    ptx::grow_registers<Registers::kScorer>();
    WideScorer<WideForward> scorer(p, shared, warp);
    Base::for_each_work(shared, [&](const Work& work) { scorer.take(work); });
  } else {
    ptx::grow_registers<Registers::kSummer>();
    WideSummer<WideForward> summer(p, shared, warp % tile::kGroupWarps,
                                   warp / tile::kGroupWarps - 1);
    Base::for_each_work(shared, [&](const Work& work) { summer.take(work); });
  }
}

}  // namespace anyattn::hopper

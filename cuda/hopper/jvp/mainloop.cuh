// Forward mode on Hopper. attention/tangent.cuh has the formula. In its turn on the tensor cores, a
// warpgroup starts its next block's three products with K, and its last block's two with V.
#pragma once

#include "attention/tangent.cuh"
#include "hopper/jvp/config.cuh"

namespace anyattn::hopper {

/// A math warp. The four of a warpgroup run in step.
template <class Config>
class JvpWarp {
  using T = typename Config::T;
  using Policy = typename Config::Policy;
  using Work = typename Config::Work;
  using Tiles = typename Config::Tiles;
  using Sum = tile::Accumulator<Config::kValueDim>;

 public:
  ANYATTN_DEVICE JvpWarp(const typename Config::Params& p, typename Config::Shared& shared,
                         int warp)
      : p_(p),
        warp_(warp),
        own_(shared.own[warp]),
        works_(shared.work, shared.work_barriers),
        queries_(shared.q[group()], shared.q_barriers[group()]),
        keys_(shared.k, shared.k_barriers),
        values_(shared.v, shared.v_barriers),
        ping_pong_(group()) {}

  ANYATTN_DEVICE void run() {
    while (!ptx::uniform(works_.wait().rows.empty())) {
      const Work& work = works_.front();
      attention::RowTangents rows(work, warp_, p_.problem);
      Sum sum{};
      if (!ptx::uniform(work.columns.empty())) {
        const auto [mine, before, after] = share_of<Config>(work, group(), p_.problem);
        if (mine.empty()) queries_.skip();
        pass_over(before);
        if (!mine.empty()) attend(work, mine, rows, sum);
        pass_over(after);
      }
      store(work, rows, sum);
      __syncwarp();
      works_.release();
    }
    own_.output.drain();
  }

 private:
  ANYATTN_DEVICE int group() const { return warp_ / tile::kGroupWarps; }

  ANYATTN_DEVICE void pass_over(int blocks) {
#pragma unroll 1
    for (; blocks > 0; --blocks) {
      ping_pong_.take(), ping_pong_.pass();
      keys_.skip(), values_.skip();
    }
  }

  ANYATTN_DEVICE void attend(const Work& work, Span blocks, attention::RowTangents& rows,
                             Sum& sum) {
    if (p_.problem.bias.present) own_.output.drain();
    int block = blocks.end - 1, gap;
    Policy policy(p_.problem, p_.policy, work, work.live_share(warp_, tile::kWarpRows), block,
                  own_.policy);
    const Span unmasked = attention::unmasked_blocks<Config::kColumns, true>(
        work, work.share(warp_, tile::kWarpRows));
    tile::Fragment<T, Config::kDim> q;
    queries_.wait().primal.read(warp_ % tile::kGroupWarps * tile::kWarpRows, q);
    tile::Accumulator<Config::kColumns> scores, tangents;
    tile::Fragment<T, Config::kColumns> weights, weighed;

    const auto start_scores = [&] {
      const Tiles& k = keys_.front();
      tile::start_times_transposed(scores, q, k.primal);
      tile::start_times_transposed(tangents, queries_.front().tangent, k.primal);
      tile::start_times_transposed<true>(tangents, q, k.tangent);
    };
    const auto start_sum = [&](const Tiles& v) {
      tile::start_add_times(sum, weighed, v.primal);
      tile::start_add_times<1, true>(sum, weights, v.tangent);
    };
    const auto weigh = [&] {
      tile::pin(scores);
      keys_.release();
      if (block - gap == blocks.begin) queries_.release();
      rows.weigh(scores, tangents, work, block, unmasked.contains(block), policy, p_);
    };
    const auto round = [&] {
      weights.set(scores), weighed.set(tangents);
      policy.drop(weights), policy.drop(weighed);
    };

    keys_.wait();
    ping_pong_.take();
    start_scores();
    ping_pong_.pass();
    gap = policy.open(block, blocks.begin);
    tile::finish(tangents);
    weigh(), round();
    while ((block -= 1 + gap) >= blocks.begin) {
      keys_.wait();
      ping_pong_.take();
      start_scores(), start_sum(values_.wait());
      ping_pong_.pass();
      gap = policy.open(block, blocks.begin);
      tile::finish<2>(tangents);
      weigh();
      tile::finish(sum);
      values_.release();
      round();
    }
    policy.clear_padding(values_.wait().primal, values_.front().tangent);
    start_sum(values_.front());
    tile::finish(sum);
    values_.release();
  }

  ANYATTN_DEVICE void store(const Work& work, const attention::RowTangents& rows, Sum& sum) {
    const core::Problem& problem = p_.problem;
    const Span mine = work.share(warp_, tile::kWarpRows);
    if (ptx::uniform(mine.empty())) return;
    rows.finish<T>(sum, p_.policy.gain, 0, work, problem);
    p_.tout.template store<core::Pass::kForward>(sum, problem.tout, problem.value_dim,
                                                 work.coord_of_results(mine), own_.output);
  }

  const typename Config::Params& p_;
  const int warp_;
  typename Config::Own& own_;
  tile::Ring<Work, kWorkStages> works_;
  tile::Ring<Tiles, Config::kQStages> queries_;
  tile::Ring<Tiles, Config::kStages> keys_, values_;
  tile::PingPong<Config::kGroups> ping_pong_;
};

template <class T, int kDim>
ANYATTN_DEVICE void Jvp<T, kDim>::compute(const Params& p, Shared& shared, int warp) {
  JvpWarp<Jvp>(p, shared, warp).run();
}

}  // namespace anyattn::hopper

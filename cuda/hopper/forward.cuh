// The forward pass on Hopper.
//
// A persistent block takes tiles of queries from a queue. One loader thread feeds Q, K and V
// through TMA. The math warpgroups, 64 queries each, take turns on the tensor cores: while one runs
// Q K^T for its next block of keys and P V for its last, the others exponentiate.
#pragma once

#include <cstdint>

#include "attention/mask.cuh"
#include "attention/store.cuh"
#include "hopper/forward_config.cuh"

namespace anyattn::hopper {

using attention::Work;
using core::Span;

/// The loader thread. Blocks go from last to first, which puts a causal tile's diagonal, and with
/// it the largest scores of most models, in the block that sets the softmax's reference.
template <class Config>
ANYATTN_DEVICE void load_tiles(const ForwardParams<Config>& p, ForwardShared<Config>& shared) {
  tile::Ring works(shared.work, shared.work_barriers);
  tile::Ring keys(shared.k, shared.k_barriers);
  tile::Ring values(shared.v, shared.v_barriers);
  ptx::prefetch(p.q), ptx::prefetch(p.k), ptx::prefetch(p.v);

  uint32_t q_count = 0;
  for (uint32_t ticket = p.queue.first(); p.queue.has(ticket);) {
    const Work work = p.queue.at(ticket, p.problem);
    works.push(work);
    if (work.keys.empty()) {
      ticket = p.queue.draw();
      continue;
    }
    const int last_block = attention::Blocks<Config::kKeys>{work.keys}.count() - 1;
    tile::Corner at{work.batch_outer, work.batch_inner,
                    work.keys.begin + last_block * Config::kKeys,
                    static_cast<int32_t>(work.head / p.group_size)};
    keys.push(p.k, at);  // before Q, whose buffers may still be in use
#pragma unroll 1
    for (int group = 0; group < Config::kGroups; ++group) {
      const int first = work.share(group, tile::kGroupRows).begin;
      tile::Ring(shared.q[group], shared.q_barriers[group], q_count)
          .push(p.q, {work.batch_outer, work.batch_inner, first, work.head});
    }
    ++q_count;
#pragma unroll 1
    for (int block = last_block; block > 0; --block) {
      values.push(p.v, at);
      at.token -= Config::kKeys;
      keys.push(p.k, at);
    }
    ticket = p.queue.draw();  // late, for balance; its latency hides behind the wait for V
    values.push(p.v, at);
  }
  works.push(Work{});
}

/// A math warp. The four of a warpgroup run in step.
template <class Config>
class ForwardWarp {
  using T = typename Config::T;
  using Blocks = attention::Blocks<Config::kKeys>;
  using Softmax = attention::OnlineSoftmax<T, Config::kKeys>;
  using Scores = typename Softmax::Scores;
  using Output = tile::Accumulator<Config::kValueDim>;

 public:
  ANYATTN_DEVICE ForwardWarp(const ForwardParams<Config>& p, ForwardShared<Config>& shared,
                             int warp)
      : p_(p),
        warp_(warp),
        works_(shared.work, shared.work_barriers),
        queries_(shared.q[group()], shared.q_barriers[group()]),
        keys_(shared.k, shared.k_barriers),
        values_(shared.v, shared.v_barriers),
        outbox_(shared.out[warp]),
        turns_(group()) {}

  ANYATTN_DEVICE void run() {
    while (!ptx::uniform(works_.wait().queries.empty())) {
      const Work& work = works_.front();
      Softmax softmax(p_.scale.log2);
      Output out{};
      if (!ptx::uniform(work.keys.empty())) sweep(work, softmax, out);
      store(work, softmax.finish(), out);
      __syncwarp();  // also keeps ptxas from taking this loop for divergent
      works_.release();
    }
    outbox_.drain();
  }

 private:
  ANYATTN_DEVICE int group() const { return warp_ / tile::kGroupWarps; }

  /// Goes through the tile's blocks, and attends to those that this warpgroup sees.
  ANYATTN_DEVICE void sweep(const Work& work, Softmax& softmax, Output& out) {
    const Blocks blocks{work.keys};
    const Span seen = work.band.seen_by_any(work.share(group(), tile::kGroupRows));
    const int count = ptx::uniform(blocks.count());
    if (ptx::uniform(seen.empty())) {
      queries_.skip();
      return pass_over(count);
    }
    const Span mine = attention::uniform(blocks.touching(seen));
    pass_over(count - mine.end);
    if constexpr (Config::kQInRegisters) {
      tile::Fragment<T, Config::kDim> q;
      queries_.wait().read(warp_ % tile::kGroupWarps * tile::kWarpRows, q);
      attend(work, mine, q, softmax, out);
    } else {
      attend(work, mine, queries_.wait(), softmax, out);
    }
    pass_over(mine.begin);
  }

  ANYATTN_DEVICE void pass_over(int blocks) {
#pragma unroll 1
    for (; blocks > 0; --blocks) {
      turns_.take();
      turns_.pass();
      keys_.skip();
      values_.skip();
    }
  }

  template <class Q>
  ANYATTN_DEVICE void attend(const Work& work, Span blocks, const Q& q, Softmax& softmax,
                             Output& out) {
    Scores scores;
    typename Softmax::Weights weights;
    const Span plain = plain_blocks(work);
    // Q in registers goes back only after a product has used it. Sooner, the arrival could overtake
    // the reads, and TMA overwrite what they had yet to fetch.
    const int frees_q = Config::kQInRegisters ? blocks.end - 1 : blocks.begin;
    const auto release_inputs_of = [&](int block) {
      keys_.release();
      if (block == frees_q) queries_.release();
    };

    int block = blocks.end - 1;
    keys_.wait();
    turns_.take();
    tile::start_times_transposed(scores, q, keys_.front());
    turns_.pass();
    tile::finish(scores);
    release_inputs_of(block);
    if (!plain.contains(block)) adjust(scores, work, block);
    softmax.start(scores, weights);

    while (--block >= blocks.begin) {
      keys_.wait();
      turns_.take();
      tile::start_times_transposed(scores, q, keys_.front());  // S = Q K^T, for this block
      tile::start_add_times(out, weights, values_.wait());     // O += P V, for the one before
      turns_.pass();
      tile::finish<1>(scores);
      release_inputs_of(block);
      tile::finish(out);
      values_.release();
      if (!plain.contains(block)) adjust(scores, work, block);
      softmax.advance(scores, weights, out);
    }

    tile::start_add_times(out, weights, values_.wait());
    tile::finish(out);
    values_.release();
  }

  /// The blocks whose scores this warp can exponentiate as they come.
  ANYATTN_DEVICE Span plain_blocks(const Work& work) const {
    const Span keys = work.band.seen_by_all(work.share(warp_, tile::kWarpRows));
    return attention::uniform(p_.scale.early == 1 ? Blocks{work.keys}.inside(keys) : Span{});
  }

  ANYATTN_DEVICE void adjust(Scores& scores, const Work& work, int block) const {
    if (p_.scale.early != 1) scores.scale_rows({p_.scale.early, p_.scale.early});
    attention::mask_band(scores, work.band, work.share(warp_, tile::kWarpRows),
                         work.keys.begin + block * Config::kKeys);
  }

  ANYATTN_DEVICE void store(const Work& work, const attention::RowTotals& totals, Output& out) {
    const core::Problem& problem = p_.problem;
    const Span mine = work.share(warp_, tile::kWarpRows);
    if (ptx::uniform(mine.empty())) return;
    const auto rows = [&](const core::Operand& tensor) {
      return attention::Rows{tensor, work.batch(), mine, work.head};
    };
    out.scale_rows(totals.inverse);
    if (p_.out_is_mapped) {
      outbox_.send(out, p_.out, {work.batch_outer, work.batch_inner, mine.begin, work.head});
    } else {
      rows(problem.out).template store<T>(out, problem.value_dim);
    }
    if (problem.lse.present) rows(problem.lse).store(totals.lse);
  }

  const ForwardParams<Config>& p_;
  const int warp_;
  tile::Ring<Work, Config::kWorkStages> works_;
  tile::Ring<typename Config::QTile, Config::kQStages> queries_;
  tile::Ring<typename Config::KTile, Config::kStages> keys_;
  tile::Ring<typename Config::VTile, Config::kStages> values_;
  typename Config::Outbox& outbox_;
  tile::Turns<Config::kGroups> turns_;
};

template <class Config>
__global__ void __launch_bounds__(Config::Registers::kThreads, 1)
    forward(const __grid_constant__ ForwardParams<Config> p) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<ForwardShared<Config>*>(memory);
  if (threadIdx.x == 0) shared.init();
  __syncthreads();

  const int warp = ptx::warp_index();
  if (warp >= Config::kMathWarps) {
    ptx::shrink_registers<Config::Registers::kLoader>();
    if (warp == Config::kMathWarps && ptx::elect_one()) load_tiles(p, shared);
  } else {
    ptx::grow_registers<Config::Registers::kMath>();
    ForwardWarp<Config>(p, shared, warp).run();
  }
}

}  // namespace anyattn::hopper

// Adding dQ up in a fixed order, for `deterministic`: that of the tiles of keys.
//
// Each block of queries has a word in `dq_turns` for each warpgroup, which holds the number of the
// tile whose turn is next. A warpgroup stages its dQ and goes on, and a thread of its own waits for
// the turn, adds, and passes the turn on. The first tile stores instead, so the sums need no
// clearing.
//
// A tile waits only for one that has an earlier index, and so is already running. Sequences whose
// offsets overlap share words, but a word never falls, so even they do not wait for ever.
#pragma once

#include "hopper/backward/config.cuh"

namespace anyattn::hopper {

/// The named barrier at which a warpgroup hands its dQ over.
struct DqHandOver {
  static constexpr int kFirst = 8, kThreads = tile::kGroupThreads + ptx::kLanes;

  ANYATTN_DEVICE static void give(int group) { ptx::barrier_arrive(kFirst + group, kThreads); }
  ANYATTN_DEVICE static void take(int group) { ptx::barrier_sync(kFirst + group, kThreads); }
};

/// Which of a block's dQ a math warp has, in fragments.
template <class Config>
struct DqShare {
  /// Otherwise the warpgroups divide K's columns.
  static constexpr bool kDividesQueries = Config::DsTile::kPanels == 2;
  static constexpr int kColumns = kDividesQueries ? Config::kDim : Config::kDim <= 64 ? 32 : 64;
  static constexpr int kFragments = kColumns / attention::AccumFragment::kColumns;

  int row, column, width;

  ANYATTN_DEVICE DqShare(int warp, const core::Problem& p)
      : row(kDividesQueries ? warp : warp % tile::kGroupWarps),
        column(kDividesQueries ? 0 : warp / tile::kGroupWarps * kFragments),
        width((p.dim + attention::AccumFragment::kColumns - 1U) /
              attention::AccumFragment::kColumns) {}

  ANYATTN_DEVICE int offset() const { return row * width + column; }

  /// It may be negative, or more than the warp has.
  ANYATTN_DEVICE int count(int queries) const {
    return row * attention::AccumFragment::kRows < queries ? width - column : 0;
  }
};

template <class Config>
class DqWriter {
  using Work = typename Config::Work;
  static_assert(Config::kDqFragments == DqShare<Config>::kFragments);

 public:
  ANYATTN_DEVICE DqWriter(const core::Problem& p, typename Config::Shared& shared, int group)
      : p_(p), shared_(shared), group_(group) {}

  ANYATTN_DEVICE void run() const {
    tile::Ring works(shared_.work, shared_.work_barriers);
    for (; !works.wait().rows.empty(); works.release_alone()) {
      if (!works.front().columns.empty()) write(works.front());
    }
  }

 private:
  ANYATTN_DEVICE void write(const Work& work) const {
    const Span earlier = work.band.seen_by_any({work.rows.begin - Config::kRows, work.rows.begin});
    const int first_alone = earlier.empty() ? 0 : earlier.end;
    const int queries = p_.token_range(core::Side::kQueries, work.batch()).size;
#pragma unroll 1
    for (int start = (work.columns.end - 1) & -Config::kColumns; start >= work.columns.begin;
         start -= Config::kColumns) {
#pragma unroll 1
      for (int head = work.column_heads.begin; head < work.column_heads.end; ++head)
        write(work, start, head, start >= first_alone, queries - start);
    }
  }

  ANYATTN_DEVICE void write(const Work& work, int start, int head, bool is_first,
                            int queries) const {
    const uint32_t row = attention::accum_row(work, start, p_);
    uint32_t* turn =
        p_.dq_turns.row_of<uint32_t>(work.batch(), row / attention::AccumFragment::kRows, head) +
        group_;
    auto* sums = attention::first_fragment(p_.dq_accum, work.batch(), row, head);
    while (!is_first && ptx::load_acquire(turn) < number_of(work)) __nanosleep(40);
    ptx::fence_global_tma();
    DqHandOver::take(group_);
#pragma unroll 1
    for (int warp = group_ * tile::kGroupWarps; warp < (group_ + 1) * tile::kGroupWarps; ++warp) {
      const DqShare<Config> share(warp, p_);
      const int bytes =
          min(share.count(queries), Config::kDqFragments) * static_cast<int>(sizeof(*sums));
      if (bytes <= 0) break;
      is_first ? ptx::tma_store(sums + share.offset(), shared_.own[warp].dq, bytes)
               : ptx::tma_add_floats(sums + share.offset(), shared_.own[warp].dq, bytes);
    }
    ptx::wait_for_tma_stores();
    shared_.order.dq_read[group_].arrive();
    ptx::complete_tma_stores();
    ptx::fence_global_tma();
    ptx::raise_release(turn, number_of(work) + 1);
  }

  ANYATTN_DEVICE static uint32_t number_of(const Work& work) {
    return static_cast<uint32_t>(work.rows.begin) / Config::kRows;
  }

  const core::Problem& p_;
  typename Config::Shared& shared_;
  const int group_;
};

template <class T, int kDim, int kValueDim, Gradients kGradients, BackwardShape kShape,
          Scoring kScoring>
ANYATTN_DEVICE void Backward<T, kDim, kValueDim, kGradients, kShape, kScoring>::write_dq(
    const Params& p, Shared& shared, int group) {
  DqWriter<Backward>(p.problem, shared, group).run();
}

}  // namespace anyattn::hopper

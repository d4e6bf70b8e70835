// Adding dQ up in memory. The math warpgroups stage their dQ and go on, and the writer thread sends
// it through TMA. The first tile to reach a block of queries stores instead, so the sums need no
// clearing.
//
// Each block has a word in `dq_states`, which only grows. It says whether a tile has claimed the
// block, and whether that has stored it. Or, if tiles take turns, it holds the number of the tile
// whose turn is next. A tile then waits only for one that has an earlier index, and so is already
// running.
//
// TMA's writes count as complete before another multiprocessor's are sure to follow them, so a word
// is raised with a release. That takes most of a step, and has a thread of its own. Within the
// kernel only TMA touches the sums, so there is no proxy fence.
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
  static constexpr int kFragments = Config::kDqColumns / attention::AccumFragment::kColumns;

  int row, column, width;

  ANYATTN_DEVICE DqShare(int warp, const core::Problem& p)
      : row(Config::kDividesQueries ? warp : warp % tile::kGroupWarps),
        column(Config::kDividesQueries ? 0 : warp / tile::kGroupWarps * kFragments),
        width((p.dim + attention::AccumFragment::kColumns - 1U) /
              attention::AccumFragment::kColumns) {}

  ANYATTN_DEVICE int offset() const { return row * width + column; }

  /// It may be negative, or more than the warp has.
  ANYATTN_DEVICE int count(int queries) const {
    return row * attention::AccumFragment::kRows < queries ? width - column : 0;
  }
};

/// Either thread's end of the way from the writer to the releaser. They meet for each item.
class DqReleases {
 public:
  ANYATTN_DEVICE explicit DqReleases(DqRelease (&slots)[2]) : slots_(slots) {}

  ANYATTN_DEVICE void push(DqRelease release) {
    slots_[slot_ ^= 1] = release;
    ptx::barrier_sync(kBarrier, kThreads);
  }

  /// Until there is one with no word.
  ANYATTN_DEVICE void release_all() {
    while (true) {
      ptx::barrier_sync(kBarrier, kThreads);
      const DqRelease release = slots_[slot_ ^= 1];
      if (release.word == nullptr) return;
      ptx::raise_release(release.word, release.value);
    }
  }

 private:
  static constexpr int kBarrier = 14, kThreads = 2 * ptx::kLanes;

  DqRelease (&slots_)[2];
  uint32_t slot_ = 0;
};

template <class Config>
class DqWriter {
  using Work = typename Config::Work;
  using Fragment = attention::AccumFragment;
  enum State : uint32_t { kUntouched, kClaimed, kStored };

  struct Block {
    Fragment* sums;
    uint32_t* word;
    int queries;
    bool stores;
  };

 public:
  ANYATTN_DEVICE DqWriter(const typename Config::Params& p, typename Config::Shared& shared)
      : p_(p), shared_(shared), releases_(shared.writer.releases) {}

  ANYATTN_DEVICE void run() {
    tile::Ring works(shared_.work, shared_.work_barriers);
    for (; !works.wait().rows.empty(); works.release_alone()) {
      if (!works.front().columns.empty()) write(works.front());
    }
    releases_.push({});
  }

 private:
  ANYATTN_DEVICE void write(const Work& work) {
    const core::Problem& problem = p_.problem;
    const bool takes_turns = Config::kCanTakeTurns && p_.takes_turns;
    const Span earlier = work.band.seen_by_any({work.rows.begin - Config::kRows, work.rows.begin});
    const int first_alone = earlier.empty() ? 0 : earlier.end;
    const uint32_t awaited = takes_turns ? uint32_t(work.rows.begin) / Config::kRows : kStored;
    const int queries = problem.token_range(core::Side::kQueries, work.batch()).size;
    Block block;
    const auto finish_block = [&] {
      send(block, 1);
      if (!takes_turns && !block.stores) return;
      ptx::complete_tma_stores();
      releases_.push({block.word, takes_turns ? awaited + 1 : kStored});
    };
    for_each_step<Config>(work, NoRequest{}, problem, [&](const tile::TileCoord& at, bool first) {
      const int start = at.token - work.first_column;
      const uint32_t row = attention::accum_row(work, start, problem);
      auto* word = problem.dq_states.row_of<uint32_t>(at.batch, row / Fragment::kRows, at.head);
      // Whoever claims a block has no other tile left to wait for, so none waits for ever.
      uint32_t state = ptx::raise(word, takes_turns ? kUntouched : kClaimed);
      if (!first) finish_block();
      ptx::pin(state);
      block = {attention::first_fragment(problem.dq_accum, at.batch, row, at.head), word,
               queries - start, takes_turns ? start >= first_alone : state == kUntouched};
      while (!block.stores && state < awaited) state = ptx::load_acquire(word);
      ptx::acquire();
      send(block, 0);
    });
    finish_block();
  }

  ANYATTN_DEVICE void send(const Block& block, int group) const {
    const DqShare<Config> share(group * tile::kGroupWarps, p_.problem);
    const int bytes = min(share.count(block.queries), Config::kDqFragments) * int{sizeof(Fragment)};
    Fragment* sums = block.sums + share.offset();
    DqHandOver::take(group);
#pragma unroll
    for (int warp = 0; warp < tile::kGroupWarps; ++warp, sums += share.width) {
      if (bytes <= 0 || (share.row + warp) * Fragment::kRows >= block.queries) break;
      const Fragment* staged = shared_.own[group * tile::kGroupWarps + warp].dq;
      block.stores ? ptx::tma_store(sums, staged, bytes) : ptx::tma_add_floats(sums, staged, bytes);
    }
    ptx::wait_for_tma_stores();
    shared_.writer.dq_read[group].arrive();
  }

  const typename Config::Params& p_;
  typename Config::Shared& shared_;
  DqReleases releases_;
};

template <class T, int kDim, int kValueDim, Gradients kGradients, BackwardShape kShape,
          Scoring kScoring>
ANYATTN_DEVICE void Backward<T, kDim, kValueDim, kGradients, kShape, kScoring>::write_dq(
    const Params& p, Shared& shared, bool releases) {
  releases ? DqReleases(shared.writer.releases).release_all() : DqWriter<Backward>(p, shared).run();
}

}  // namespace anyattn::hopper

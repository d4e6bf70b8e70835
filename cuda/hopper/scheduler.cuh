// Handing tiles to a CTA's loader and math warps.
//
// Beside busy math warps, one thread takes longer to pick and describe a tile than they take over a
// block of columns. So a scheduler thread does it while the loader is still on the tile before. It
// sleeps on a named barrier meanwhile: polling an mbarrier would slow the math warps down.
#pragma once

#include <cstdint>

#include "attention/work.cuh"
#include "hopper/pair.cuh"
#include "tile/ring.cuh"

namespace anyattn::hopper {

inline constexpr int kWorkStages = 4;

/// The loader's request for the next work. It is made late, for balance.
class Request {
 public:
  static constexpr int kBlocksAhead = 2;

  ANYATTN_DEVICE static void make() { ptx::barrier_arrive(kBarrier, kThreads); }

  /// Blocks are loaded from last to first.
  ANYATTN_DEVICE void make_near_end(int block) {
    if (made_ || block > kBlocksAhead) return;
    make();
    made_ = true;
  }

  ANYATTN_DEVICE static void wait() { ptx::barrier_sync(kBarrier, kThreads); }

 private:
  static constexpr int kBarrier = 15;               // PingPong has the first few
  static constexpr int kThreads = 2 * ptx::kLanes;  // a barrier counts whole warps

  bool made_ = false;
};

/// For a thread that follows the loader's steps.
struct NoRequest {
  ANYATTN_DEVICE void make_near_end(int) {}
};

/// The scheduler thread. With plain scores, a work's columns start on a multiple of `kAlignment`.
template <class Config, int kAlignment = 1>
ANYATTN_DEVICE void schedule_tiles(const typename Config::Params& p,
                                   typename Config::Shared& shared,
                                   bool waits_for_earlier = false) {
  using Policy = typename Config::Policy;
  tile::Ring works(shared.work, shared.work_barriers);
  const auto next = [&] { return waits_for_earlier ? p.scheduler.draw() : p.scheduler.next(); };
  for (uint32_t tile_index = waits_for_earlier ? next() : p.scheduler.first();
       p.scheduler.has(tile_index, p.problem); tile_index = draw_index<true>(shared, true, next)) {
    const auto place = p.scheduler.locate(tile_index, p.problem);
    core::Span sources = p.scheduler.sources(place);
    do {
      attention::Work work =
          p.scheduler.work(place, sources, p.problem, Policy::most_heads(p.problem));
      if (!Policy::kMasked && !work.columns.empty()) work.columns.begin &= -kAlignment;
      sources.begin += work.column_heads.size();
      works.push_written([&](typename Policy::Work& slot) {
        static_cast<attention::Work&>(slot) = work;
        Policy::complete(slot, p.problem);  // which may yet find it empty
      });
      Request::wait();
    } while (!sources.empty());
  }
  works.push_written([](typename Policy::Work& slot) { slot.rows = {}; });
}

/// The loader thread calls load(work, request) for each work that has columns.
template <class Shared, class Load>
ANYATTN_DEVICE void load_each_work(Shared& shared, Load load) {
  tile::Ring works(shared.work, shared.work_barriers);
  for (; !works.wait().rows.empty(); works.release_alone()) {
    Request request;
    if (!works.front().columns.empty()) load(works.front(), request);
    request.make_near_end(0);
  }
}

/// The loader of a backward kernel calls load(coordinates, whether first) for each of a work's
/// steps. Blocks go from last to first, and each block through all its heads, so that the tiles in
/// flight read the same columns at about the same time.
template <class Config, class Load>
ANYATTN_DEVICE void for_each_step(const typename Config::Work& work, auto&& request,
                                  const core::Problem& p, Load load) {
  const attention::Blocks<Config::kColumns> blocks{work.columns};
  bool first = true;
#pragma unroll 1
  for (int block = blocks.count() - 1; block >= 0;
       block -= 1 + Config::Policy::gap_below(block, work, p)) {
    request.make_near_end(block);
#pragma unroll 1
    for (int i = 0; i < (Config::Policy::kBiased ? 1 : work.column_heads.size());
         ++i, first = false)
      load(work.coord_of_columns(blocks.start_of(block), work.column_heads.begin + i), first);
  }
}

}  // namespace anyattn::hopper

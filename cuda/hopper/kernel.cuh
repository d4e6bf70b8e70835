// What the forward and backward kernels have in common: a persistent CTA in which one thread
// schedules tiles, and one loads them for some math warpgroups, each with 64 of a tile's rows. More
// loaders, waiting on mbarriers, slow the math warps down, so only small pages have them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <type_traits>

#include "attention/policy.cuh"
#include "attention/tile_scheduler.cuh"
#include "core/plan/kernel.h"
#include "hopper/pair.cuh"
#include "hopper/scheduler.cuh"
#include "runtime/launch.cuh"
#include "support/passes.h"
#include "support/tile_scheduler.h"
#include "tile/ring.cuh"
#include "tile/warpgroup.cuh"

namespace anyattn::hopper {

using attention::PolicyFor;
using attention::Scoring;
using core::Span;
using enum Scoring;

/// The blocks that a warpgroup attends to, and how many the loader sends before and after them.
struct Share {
  Span blocks;
  int before, after;
};

template <class Config>
ANYATTN_DEVICE Share share_of(const typename Config::Policy::Work& work, int group,
                              const core::Problem& problem) {
  using Policy = typename Config::Policy;
  const attention::Blocks<Config::kColumns> blocks{work.columns};
  Span seen = work.band.seen_by_any(work.share(group, tile::kGroupRows));
  if (Policy::kMasked) seen = seen & work.columns;
  const int count = ptx::uniform(blocks.count());
  if (ptx::uniform(seen.empty())) {
    int sent = 0;
    for (int block = count - 1; block >= 0; block -= 1 + Policy::gap_below(block, work, problem))
      ++sent;
    return {{}, ptx::uniform(sent), 0};
  }
  const Span mine =
      Policy::has_gaps(problem) ? Span{0, count} : attention::uniform(blocks.touching(seen));
  return {mine, count - mine.end, mine.begin};
}

/// What the loader warpgroup's warps do, unless the kernel has roles of its own.
template <class Config>
ANYATTN_DEVICE void produce(const typename Config::Params& p, typename Config::Shared& shared,
                            int warp) {
  if constexpr (requires { &Config::produce; }) {
    Config::produce(p, shared, warp);
  } else {
    if (warp == 1) ptx::run_alone([&] { Config::schedule(p, shared); });
    if constexpr (requires { requires Config::kHasWriter; }) {
      if (warp >= 2) ptx::run_alone([&] { Config::write_dq(p, shared, warp == 3); });
    }
    if constexpr (requires { &Config::gathers; }) {
      if (Config::gathers(p.problem)) {
        if (warp == 0) Config::gather_keys(p, shared);
        if (warp == 2) Config::gather_values(p, shared);
        return;
      }
    }
    if (warp == 0) ptx::run_alone([&] { Config::load(p, shared); });
  }
}

template <class Config>
__global__ void __launch_bounds__(Config::Registers::kThreads, 1)
    attention_kernel(const __grid_constant__ typename Config::Params p) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Config::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.init(p.problem);
    ptx::expose_to_async_units();
  }
  if (threadIdx.x / ptx::kLanes == Config::kMathWarps) ptx::prefetch_argument(p);
  if constexpr (requires { &Config::prefetch; }) {
    if (threadIdx.x / ptx::kLanes == 1) Config::prefetch(p);
  }
  constexpr bool kPairs = kHasRelay<typename Config::Shared>;
  kPairs ? ptx::cluster_sync() : __syncthreads();
  if constexpr (requires { &Config::admits_later; }) {
    ptx::wait_for_earlier_kernels();
    if (!Config::admits_later(p)) ptx::admit_next_kernel();
  } else {
    ptx::await_earlier_kernels();
  }

  const int warp = ptx::warp_index();
  if (warp >= Config::kMathWarps) {
    ptx::shrink_registers<Config::Registers::kLoader>();
    produce<Config>(p, shared, warp - Config::kMathWarps);
  } else {
    if constexpr (requires { Config::Registers::kMath; })  // or else each role takes its own
      ptx::grow_registers<Config::Registers::kMath>();
    Config::compute(p, shared, warp);
  }
  if (kPairs) ptx::cluster_meet();  // the other CTA may yet arrive on this one's barriers
}

/// The launch's device must be current.
template <class Config>
void launch_grid(const core::Launch& launch, const typename Config::Params& params) {
  constexpr size_t kSharedBytes = sizeof(typename Config::Shared);
  static_assert(kSharedBytes <= core::kHopperSharedBytes);
  const core::Grid& grid = launch.of(Config::kSide);
  runtime::launch<attention_kernel<Config>>({.device = launch.device,
                                             .stream = launch.context.stream,
                                             .ctas = grid.workers * grid.cluster,
                                             .threads = Config::Registers::kThreads,
                                             .shared_bytes = kSharedBytes,
                                             .early = true,
                                             .cluster = grid.cluster},
                                            params);
}

/// The same, after the tile scheduler's own kernel.
template <class Config>
void launch_kernel(const core::Launch& launch) {
  const typename Config::Params params(launch);
  support::prepare_scheduler(launch, Config::kSide, Config::kRows);
  launch_grid<Config>(launch, params);
}

/// What a pass's first kernel gives of its row in the kernel table. Its family adds the rest.
template <class Config>
constexpr core::Kernel table_row(std::string_view name) {
  return {.name = name,
          .target = core::kHopper,
          .dtype = attention::kDTypeOf<typename Config::T>,
          .loading = core::Loading::kTensorMaps,
          .max_dim = Config::kDim,
          .max_value_dim = Config::kValueDim,
          .tile = {Config::kRows, Config::kColumns},
          .row_step = tile::kGroupRows,
          .shared_bytes = sizeof(typename Config::Shared)};
}

/// The whole row of a backward pass's kernels.
template <class First, class... Others>
constexpr core::Kernel backward_row(std::string_view name) {
  core::Kernel row = support::backward_row<First, Others...>(table_row<First>(name));
  row.shared_bytes = std::max({sizeof(typename First::Shared), sizeof(typename Others::Shared)...});
  return row;
}

}  // namespace anyattn::hopper

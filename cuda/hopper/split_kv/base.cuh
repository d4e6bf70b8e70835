// What Hopper's two split-KV kernels share: their arguments, and the way that works reach the
// warps. The one for heads over 256 is in hopper/wide/.
#pragma once

#include <numeric>

#include "attention/kv_splits.cuh"
#include "attention/packed_scores.cuh"
#include "attention/partial_results.cuh"
#include "hopper/kernel.cuh"
#include "hopper/vectors.cuh"
#include "runtime/tensor_map.h"
#include "support/kv_splits.h"

namespace anyattn::hopper {

/// k or v, as the loader sees it.
struct Cache {
  tile::MappedTensor mapped{};
  int columns;
  uint32_t unit, page_step, token_step;  ///< The first is in bytes, and the others in that

  Cache(const core::Problem& p, const core::Operand& cache, int width, int run, int box_bytes)
      : columns(width) {
    if (run != 0) mapped = runtime::tensor_map(cache, width, run, box_bytes);
    const int64_t elements = core::row_unit(p, cache);
    unit = elements * size_of(cache.dtype);
    page_step = cache.strides.batch.inner / elements, token_step = cache.strides.token / elements;
  }
};

/// A CTA has `kGroups` math warpgroups, of which `kRowGroups` have rows of their own.
template <class Worker, int kKeys, int kGroups, int kRowGroups, bool kHasIndices>
struct SplitKvBase {
  static constexpr bool kSparse = kHasIndices;
  static constexpr core::Side kSide = core::Side::kQueries;
  static constexpr int kColumns = kKeys;
  static constexpr int kMathWarps = kGroups * tile::kGroupWarps;
  static constexpr int kMathThreads = kMathWarps * ptx::kLanes;
  static constexpr int kWorkReaders = kMathWarps + 3;  ///< All warps but the scheduler

  /// Named barriers. PingPong has those before, and a kernel may use those from `kOwnBarrier` on.
  static constexpr int kStartBarrier = 6, kShareBarrier = 7, kOwnBarrier = 8;

  using Scheduler = attention::PackedScheduler<Worker, kKeys, kSparse>;

  /// A work with rows for only one warpgroup goes to each in turn, and needs no ping-pong. So short
  /// ones overlap.
  struct Work : Scheduler::Work {
    uint32_t count;          ///< Its place in the ring, so that no reader keeps that in a register
    int first_group;         ///< The warpgroup that has the first rows
    const std::byte* pages;  ///< The sequence's row of the page table
  };

  struct Params {
    core::Problem problem;
    Scheduler scheduler;
    attention::PartialResults partials;
    attention::PackedTerms terms{problem};
    bool out_is_vectorized = problem.out.is_vectorized(problem.value_dim);
    int run;  ///< The keys that TMA takes at a time, or 0 if it is not used
    /// Of K, and of V, where they come from memory. More only lengthen the queues in which every
    /// other load, store and instruction fetch then waits for microseconds.
    uint32_t blocks_in_flight = 2;
    int64_t page_table_step = problem.page_table.strides.token * size_of(problem.page_table.dtype);
    Cache k, v;

    Params(const core::Launch& launch, bool uses_tma, int k_box_bytes, int v_box_bytes)
        : problem(launch.problem),
          scheduler(launch),
          partials(launch),
          run(uses_tma ? std::gcd(std::gcd(problem.pages.size,
                                           kSparse ? problem.lists.key_block.value() : 0),
                                  kKeys)
                       : 0),
          k(problem, problem.k, problem.dim, run, k_box_bytes),
          v(problem, problem.v, problem.value_dim, run, v_box_bytes) {}
  };

  /// A warp calls this while the kernel before may still run.
  ANYATTN_DEVICE static void prefetch(const Params& p) { p.scheduler.prefetch(p.problem); }

  /// With stream-K the scheduler warp admits the combine kernel, once that can read its share.
  ANYATTN_DEVICE static bool admits_later(const Params& p) { return p.scheduler.uses_stream_k(); }

  ANYATTN_DEVICE static int blocks_of(const Work& work) {
    return ptx::uniform(attention::Blocks<kKeys>{work.columns}.count());
  }

  /// A warp calls visit(work) for each, until the scheduler has no more.
  template <class Shared, class Visit>
  ANYATTN_DEVICE static void for_each_work(Shared& shared, Visit visit) {
    for (uint32_t count = 0;; ++count) {
      const Work& work = tile::Ring(shared.work, shared.work_barriers, count).wait();
      if (ptx::uniform(work.packed.rows) == 0) return;
      visit(work);
      count = ptx::uniform(work.count);
      tile::Ring(shared.work, shared.work_barriers, count).release();
    }
  }

  /// The math warps, which have nothing else to do yet, find the worker's share of stream-K.
  template <class Shared>
  ANYATTN_DEVICE static void find_share(const Params& p, Shared& shared) {
    if (!p.scheduler.uses_stream_k()) return;
    p.scheduler.template find_share<kMathThreads>(
        shared.schedule, p.problem, [] { ptx::barrier_sync(kStartBarrier, kMathThreads); });
    ptx::barrier_arrive(kShareBarrier, kMathThreads + ptx::kLanes);
  }

  /// The scheduler warp. It calls then(work) for each, once the other warps have it.
  template <bool kDescales, class Shared, class Then>
  ANYATTN_DEVICE static void schedule_works(const Params& p, Shared& shared, Then then) {
    tile::Ring works(shared.work, shared.work_barriers);
    if (p.scheduler.uses_stream_k()) ptx::barrier_sync(kShareBarrier, kMathThreads + ptx::kLanes);
    uint32_t index = p.scheduler.kNone;
#pragma unroll 1
    for (int step = 0, turn = 0;;) {
      if (step == 0) {
        index = draw_index<false>(shared, p.scheduler.is_dynamic(), [&] {
          return p.scheduler.next(index, shared.schedule, p.problem);
        });
      }
      if (index == p.scheduler.kNone) break;
      Work& work = works.claim();
      p.scheduler.template describe<kDescales>(work, index, step, shared.schedule, p.problem);
      if (step == 0) turn = turn == kRowGroups - 1 ? 0 : turn + 1;
      const int first_group = work.packed.rows <= tile::kGroupRows ? turn : 0;
      // Each warpgroup carries sums from segment to segment in its own part of the CTA's tile.
      const bool carries = p.problem.batch_invariant && (work.resumes || work.continues);
      const uint32_t partial = work.partial + (carries ? first_group * tile::kGroupRows : 0);
      __syncwarp();
      work.count = works.count(), work.first_group = first_group, work.partial = partial;
      work.pages = p.problem.page_table.row(work.batch(), 0, 0);
      __syncwarp();
      works.publish();
      if (ptx::uniform(work.packed.rows) == 0) return;  // which ends the others too
      then(work);
      if (p.scheduler.is_dynamic()) Request::wait();
      step = ptx::uniform(work.continues) ? step + 1 : 0;
    }
    if (admits_later(p)) __threadfence(), ptx::admit_next_kernel();
    works.claim().packed.rows = 0;
    __syncwarp();
    works.publish();
  }

  /// Stores a warp's out and lse, or its partial results. out is of a type `Out`, or else float32.
  template <class... Out, int kWidth>
  ANYATTN_DEVICE static void finish(const Params& p, const Work& work,
                                    attention::PackedResult<kWidth>& result) {
    const auto as_out = [&](auto store) {
      return ((p.problem.out.dtype == attention::kDTypeOf<Out> && (store(Out{}), true)) || ...);
    };
    if (p.partials.are_rounded() && !ptx::uniform(work.completes)) {
      p.partials.put_rounded(work, result, [&](const auto& rows, int columns) {
        as_out([&]<class T>(T) { store_vectors<T>(rows, result.out, columns); });
      });
      return;
    }
    p.partials.finish(work, result, p.problem, [&](const auto& rows, int columns) {
      const bool stored = as_out([&]<class T>(T) {
        p.out_is_vectorized ? store_vectors<T>(rows, result.out, columns)
                            : rows.template store<T>(result.out, columns);
      });
      if (!stored) rows.template store<float>(result.out, columns);
    });
  }
};

template <class Config>
void launch_split_kv(const core::Launch& launch) {
  const runtime::OnDevice current(launch.device);
  const typename Config::Params params(launch);
  support::clear_row_max(launch);
  support::schedule_splits(launch);
  launch_grid<Config>(launch, params);
  support::combine_splits(launch);
}

/// A row of the kernel table, for a q of type T.
template <class Config, class T, core::SplitKvTraits kTraits>
constexpr core::Kernel split_kv_row(std::string_view name, bool float8) {
  core::Kernel row = table_row<Config>(name);
  row.family = &core::kSplitKv;
  row.offers = core::split_kv_offers(float8);
  row.needs = float8 ? core::kFloat8Kv : 0;
  row.dtype = attention::kDTypeOf<T>;
  row.float8 = float8 ? core::Float8::kKeysAndValues : core::Float8::kNothing;
  row.loading = core::Loading::kVectors;
  row.traits = &core::kConstant<kTraits>;
  row.launch = launch_split_kv<Config>;
  return Config::kSparse ? core::as_sparse(row) : row;
}

}  // namespace anyattn::hopper

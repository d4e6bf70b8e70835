// The portable split-KV kernel. attention/kv_splits.cuh says how the work is cut.
#pragma once

#include <array>
#include <cmath>
#include <utility>

#include "attention/kv_splits.cuh"
#include "attention/packed_scores.cuh"
#include "attention/partial_results.cuh"
#include "portable/loaders.cuh"
#include "portable/split_kv/pool.cuh"
#include "tile/isa.cuh"

namespace anyattn::portable {

template <class T, class Cached, int kDim, class Kind, Shape kShape, bool kHasIndices>
struct SplitKv : KernelConfig<T, kDim, Kind, kShape, attention::kPlain> {
  using Base = KernelConfig<T, kDim, Kind, kShape, attention::kPlain>;
  using Stored = Cached;
  static constexpr bool kSparse = kHasIndices;
  using Scheduler =
      attention::PackedScheduler<attention::SingleCta<Base::kRows>, Base::kColumns, kSparse>;
  static constexpr bool kFloat8 = std::is_same_v<Cached, fp8>;
  /// Large results leave no registers for the job, nor does AMD's compiler. Otherwise each thread
  /// keeps its own, which spares a barrier.
  static constexpr bool kSharesJob =
      Base::kRows > tile::kWarpRows || Base::kWarpResult > 128 || kSparse || isa::kLanes > 32;

  struct Job {
    typename Scheduler::Work work;
    uint32_t index;  ///< Of the tile
    int step;
    const void* columns[2];  ///< The first token of the sequence, or of a paged cache, in each Part
  };

  struct Params {
    core::Problem problem;
    Scheduler scheduler;
    attention::PartialResults partials;
    bool reads_indices = kSparse || problem.ragged() || problem.q_offsets.present ||
                         problem.has_key_range() || problem.has_descales();
    attention::PackedTerms terms{problem};
    tile::Multiplier<T> multiplier{problem.tf32};
    Vectorized<Stored> vectorized{problem};

    explicit Params(const core::Launch& launch)
        : problem(launch.problem), scheduler(launch), partials(launch) {}
  };
};

template <class Config>
class SplitKvCta {
  using T = typename Config::T;
  using Job = typename Config::Job;
  using Blocks = attention::Blocks<Config::kColumns>;
  using Softmax = attention::OnlineSoftmax<T, Config::kWarpColumns>;
  using Softmaxes = std::array<Softmax, Config::kMTiles>;
  using Options = attention::PackedScores<T, Config::kWarpColumns, Config::kFloat8,
                                          typename Config::Scheduler::Work>;
  static constexpr int kShare =
      Config::kResult / Config::kWarpsN;  // the columns that a warp stores

  static constexpr bool kShortOfRegisters =
      !Config::kFloat8 && (Config::kMTiles > 1 || sizeof(T) == sizeof(float));

  struct SharedJob {
    Job job;
  };
  struct NoJob {};

 public:
  struct Shared : std::conditional_t<Config::kSharesJob, SharedJob, NoJob> {
    union {
      typename LoaderFor<Config>::Memory loader;
      If<Config::kPools, Pool<Config::kWarpsN, Config::kResult>> pool;
      uint32_t next_index;
    };
    typename Config::Scheduler::State schedule;
  };

  ANYATTN_DEVICE SplitKvCta(const typename Config::Params& p, Shared& shared)
      : p_(p), shared_(shared) {}

  /// One branch that ptxas cannot prove uniform makes it guard every shuffle of the mainloop.
  ANYATTN_DEVICE void run() const {
    isa::prefetch_argument(p_);
    if (threadIdx.x < isa::kLanes) p_.scheduler.prefetch(p_.problem);
    // A large tile has no register to spare for the difference, nor much to gain by it.
    const bool persists =
        (!Config::kSparse && Config::kRows > tile::kWarpRows) || p_.scheduler.is_persistent();
    const bool waits_first = persists || (Config::kSharesJob && p_.reads_indices);
    bool has_waited = waits_first;
    if (waits_first) isa::await_earlier_kernels();
    if (p_.scheduler.uses_stream_k())
      p_.scheduler.template find_share<Config::kThreads>(shared_.schedule, p_.problem,
                                                         [] { __syncthreads(); });
    uint32_t index = persists ? p_.scheduler.kNone : blockIdx.x;
#pragma unroll 1
    for (int step = 0;;) {
      if (persists || step > 0) __syncthreads();
      if (persists && step == 0) index = next(index);
      if (index == p_.scheduler.kNone) return;
      Job own;
      Job& job = job_in(own);
      if (!Config::kSharesJob && !persists) {
        describe<true>(job, blockIdx.x, step);
      } else if (!Config::kSharesJob || isa::warp_index() == 0) {
        describe<false>(job, index, step);
      }
      if (Config::kSharesJob) __syncthreads();
      if (!has_waited) {
        isa::await_earlier_kernels();
        has_waited = true;
        // The kernel before may have written the lengths, and any values are safe to describe. So
        // that was a rehearsal, after which the code and the arguments are in the caches.
        if (p_.reads_indices) continue;
      }
      take(job);
      __syncwarp();
      if (!persists && !isa::uniform(job.work.continues)) return;
      step = isa::uniform(job.work.continues ? job.step + 1 : 0), index = isa::uniform(job.index);
    }
  }

 private:
  ANYATTN_DEVICE Job& job_in(Job& own) const {
    if constexpr (Config::kSharesJob) return shared_.job;
    if constexpr (!Config::kSharesJob) return own;
  }

  ANYATTN_DEVICE uint32_t next(uint32_t index) const {
    if (isa::warp_index() == 0)
      shared_.next_index = p_.scheduler.next(index, shared_.schedule, p_.problem);
    __syncthreads();
    index = isa::uniform(shared_.next_index);
    __syncthreads();
    return index;
  }

  template <bool kLean>
  ANYATTN_DEVICE void describe(Job& job, uint32_t index, int step) const {
    const core::Problem& problem = p_.problem;
    const attention::PackedWork& work = job.work;
    job.index = index, job.step = step;
    p_.scheduler.template describe<Config::kFloat8, kLean>(job.work, index, step, shared_.schedule,
                                                           problem);
#pragma unroll
    for (const Part part : {kQk, kVDo}) {
      job.columns[part] = attention::tensor_of(problem, true, part)
                              .template row_of<const typename Config::Stored>(
                                  problem.page_table.present ? core::Batch{} : work.batch(),
                                  work.first_key, work.kv_head);
    }
  }

  ANYATTN_DEVICE static int first_row(int m_tile) {
    return Config::first_row() + m_tile * tile::kWarpRows;
  }

  ANYATTN_DEVICE Options options_of(const Job& job, int m_tile) const {
    return {p_.problem, p_.terms, job.work, first_row(m_tile)};
  }

  template <size_t... kEach>
  ANYATTN_DEVICE Softmaxes fresh(tile::PerRow scales, std::index_sequence<kEach...>) const {
    return {(static_cast<void>(kEach), Softmax(scales, p_.problem.batch_invariant))...};
  }

  ANYATTN_DEVICE void take(const Job& job) const {
    const tile::PerRow scales = options_of(job, 0).log2();
    Softmaxes softmax = fresh(scales, std::make_index_sequence<Config::kMTiles>());
    typename Config::Result out = {};
    if (!isa::uniform(job.work.seen.empty())) mainloop(job, softmax, out);
    if constexpr (Config::kPools) {
      __syncthreads();
      shared_.pool.put(Config::warp_n(), softmax[0].partials(), out[0]);
      __syncthreads();
      tile::Accumulator<kShare> share;
      finish(job, {share, shared_.pool.take(Config::warp_n(), scales[0], share), scales, 0});
    } else {
#pragma unroll
      for (int i = 0; i < Config::kMTiles; ++i)
        finish(job, {out[i], softmax[i].partials(), scales, first_row(i)});
    }
  }

  ANYATTN_DEVICE void mainloop(const Job& job, Softmaxes& softmax,
                               typename Config::Result& out) const {
    const int last = isa::uniform(Blocks{job.work.columns}.count() - 1);
    auto ready = options_of(job, 0).ready();
    LoaderFor<Config> loader({p_, job}, shared_.loader, last);
#pragma unroll 1
    for (Step step{last, last - 1}; step.block >= 0; step = {step.next, step.next - 1}) {
      typename Config::Scores scores = {};
      typename Config::Operand weights;
      loader.template score<kQk>(scores, step);  // S = Q K^T
      if (loader.multiplies()) {
        if (kShortOfRegisters) ready = options_of(job, 0).ready();
        if (!ready.contains(step.block)) [[unlikely]] {
          const int first_key =
              Blocks{job.work.columns}.start_of(step.block) + Config::first_column();
#pragma unroll
          for (int i = 0; i < Config::kMTiles; ++i)
            options_of(job, i).apply(scores[i], step.block, first_key);
        }
#pragma unroll
        for (int i = 0; i < Config::kMTiles; ++i)
          softmax[i].advance(scores[i], weights[i], out[i], step.block == last);
      }
      loader.template sum<kVDo>(out, tile::left_in(weights), step);  // O += P V
      loader.release(step);
    }
  }

  ANYATTN_DEVICE void finish(const Job& job, attention::PackedResult<kShare> result) const {
    result.first_column = Config::warp_n() * kShare;
    if (isa::uniform(job.work.resumes)) {
      p_.partials.resume(job.work, result);
      __syncthreads();
    }
    if (isa::uniform(result.first_row >= job.work.packed.rows)) return;
    p_.partials.finish(job.work, result, p_.problem, [&](const auto& rows, int columns) {
      rows.template write<T>(result.out, columns);
    });
  }

  const typename Config::Params& p_;
  Shared& shared_;
};

}  // namespace anyattn::portable

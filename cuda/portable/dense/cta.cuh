// What a CTA does in either pass: find its tile, and go through the tile's sources.
//
// The grid has a CTA for each tile index, and the hardware starts them in that order.
#pragma once

#include "portable/loaders.cuh"

namespace anyattn::portable {

template <class Config>
struct Shared {
  using ScoreTile = tile::Swizzled<typename Config::T, Config::kRows,
                                   Config::kStoresDq ? Config::kRows : Config::kColumns>;

  typename LoaderFor<Config>::Memory loader;
  If<Config::kAddsDq || Config::kStoresDq, ScoreTile> ds;
  If<(Config::kWarpsN > 1), ScoreTile> weights;
  typename Config::Policy::Memory policies[Config::kWarps];
  typename Config::Job job;
  // There are no registers to spare for these.
  int sources_taken;
  Span unmasked[Config::kWarps];  ///< Each warp's blocks
};

template <class Config>
class Cta {
 protected:
  using Params = typename Config::Params;
  using Policy = typename Config::Policy;
  static_assert(Config::kWarpsN == 1 || Config::kAddsDq);

 public:
  ANYATTN_DEVICE Cta(const Params& p, Shared<Config>& shared) : p_(p), shared_(shared) {
    if (threadIdx.x == 0) shared.sources_taken = 0;
  }

 protected:
  ANYATTN_DEVICE const typename Config::Work& work() const { return shared_.job.work; }

  /// Puts the job of the tile's next source in shared memory. A source has one query head.
  ANYATTN_DEVICE void take_source() const {
    if (!Config::kForward) __syncthreads();
    if (threadIdx.x == 0) describe(shared_.job, shared_.sources_taken++);
    __syncthreads();
  }

  /// All of a warp's lanes must ask together.
  ANYATTN_DEVICE Span& unmasked() const {
    return shared_.unmasked[isa::kHoistsEagerly ? isa::warp_index() : threadIdx.x / isa::kLanes];
  }

  /// Calls visit(step, loader, policy) for each block of the work's columns. `unmasked` gives what
  /// is passed here.
  template <class Visit>
  ANYATTN_DEVICE void for_each_step(Span unmasked_blocks, Visit visit) const {
    if (Span& kept = unmasked(); isa::lane_index() == 0) kept = unmasked_blocks;
    int block = attention::Blocks<Config::kColumns>{work().columns}.count() - 1;
    Policy policy(p_.problem, p_.policy, work(),
                  work().live_share(Config::first_share(), tile::kWarpRows), block,
                  shared_.policies[threadIdx.x / isa::kLanes]);
    LoaderFor<Config> loader({p_, shared_.job}, shared_.loader, block);
#pragma unroll 1
    do {
      const Step step{block, block - 1 - policy.open(block, 0)};
      visit(step, loader, policy);
      block = step.next;
    } while (block >= 0);
  }

  /// Where the `i`-th of this warp's M tiles of results goes, from the head's `first` element on.
  ANYATTN_DEVICE attention::Rows rows_of(const core::Operand& tensor, int i, int first = 0) const {
    return {tensor, work().coord_of_results(share(i)), first};
  }
  ANYATTN_DEVICE Span share(int i) const {
    return work().share(Config::first_share() + i, tile::kWarpRows);
  }

  const Params& p_;
  Shared<Config>& shared_;

 private:
  ANYATTN_DEVICE void describe(typename Config::Job& job, int index) const {
    using T = typename Config::T;
    const core::Problem& problem = p_.problem;
    if constexpr (Config::kStoresDq) {  // which frees registers
      __builtin_assume(!p_.problem.varlen(core::Side::kKeys) &&
                       !p_.problem.varlen(core::Side::kQueries));
    }
    const auto place = p_.scheduler.locate(blockIdx.x, problem);
    Span sources = p_.scheduler.sources(place);
    sources.begin += index;
    job.last = sources.size() <= 1;
    attention::Work work = p_.scheduler.work(place, sources, problem, 1);
    const int column_head = work.column_heads.begin;
    job.seen.begin = work.columns.begin;
    // dQ is added in whole fragments, so blocks start where those do.
    if (Config::kAddsDq && !work.columns.empty())
      work.columns.begin &= -attention::AccumFragment::kRows;
    if (Config::kStoresDq && !work.columns.empty()) work.columns.begin = 0;
    static_cast<attention::Work&>(job.work) = work;
    Policy::complete(job.work, problem);
    job.seen.end = job.work.columns.end;
    if constexpr (Config::kAddsDq) {
      job.dq = attention::first_fragment(
          problem.dq_accum, work.batch(),
          attention::accum_row(work, job.work.columns.begin, problem), column_head);
    }
#pragma unroll
    for (const Part part : {kQk, kVDo}) {
      job.rows[part] = attention::tensor_of(problem, Config::kOfKeys, part)
                           .template row_of<const T>(work.batch(), work.first_row, work.row_head);
      const core::Operand& columns = attention::tensor_of(problem, !Config::kOfKeys, part);
      if (Config::kTakesPages && problem.page_table.present) {  // which may be float8
        job.columns[part] = columns.row({}, 0, column_head);
      } else {
        job.columns[part] = columns.row_of<const T>(work.batch(), work.first_column, column_head);
      }
    }
    if constexpr (!Config::kForward) {
      job.lse_delta = reinterpret_cast<const attention::LseDelta*>(problem.lse_delta.row_of<float>(
          work.batch(), Config::kOfKeys ? work.first_column : work.first_row,
          work.query_head<Config::kSide>()));
    }
  }
};

}  // namespace anyattn::portable

// How a backward kernel spends its registers and shared memory, and what it is launched with.
#pragma once

#include <algorithm>
#include <numbers>
#include <type_traits>

#include "attention/accum.cuh"
#include "attention/bias_gradient.cuh"
#include "attention/bias_stage.cuh"
#include "attention/gradient.cuh"
#include "hopper/epilogue.cuh"
#include "hopper/kernel.cuh"
#include "hopper/side.cuh"

namespace anyattn::hopper {

using attention::Gradients;

struct BackwardShape {
  int warpgroups;  ///< That do the math, with 64 rows each
  int block_n;     ///< The columns in a block
  int stages;      ///< Blocks in shared memory. A block is used in two turns, so at least 3.
  int row_stages;
  int out_slots;
  bool rows_in_registers = false;
  /// Whether dQ is staged while dK and S run, and not only dV. It takes registers.
  bool stages_late = false;
  /// See dq_writer.cuh. Without it the math warps add dQ themselves, to sums that were cleared
  /// beforehand, and have room to stage a bias.
  bool dq_writer = true;
  int dq_fragments = 0;  ///< Of such a warp's dQ, those that it stages
};

/// A word of `dq_states`, and what it becomes. See dq_writer.cuh.
struct DqRelease {
  uint32_t* word;
  uint32_t value;
};

template <class Element, int kHeadDim, int kHeadValueDim, Gradients kGradients,
          BackwardShape kShape, Scoring kScoring>
struct Backward : attention::Computing<kGradients> {
  using T = Element;
  using Results = attention::Computing<kGradients>;
  using Results::kOfKeys, Results::kNeedsDs, Results::kValues, Results::kAddsDq, Results::kSide;
  static constexpr int kDim = kHeadDim, kValueDim = kHeadValueDim;
  static constexpr int kGroups = kShape.warpgroups, kMathWarps = kGroups * tile::kGroupWarps;
  static constexpr int kRows = kGroups * tile::kGroupRows, kColumns = kShape.block_n;
  static constexpr int kStages = kShape.stages, kRowStages = kShape.row_stages;
  static constexpr bool kRowsInRegisters = kShape.rows_in_registers,
                        kStagesLate = kShape.stages_late;
  static constexpr bool kHasWriter = kAddsDq && kShape.dq_writer;

  template <int kTokens>
  using Pair = PairOfTiles<T, kTokens, kDim, kValueDim>;

  using Registers = tile::RegisterSplit<kGroups, kNeedsDs && kValues ? 24 : 32>;
  using RowTiles =
      std::conditional_t<kNeedsDs, Pair<tile::kGroupRows>, QkTile<T, tile::kGroupRows, kDim>>;
  using ColumnTiles = Pair<kColumns>;
  using Maps = SideMaps<tile::MappedTensor>;
  /// They travel with the queries. To make room for the whole of the writer's dQ they have a
  /// shorter ring of their own, with the item of every second query.
  static constexpr int kLseDeltaEvery = kHasWriter ? 2 : 1;
  static constexpr int kLseDeltaStages = kHasWriter ? 2 : kOfKeys ? kStages : kGroups * kRowStages;
  using LseDeltaTile =
      tile::SharedList<attention::LseDelta, kOfKeys ? kColumns / kLseDeltaEvery : tile::kGroupRows>;
  using OutputStage =
      tile::OutputStage<T, decltype(ColumnTiles::v_do)::kPanelColumns, kShape.out_slots>;

  static constexpr bool kTakesBias = kScoring >= kBiased && !kHasWriter;
  using Bias = std::conditional_t<
      !kTakesBias, attention::NoBias,
      std::conditional_t<OutputStage::kExists, attention::BiasStage<T, kSide, kColumns>,
                         attention::DirectBias<kSide, kColumns>>>;
  using Policy = PolicyFor<kScoring, T, kSide, kRows, kColumns, Bias>;
  using Work = typename Policy::Work;
  static constexpr bool kMakesDbias = Policy::kBiased && !kOfKeys;
  using Scheduler = std::conditional_t<kMakesDbias, attention::OrderedTileScheduler<kRows>,
                                       attention::TileScheduler<kSide, kRows>>;

  /// Each warpgroup has half of a step's dQ: half the queries, or else half of K's columns.
  static constexpr bool kDividesQueries = kColumns == 2 * tile::kGroupRows;
  static constexpr int kDqColumns = kDividesQueries ? kDim : kDim <= 64 ? 32 : 64;
  static constexpr int kDqFragments =
      kHasWriter ? kDqColumns / attention::AccumFragment::kColumns : kShape.dq_fragments;
  static constexpr int kDsStages = 2;
  /// The loader is never more than kStages + kDsStages steps ahead of the oldest dQ.
  static constexpr int kDqSteps = 2 * kStages;
  using DsTile = tile::SharedTile<T, kRows, kColumns>;  ///< dS, on its way to dQ

  struct DqBlock {
    attention::AccumFragment* first;
    int queries;
  };

  /// A warp's own memory: for the policy or dQ during the mainloop, and for the results after it.
  union Own {
    typename Policy::Memory policy;
    std::conditional_t<kAddsDq, attention::AccumFragment, std::byte> dq[std::max(kDqFragments, 1)];
    OutputStage output;
  };

  struct WriterMemory {
    tile::RingBarriers<2> lse_delta;
    ptx::Mbarrier dq_read[kGroups];
    DqRelease releases[2];
  };

  template <class AnyWork, class Step>
  struct SharedWith {
    RowTiles rows[kGroups][kRowStages];
    ColumnTiles columns[kStages];
    Own own[kMathWarps];
    std::conditional_t<kAddsDq, DsTile, std::byte> ds[kDsStages];
    AnyWork work[kWorkStages];
    tile::RingBarriers<kWorkStages> work_barriers;
    tile::RingBarriers<kRowStages> row_barriers[kGroups];
    tile::RingBarriers<kStages> column_barriers;
    tile::RingBarriers<kDsStages> ds_barriers;
    union {
      std::conditional_t<kHasWriter, WriterMemory, std::byte> writer;
      Step dq_blocks[kAddsDq && !kHasWriter ? kDqSteps : 1];  ///< Or where each step's dQ goes
    };
    LseDeltaTile lse_delta[kLseDeltaStages];

    ANYATTN_DEVICE void init(const core::Problem&) {
      for (auto& barriers : row_barriers) barriers.init(kAddsDq ? kMathWarps : tile::kGroupWarps);
      if (kAddsDq) ds_barriers.init(kMathWarps, kMathWarps);
      column_barriers.init(kMathWarps);
      work_barriers.init(kMathWarps + 1 + kHasWriter);
      if constexpr (kHasWriter) {
        writer.lse_delta.init(kMathWarps);
        for (ptx::Mbarrier& barrier : writer.dq_read) barrier.init(1);
      }
    }
  };
  using Shared = SharedWith<Work, DqBlock>;

  struct Params {
    core::Problem problem;
    Scheduler scheduler;
    attention::BiasGradient<T> dbias;
    bool takes_turns;
    typename Policy::Params policy{problem};
    float scale = attention::narrowed(problem.scale);
    float scale_log2 = attention::narrowed(policy.scale * std::numbers::log2e);
    Maps rows = Maps::of<RowTiles>(problem, kOfKeys);
    Maps columns = Maps::of<ColumnTiles>(problem, !kOfKeys);
    tile::MappedTensor lse_delta[kLseDeltaEvery];  ///< From each of the first queries on
    Epilogue<T, OutputStage> d_qk{kOfKeys ? problem.dk : problem.dq, problem.dim};
    Epilogue<T, OutputStage> dv{kValues ? problem.dv : core::Operand{}, problem.value_dim};

    explicit Params(const core::Launch& launch)
        : problem(launch.problem),
          scheduler(launch),
          dbias(launch),
          takes_turns(launch.own<core::DenseSchedule>().takes_turns) {
      for (int first = 0; first < kLseDeltaEvery; ++first) {
        core::Operand items = problem.lse_delta;
        items.data = items.row({}, first, 0), items.strides.token *= kLseDeltaEvery;
        lse_delta[first] = runtime::tensor_map<LseDeltaTile>(items, problem.each_query(4));
      }
    }
  };

  static constexpr attention::AccumOrder kAccumOrder = attention::AccumOrder::kByLane;
  static constexpr bool kCanTakeTurns = kHasWriter && !Policy::kMasked;

  // The sparse kernel has its own of these two.
  ANYATTN_DEVICE static DqBlock dq_block(const Params&, const DqBlock& step, int) { return step; }
  ANYATTN_DEVICE static void with_mask(const auto&...) {}

  static void launch(const core::Launch& launch) { launch_kernel<Backward>(launch); }
  /// dQ is added in whole fragments, or by the writer in whole blocks, so blocks start where those
  /// do.
  ANYATTN_DEVICE static void schedule(const Params& p, Shared& shared) {
    constexpr int kAlignment = kHasWriter ? kColumns
                               : kAddsDq  ? attention::AccumFragment::kRows
                                          : 1;
    schedule_tiles<Backward, kAlignment>(p, shared, kCanTakeTurns && p.takes_turns);
  }
  ANYATTN_DEVICE static void load(const Params& p, Shared& shared);
  ANYATTN_DEVICE static void write_dq(const Params& p, Shared& shared, bool releases);
  ANYATTN_DEVICE static void compute(const Params& p, Shared& shared, int warp);
};

}  // namespace anyattn::hopper

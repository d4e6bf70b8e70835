// How a shared-bias kernel spends its registers and shared memory.
//
// It holds a tile of rows for each sequence of a bias group, and the columns stream past in blocks.
// A warp keeps a block's bias in registers, and takes one step for each sequence.
#pragma once

#include <numbers>
#include <type_traits>

#include "attention/accum.cuh"
#include "attention/bias_group.cuh"
#include "attention/gradient.cuh"
#include "attention/packed_bias.cuh"
#include "hopper/epilogue.cuh"
#include "hopper/kernel.cuh"
#include "hopper/side.cuh"

namespace anyattn::hopper {

using attention::SharedBiasResults;

struct SharedBiasShape {
  int sequences;
  int warpgroups;  ///< That do the math, with 64 rows each
  int block_n;     ///< The columns in a block: 32 or 64
  int stages;      ///< Blocks in shared memory
  int row_stages;
  int bias_stages;  ///< A float32 bias takes two for each block
  int out_slots;
};

template <class Element, int kHeadDim, SharedBiasResults kComputed, SharedBiasShape kShape>
struct SharedBias : attention::SharedBiasPass<kComputed> {
  using T = Element;
  using Pass = attention::SharedBiasPass<kComputed>;
  using Pass::kResults, Pass::kForward, Pass::kOfKeys, Pass::kSide;
  static constexpr int kDim = kHeadDim, kValueDim = kHeadDim, kSequences = kShape.sequences;
  static constexpr int kGroups = kShape.warpgroups, kMathWarps = kGroups * tile::kGroupWarps;
  static constexpr int kRows = kGroups * tile::kGroupRows, kColumns = kShape.block_n;
  static constexpr int kStages = kShape.stages, kRowStages = kShape.row_stages;
  static constexpr int kBiasStages = kShape.bias_stages;
  static constexpr int kBiasGroupStages =
      2;  ///< Scheduling further ahead would balance the CTAs less
  static constexpr int kAccumFragments = kColumns / attention::AccumFragment::kColumns;
  /// Those of a warp's dbias that go through shared memory. Any others go from its registers.
  static constexpr int kStagedFragments =
      kShape.out_slots > 0 ? kAccumFragments : kAccumFragments / 2;
  /// Whether the output stage holds all the sequences' results, so that one fence serves them.
  static constexpr bool kStoresAtOnce = kForward && kDim <= 64 && kShape.out_slots == kSequences;

  using Registers = tile::RegisterSplit<kGroups, kForward && kDim == 128 ? 24 : 32>;
  using BiasGroup = attention::BiasGroup<kSequences>;
  using RowTiles = std::conditional_t<kForward, QkTile<T, tile::kGroupRows, kDim>,
                                      PairOfTiles<T, tile::kGroupRows, kDim, kDim>>;
  using ColumnTiles = PairOfTiles<T, kColumns, kDim, kDim>;
  using Maps = SideMaps<tile::WholeTensor>;
  using BiasPlane = attention::BiasPlane<kRows, kColumns>;
  using LseDeltaTile = tile::SharedList<attention::LseDelta, kOfKeys ? kColumns : tile::kGroupRows>;
  using OutputStage =
      tile::OutputStage<T, decltype(ColumnTiles::v_do)::kPanelColumns, kShape.out_slots>;

  struct Rows {
    RowTiles of[kSequences][kGroups];
  };

  struct Columns {
    ColumnTiles of[kSequences];
  };

  /// What travels with a block of columns.
  struct alignas(16) Label {
    static constexpr uint32_t kLast = 1U << 31;  ///< Of the bias group's blocks

    uint64_t keys[kSequences];  ///< On the query side, a bit for each that a sequence sees
    int32_t first_column;
    uint32_t flags;  ///< That, and a bit for each sequence that does not see every key
  };

  /// A warp's own memory: for dbias during the mainloop, and for the results after it.
  union Own {
    std::conditional_t<kResults == SharedBiasResults::kDq,
                       attention::AccumFragment[kStagedFragments], std::byte>
        dbias;
    OutputStage output;
  };

  struct Shared {
    Rows rows[kRowStages];
    Columns columns[kStages];
    BiasPlane bias[kBiasStages];
    Own own[kMathWarps];
    /// They travel with the queries.
    LseDeltaTile lse_delta[kForward  ? 1
                           : kOfKeys ? kStages * kSequences
                                     : kRowStages * kSequences * kGroups];
    Label labels[kStages];
    BiasGroup bias_groups[kBiasGroupStages];
    tile::RingBarriers<kBiasGroupStages> bias_group_barriers;
    tile::RingBarriers<kRowStages> row_barriers;
    tile::RingBarriers<kStages> column_barriers;
    /// The bias lands with the columns, but is let go sooner, so it needs less room.
    tile::RingBarriers<kBiasStages> bias_barriers;

    ANYATTN_DEVICE void init(const core::Problem&) {
      bias_group_barriers.init(kMathWarps + 1), row_barriers.init(kMathWarps);
      column_barriers.init(kMathWarps), bias_barriers.init(kMathWarps);
    }

    ANYATTN_DEVICE LseDeltaTile& column_lse_delta(int slot, int sequence) {
      return lse_delta[slot * kSequences + sequence];
    }
    ANYATTN_DEVICE LseDeltaTile& row_lse_delta(int slot, int sequence, int group) {
      return lse_delta[(slot * kSequences + sequence) * kGroups + group];
    }
  };

  struct Params {
    core::Problem problem;
    attention::BiasGroupScheduler<kSide, kRows, kSequences> scheduler;
    attention::BiasLayout bias{problem, kSide, kColumns};
    float scale = attention::narrowed(problem.scale);
    float scale_log2 = attention::narrowed(problem.scale * std::numbers::log2e);
    Maps rows = Maps::of<RowTiles>(problem, kOfKeys);
    Maps columns = Maps::of<ColumnTiles>(problem, !kOfKeys);
    tile::WholeTensor lse_delta = runtime::tensor_map<LseDeltaTile, tile::WholeTensor>(
        problem.lse_delta, problem.each_query(4));
    Epilogue<T, OutputStage> d_qk{kOfKeys ? problem.dk : problem.dq, problem.dim};
    Epilogue<T, OutputStage> values{kForward ? problem.out : problem.dv, problem.value_dim};
    tile::WholeTensor out = runtime::tensor_map<typename OutputStage::Panel, tile::WholeTensor>(
        kStoresAtOnce && values.is_mapped ? problem.out : core::Operand{}, problem.out_extents());

    explicit Params(const core::Launch& launch) : problem(launch.problem), scheduler(launch) {}
  };

  static constexpr attention::AccumOrder kAccumOrder = attention::AccumOrder::kByLane;

  static void launch(const core::Launch& launch) { launch_kernel<SharedBias>(launch); }
  ANYATTN_DEVICE static void schedule(const Params& p, Shared& shared);
  ANYATTN_DEVICE static void load(const Params& p, Shared& shared);
  ANYATTN_DEVICE static void compute(const Params& p, Shared& shared, int warp);
};

}  // namespace anyattn::hopper

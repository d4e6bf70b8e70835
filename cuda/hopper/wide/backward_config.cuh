// How a backward kernel for wide heads spends its registers and shared memory.
#pragma once

#include <numbers>
#include <type_traits>

#include "attention/accum.cuh"
#include "attention/bias_gradient.cuh"
#include "attention/gradient.cuh"
#include "hopper/kernel.cuh"
#include "hopper/side.cuh"

namespace anyattn::hopper {

using attention::Gradients;

/// At a head size of 256 one kernel makes all three gradients, with plain scores. Wider heads have
/// a kernel for each gradient, with the general policy. Either runs in pairs.
template <class Element, int kHeadDim, int kHeadValueDim, Gradients kGradients>
struct WideBackward : attention::Computing<kGradients> {
  using T = Element;
  using Results = attention::Computing<kGradients>;
  using Results::kOfKeys, Results::kNeedsDs, Results::kValues, Results::kAddsDq, Results::kSide;
  static constexpr int kDim = kHeadDim, kValueDim = kHeadValueDim;
  static constexpr int kMathWarps = 3 * tile::kGroupWarps;
  static constexpr int kRows = 2 * tile::kGroupRows;  ///< Of the pair
  static constexpr int kColumns = kAddsDq ? 64 : 32;

  /// The columns of a gradient that each summer has, and those that it has of a head's tail.
  static constexpr int kHalf = 256, kTail = kNeedsDs && !kAddsDq ? kDim / 2 - kHalf : 0;
  /// The columns of the rows' qk that the scorer keeps in registers, and the others.
  static constexpr int kInRegisters = kAddsDq     ? kDim / 2
                                      : kTail > 0 ? 192
                                                  : kHalf,
                       kInShared = kDim - kInRegisters;

  /// Whether the summers read the columns' qk, and their v_do. Those are held longer.
  static constexpr bool kSumsQk = kNeedsDs, kSumsVDo = kValues;
  static constexpr int kQkStages = 2, kVDoStages = kAddsDq ? 2 : kSumsVDo ? 3 : 1;
  static constexpr int kFactorStages = kAddsDq ? 1 : 2;

  struct Registers {
    static constexpr int kThreads = 4 * tile::kGroupThreads;
    static constexpr int kSummer = kTail > 0 || kAddsDq ? 176 : 160;
    static constexpr int kLoader = kSummer > 160 ? 24 : 32;
    static constexpr int kScorer = 65536 / tile::kGroupThreads - kLoader - 2 * kSummer;
  };

  using Worker = CtaOrPair<tile::kGroupRows>;
  using Policy = PolicyFor<kAddsDq ? kPlain : kGeneral, T, kSide, kRows, kColumns,
                           attention::DirectBias<kSide, kColumns>>;
  using Work = typename Policy::Work;
  static constexpr bool kMakesDbias = Policy::kGeneral && !kOfKeys;
  using Scheduler = std::conditional_t<kMakesDbias, attention::OrderedTileScheduler<kRows, Worker>,
                                       attention::TileScheduler<kSide, kRows, Worker>>;

  template <int kWidth>
  using RowTile = tile::SharedTile<T, tile::kGroupRows, kWidth>;
  using ColumnTiles = PairOfTiles<T, kColumns, kDim, kValueDim>;
  using LseDeltaTile = tile::SharedList<attention::LseDelta, kOfKeys ? kColumns : tile::kGroupRows>;

  /// For dQ, a CTA has its half of K's columns for the keys of both CTAs.
  struct QkRows {
    RowTile<kInShared> qk[kAddsDq ? 2 : 1];
  };
  struct BothRows : QkRows {
    RowTile<kValueDim> v_do;
  };
  using RowTiles = std::conditional_t<kNeedsDs, BothRows, QkRows>;

  /// What the summers multiply by: dS, or P if the kernel has no dS. For dQ, that of both CTAs.
  using Factor = tile::SharedTile<T, kAddsDq ? kRows : tile::kGroupRows, kColumns>;

  struct Shared {
    RowTiles rows[1];
    decltype(ColumnTiles::qk) qk[kQkStages];
    decltype(ColumnTiles::v_do) v_do[kVDoStages];
    Factor factors[kFactorStages];
    std::conditional_t<kAddsDq, RowTile<kColumns>, std::byte> weights[1];  ///< P, beside dS
    LseDeltaTile lse_delta[kOfKeys ? kQkStages : 1];  ///< Travel with the queries' qk
    Work work[kWorkStages];
    typename Policy::Memory policy;
    bool is_last[kFactorStages];  ///< Whether a factor is its work's last
    IndexRelay relay;
    /// A step's dQ waits for the other CTA's dS, and for the scorer to start the next step.
    ptx::Mbarrier exchanged, dq_turn;
    tile::RingBarriers<kWorkStages> work_barriers;
    tile::RingBarriers<1> row_barriers, weight_barriers;
    tile::RingBarriers<kQkStages> qk_barriers;
    tile::RingBarriers<kVDoStages> v_do_barriers;
    tile::RingBarriers<kFactorStages> factor_barriers;

    ANYATTN_DEVICE void init(const core::Problem&) {
      constexpr int kGroup = tile::kGroupWarps, kSummers = kAddsDq ? kGroup : 2 * kGroup;
      work_barriers.init(kMathWarps + 1);
      row_barriers.init(kAddsDq ? 2 * kGroup : kGroup), weight_barriers.init(kGroup, kGroup);
      qk_barriers.init(2 * (kSumsQk ? kSummers : kGroup));
      v_do_barriers.init(2 * (kSumsVDo ? kSummers : kGroup));
      factor_barriers.init(kAddsDq ? 4 * kGroup : kSummers, kGroup);
      exchanged.init(kGroup), dq_turn.init(kGroup);
      relay.init();
    }
  };

  using Maps = SideMaps<tile::MappedTensor>;

  struct Params {
    core::Problem problem;
    Scheduler scheduler;
    attention::BiasGradient<T> dbias;
    typename Policy::Params policy{problem};
    float scale = attention::narrowed(problem.scale);
    float scale_log2 = attention::narrowed(policy.scale * std::numbers::log2e);
    Maps rows = Maps::of<PairOfTiles<T, tile::kGroupRows, kDim, kValueDim>>(problem, kOfKeys);
    Maps columns = Maps::of<ColumnTiles>(problem, !kOfKeys);
    tile::MappedTensor lse_delta =
        runtime::tensor_map<LseDeltaTile>(problem.lse_delta, problem.each_query(4));
    /// Whether dq or dk, and dv, can be stored as vectors of T.
    bool is_vectorized[2] = {(kOfKeys ? problem.dk : problem.dq).is_vectorized(problem.dim),
                             problem.dv.is_vectorized(problem.value_dim)};

    explicit Params(const core::Launch& launch)
        : problem(launch.problem), scheduler(launch), dbias(launch) {}
  };

  static constexpr attention::AccumOrder kAccumOrder = attention::AccumOrder::kByLane;

  /// Each step takes one item of every ring but the rows', so they can all go by one count. It
  /// wraps after a whole number of double laps.
  ANYATTN_DEVICE static uint32_t step_after(uint32_t step) {
    return kVDoStages == 3 && step == 11 ? 0 : step + 1;
  }

  /// The first of the columns of the rows' qk that lie in shared memory.
  ANYATTN_DEVICE static uint32_t first_in_shared() {
    return kAddsDq ? ptx::cluster_rank() * kInRegisters : kInRegisters;
  }

  static void launch(const core::Launch& launch) { launch_kernel<WideBackward>(launch); }
  /// dQ is added in whole fragments, so blocks must start where those do.
  ANYATTN_DEVICE static void schedule(const Params& p, Shared& shared) {
    schedule_tiles<WideBackward, kAddsDq ? attention::AccumFragment::kRows : 1>(p, shared);
  }
  ANYATTN_DEVICE static void load(const Params& p, Shared& shared);
  ANYATTN_DEVICE static void compute(const Params& p, Shared& shared, int warp);
};

}  // namespace anyattn::hopper

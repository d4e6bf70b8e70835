// How the forward kernel for wide heads spends its registers and shared memory.
//
// A block of K or V comes in parts: two halves of 256 columns, and for K a tail of 64 after those
// that it needs. So D = 320 is one half and the tail, and D = 576 both and the tail. Each part has
// a ring, and is loaded again as soon as its own product has ended.
#pragma once

#include "hopper/split_kv/base.cuh"

namespace anyattn::hopper {

using WideWorker = CtaOrPair<tile::kGroupRows>;

template <bool kSparse>
using WideBase = SplitKvBase<WideWorker, 64, 3, 1, kSparse>;

/// With `kMla`, v is the start of k, and is not loaded again. Either may be float8.
template <class Element, bool kValuesInKeys, class Base>
struct WideForward : Base {
  using Base::kColumns, typename Base::Work, typename Base::Scheduler;
  using T = Element;
  static constexpr bool kMla = kValuesInKeys;
  static constexpr int kHalf = 256, kTail = 64;
  static constexpr int kDim = 2 * kHalf + kTail, kValueDim = 2 * kHalf, kRows = tile::kGroupRows;
  static constexpr int kWeightStages = 2, kLoaderWarps = 3;

  struct Registers {
    static constexpr int kThreads = 4 * tile::kGroupThreads;
    static constexpr int kSummer = 160, kLoader = 40;
    static constexpr int kScorer = 65536 / tile::kGroupThreads - kLoader - 2 * kSummer;
  };

  using Half = tile::SharedTile<T, kColumns, kHalf>;
  using Tail = tile::SharedTile<T, kColumns, kTail>;
  using Weights = tile::SharedTile<T, kRows, kColumns>;

  /// What travels with a block's weights, for each quad's two rows.
  struct RowNews {
    alignas(8) tile::PerRow corrections;  ///< For all that was summed before
    attention::Partials partials;         ///< Only with a work's last block
  };

  ANYATTN_INLINE static bool widens(const core::Problem& p) {
    return p.k.dtype == core::DType::kFloat8;
  }
  ANYATTN_INLINE static bool uses_tma(const core::Problem& p) {
    return core::suits_tma(p) && !widens(p);
  }

  struct Shared {
    Half q_half;  ///< Q's second. The first is in registers.
    Tail q_tail;
    /// With MLA the first halves, which are held longest. Otherwise both halves of K.
    Half keys[3];
    /// With MLA the second halves. Otherwise each half of V has one.
    Half values[kMla ? 1 : 2][kMla ? 2 : 1];
    Tail tail[1];
    Weights weights[kWeightStages];
    RowNews news[kWeightStages][kRows / tile::kHalves];
    Work work[kWorkStages];
    typename Scheduler::State schedule;
    IndexRelay relay;
    tile::RingBarriers<3> key_barriers;
    tile::RingBarriers<kMla ? 2 : 1> value_barriers[kMla ? 1 : 2];
    tile::RingBarriers<1> tail_barriers;
    tile::RingBarriers<kWeightStages> weight_barriers[2];  ///< To each half's warpgroup
    tile::RingBarriers<kWorkStages> work_barriers;

    ANYATTN_DEVICE void init(const core::Problem& p) {
      const int readers = tile::kGroupWarps * ptx::cluster_size();
      const int writers = uses_tma(p) || widens(p) ? 1 : (kMla ? kLoaderWarps : 1) * ptx::kLanes;
      key_barriers.init(readers, writers), tail_barriers.init(readers, writers);
      for (auto& barriers : value_barriers) barriers.init(readers, writers);
      for (auto& barriers : weight_barriers) barriers.init(tile::kGroupWarps, tile::kGroupWarps);
      work_barriers.init(Base::kWorkReaders);
      relay.init();
    }
  };

  struct Params : Base::Params {
    using Base::Params::problem;

    bool two_key_halves = problem.dim > kHalf + kTail || (kMla && problem.value_dim > kHalf);
    bool two_value_halves = kMla ? two_key_halves : problem.value_dim > kHalf;
    int tail_column = two_key_halves ? 2 * kHalf : kHalf;
    bool has_tail = problem.dim > tail_column;
    /// Where memory is the limit, a block's parts are asked for together. Otherwise each of its
    /// pages would be opened for each part.
    bool loads_whole_rows;

    explicit Params(const core::Launch& launch)
        : Base::Params(launch, uses_tma(launch.problem), Half::kRowBytes, Half::kRowBytes),
          loads_whole_rows(launch.own<core::SplitKvSchedule>().is_memory_bound &&
                           launch.schedule.queries.cluster == 1) {}
  };

  ANYATTN_DEVICE static void produce(const Params& p, Shared& shared, int warp);
  ANYATTN_DEVICE static void compute(const Params& p, Shared& shared, int warp);
};

}  // namespace anyattn::hopper

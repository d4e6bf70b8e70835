// How a split-KV kernel spends its registers and shared memory, and what it is launched with.
#pragma once

#include <type_traits>

#include "hopper/split_kv/base.cuh"

namespace anyattn::hopper {

struct SplitKvShape {
  int dim, value_dim;  ///< Smaller heads are padded with zeros
  int warpgroups;      ///< That do the math, with 64 rows each
  int block_n;         ///< The keys in a block
  int stages;          ///< Blocks of K, and of V, in shared memory
  int q_stages = 1;
  int float8_stages = 1;  ///< Blocks of a float8 K, and V, that wait to be widened
  bool q_in_registers = false;
  bool halves_values = false;
  bool sparse = false;  ///< Whether it is for `indices`
};

/// `Cached` is the type of k and v. With float8 all products are in float16, whatever q's type is,
/// since one instruction widens two float8 to that.
template <class Cached, SplitKvShape kShape,
          class Base =
              SplitKvBase<attention::SingleCta<kShape.warpgroups * tile::kGroupRows>,
                          kShape.block_n, kShape.warpgroups, kShape.warpgroups, kShape.sparse>>
struct SplitKv : Base {
  using Base::kColumns, Base::kMathWarps;
  static constexpr bool kFloat8 = std::is_same_v<Cached, fp8>;
  using T = std::conditional_t<kFloat8, fp16, Cached>;
  static constexpr int kDim = kShape.dim, kValueDim = kShape.value_dim;
  static constexpr int kGroups = kShape.warpgroups, kRows = kGroups * tile::kGroupRows;
  static constexpr int kStages = kShape.stages, kQStages = kShape.q_stages;
  static constexpr bool kQInRegisters = kShape.q_in_registers, kHalvesValues = kShape.halves_values;

  using Registers = tile::RegisterSplit<kGroups, kFloat8 && !kQInRegisters ? 56 : 32>;
  using QTile = tile::SharedTile<T, tile::kGroupRows, kDim>;
  using KTile = tile::SharedTile<T, kColumns, kDim>;
  using VTile = tile::SharedTile<T, kColumns, kValueDim>;
  using CachedK = tile::SharedTile<Cached, kColumns, kDim>;
  using CachedV = tile::SharedTile<Cached, kColumns, kValueDim>;

  struct Float8Tiles {
    CachedK narrow_k[kShape.float8_stages];
    CachedV narrow_v[kShape.float8_stages];
  };
  struct NoTiles {};

  struct Shared : std::conditional_t<kFloat8, Float8Tiles, NoTiles> {
    QTile q[kGroups][kQStages];
    KTile k[kStages];
    VTile v[kStages];
    typename Base::Work work[kWorkStages];
    typename Base::Scheduler::State schedule;
    float q_factors[kFloat8 ? kRows : 1];  ///< That undo the scaling of q's rows to float16
    tile::RingBarriers<kQStages> q_barriers[kGroups];
    tile::RingBarriers<kStages> k_barriers, v_barriers;
    tile::RingBarriers<kShape.float8_stages> narrow_k_barriers, narrow_v_barriers;
    tile::RingBarriers<kWorkStages> work_barriers;

    ANYATTN_DEVICE void init(const core::Problem& p) {
      const int loaders = core::suits_tma(p) ? 1 : ptx::kLanes;
      for (auto& barriers : q_barriers) barriers.init(tile::kGroupWarps, ptx::kLanes);
      k_barriers.init(kMathWarps, kFloat8 ? 1 : loaders);
      v_barriers.init(kMathWarps, kFloat8 ? 1 : loaders);
      if (kFloat8) narrow_k_barriers.init(1, loaders), narrow_v_barriers.init(1, loaders);
      work_barriers.init(Base::kWorkReaders);
    }
  };

  struct Params : Base::Params {
    explicit Params(const core::Launch& launch)
        : Base::Params(launch, core::suits_tma(launch.problem), CachedK::kRowBytes,
                       CachedV::kRowBytes) {
      constexpr int kSaturatingBytes = 32 << 10;  // if all the CTAs ask for as much
      if (launch.own<core::SplitKvSchedule>().is_memory_bound && this->run != 0 &&
          sizeof(CachedK) >= kSaturatingBytes)
        this->blocks_in_flight = 1;
    }
  };

  ANYATTN_DEVICE static void produce(const Params& p, Shared& shared, int warp);
  ANYATTN_DEVICE static void compute(const Params& p, Shared& shared, int warp);
};

}  // namespace anyattn::hopper

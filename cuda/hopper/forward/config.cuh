// How a forward kernel spends its registers and shared memory, and what it is launched with.
#pragma once

#include <numeric>

#include "attention/bias_stage.cuh"
#include "attention/descales.cuh"
#include "hopper/epilogue.cuh"
#include "hopper/kernel.cuh"

namespace anyattn::hopper {

struct ForwardShape {
  int dim, value_dim;  ///< TMA pads smaller heads with zeros
  int warpgroups;      ///< That do the math, with 64 queries each
  int block_n;         ///< The keys in a block
  int stages;          ///< Blocks of K, and of V, in shared memory
  int q_stages;
  int out_slots;
  bool q_in_registers = false;  ///< Frees Q's buffer early, and spares shared memory the reads
  Scoring scoring = kPlain;
  bool halves_values = false;  ///< The softmax starts once the first half of P V has ended
  bool keeps_max = false;      ///< For `return_max` with plain scores
};

/// With float8 elements, only Q K^T is in float8. Weights that had 4 bits, and sums that the tensor
/// cores kept to 14, would make the error grow with the length. So V is widened beforehand.
template <class Element, ForwardShape kShape>
struct Forward {
  static constexpr bool kFloat8 = std::is_same_v<Element, fp8>;
  using T = std::conditional_t<kFloat8, bf16, Element>;
  static constexpr core::Side kSide = core::Side::kQueries;
  static constexpr int kDim = kShape.dim, kValueDim = kShape.value_dim;
  static constexpr int kGroups = kShape.warpgroups, kMathWarps = kGroups * tile::kGroupWarps;
  static constexpr int kRows = kGroups * tile::kGroupRows, kColumns = kShape.block_n;
  static constexpr int kStages = kShape.stages, kQStages = kShape.q_stages;
  static constexpr bool kQInRegisters = kShape.q_in_registers;
  static constexpr bool kHalvesValues = kShape.halves_values, kKeepsMax = kShape.keeps_max;

  using Registers = tile::RegisterSplit<kGroups>;
  using QTile = tile::SharedTile<Element, tile::kGroupRows, kDim>;
  using KTile = tile::SharedTile<Element, kColumns, kDim>;
  using VTile = tile::SharedTile<T, kColumns, kValueDim>;
  using OutputStage = tile::OutputStage<T, VTile::kPanelColumns, kShape.out_slots>;
  using Policy = attention::WithDescales<PolicyFor<kShape.scoring, T, kSide, kRows, kColumns,
                                                   attention::BiasStage<T, kSide, kColumns>>,
                                         kFloat8>;
  using Work = typename Policy::Work;
  static constexpr bool kTakesPages = !kFloat8;  ///< V would have to be widened first

  /// Whether a block of keys may lie in several pages.
  ANYATTN_DEVICE static bool gathers(const core::Problem& p) {
    return p.pages.size % kColumns != 0;
  }

  /// A warp's own memory: for the policy during the mainloop, and for the results after it.
  union Own {
    typename Policy::Memory policy;
    OutputStage output;
  };

  struct Shared {
    QTile q[kGroups][kQStages];
    KTile k[kStages];
    VTile v[kStages];
    Own own[kMathWarps];
    Work work[kWorkStages];
    tile::RingBarriers<kQStages> q_barriers[kGroups];
    tile::RingBarriers<kStages> k_barriers, v_barriers;
    tile::RingBarriers<kWorkStages> work_barriers;

    ANYATTN_DEVICE void init(const core::Problem& p) {
      for (auto& barriers : q_barriers) barriers.init(tile::kGroupWarps);
      k_barriers.init(kMathWarps);
      v_barriers.init(kMathWarps);
      work_barriers.init(kMathWarps + (gathers(p) ? 2 : 1));  // and the loaders
    }
  };

  struct Params {
    core::Problem problem;
    attention::TileScheduler<kSide, kRows> scheduler;
    typename Policy::Params policy{problem};
    attention::Scale scale = attention::Scale::of(policy.scale);
    tile::MappedTensor q = runtime::tensor_map<QTile>(problem.q, problem.q_extents());
    int run = std::gcd(problem.pages.size, kColumns);  ///< Keys that are sure to lie together
    tile::MappedTensor k = runtime::tensor_map(problem.k, problem.dim, run, KTile::kRowBytes);
    tile::MappedTensor v = runtime::tensor_map(problem.v, problem.value_dim, run, VTile::kRowBytes);
    Epilogue<T, OutputStage> out{problem.out, problem.value_dim};

    explicit Params(const core::Launch& launch) : problem(launch.problem), scheduler(launch) {}
  };

  static void launch(const core::Launch& launch) { launch_kernel<Forward>(launch); }
  ANYATTN_DEVICE static void schedule(const Params& p, Shared& shared) {
    schedule_tiles<Forward>(p, shared);
  }
  ANYATTN_DEVICE static void load(const Params& p, Shared& shared);
  ANYATTN_DEVICE static void gather_keys(const Params& p, Shared& shared);
  ANYATTN_DEVICE static void gather_values(const Params& p, Shared& shared);
  ANYATTN_DEVICE static void compute(const Params& p, Shared& shared, int warp);
};

}  // namespace anyattn::hopper

// How a forward-mode kernel spends its shared memory, and its loader. It is the forward pass's,
// with a tangent beside every tile.
#pragma once

#include <numbers>

#include "attention/bias_stage.cuh"
#include "hopper/epilogue.cuh"
#include "hopper/kernel.cuh"

namespace anyattn::hopper {

template <class Tile>
struct WithTangent {
  struct Maps {
    tile::MappedTensor primal, tangent;
    bool has_tangent;

    Maps(const core::Operand& tensor, const core::Operand& its_tangent,
         const core::Extents& extents)
        : primal(runtime::tensor_map<Tile>(tensor, extents)),
          tangent(its_tangent.present ? runtime::tensor_map<Tile>(its_tangent, extents) : primal),
          has_tangent(its_tangent.present) {}
  };

  Tile primal, tangent;

  /// A tangent that the call lacks arrives as zeros.
  template <int kDepth>
  ANYATTN_DEVICE static void push(tile::Ring<WithTangent, kDepth>& ring, const Maps& maps,
                                  tile::TileCoord at) {
    ring.push_loads(sizeof(WithTangent), [&](WithTangent& tiles, uint32_t, ptx::Mbarrier& landed) {
      tiles.primal.start_load(maps.primal, at, landed);
      if (!maps.has_tangent) at.rows = 0;
      tiles.tangent.start_load(maps.tangent, at, landed);
    });
  }
};

template <class Element, int kHeadDim>
struct Jvp {
  using T = Element;
  static constexpr core::Side kSide = core::Side::kQueries;
  static constexpr bool kTakesPages = false;
  static constexpr int kDim = kHeadDim, kValueDim = kHeadDim;
  static constexpr int kGroups = 2, kMathWarps = kGroups * tile::kGroupWarps;
  static constexpr int kRows = kGroups * tile::kGroupRows, kColumns = tile::kGroupRows;
  static constexpr int kStages = 256 / kDim, kQStages = 128 / kDim;

  using Registers = tile::RegisterSplit<kGroups>;
  using Tiles = WithTangent<tile::SharedTile<T, kColumns, kDim>>;
  using OutputStage = tile::OutputStage<T, 64, 2>;
  using Policy =
      PolicyFor<kGeneral, T, kSide, kRows, kColumns, attention::BiasStage<T, kSide, kColumns>>;
  using Work = typename Policy::Work;

  /// A warp's own memory: for the policy during the mainloop, and for the results after it.
  union Own {
    typename Policy::Memory policy;
    OutputStage output;
  };

  struct Shared {
    Tiles q[kGroups][kQStages], k[kStages], v[kStages];
    Own own[kMathWarps];
    Work work[kWorkStages];
    tile::RingBarriers<kQStages> q_barriers[kGroups];
    tile::RingBarriers<kStages> k_barriers, v_barriers;
    tile::RingBarriers<kWorkStages> work_barriers;

    ANYATTN_DEVICE void init(const core::Problem&) {
      for (auto& barriers : q_barriers) barriers.init(tile::kGroupWarps);
      k_barriers.init(kMathWarps), v_barriers.init(kMathWarps), work_barriers.init(kMathWarps + 1);
    }
  };

  struct Params {
    core::Problem problem;
    attention::TileScheduler<kSide, kRows> scheduler;
    typename Policy::Params policy{problem};
    float scale = attention::narrowed(problem.scale);
    float scale_log2 = attention::narrowed(policy.scale * std::numbers::log2e);
    typename Tiles::Maps q{problem.q, problem.tq, problem.q_extents()};
    typename Tiles::Maps k{problem.k, problem.tk, problem.k_extents()};
    typename Tiles::Maps v{problem.v, problem.tv, problem.v_extents()};
    Epilogue<T, OutputStage> tout{problem.tout, problem.value_dim};

    explicit Params(const core::Launch& launch) : problem(launch.problem), scheduler(launch) {}
  };

  static void launch(const core::Launch& launch) { launch_kernel<Jvp>(launch); }
  ANYATTN_DEVICE static void schedule(const Params& p, Shared& shared) {
    schedule_tiles<Jvp>(p, shared);
  }

  ANYATTN_DEVICE static void load(const Params& p, Shared& shared) {
    tile::Ring keys(shared.k, shared.k_barriers), values(shared.v, shared.v_barriers);
    uint32_t q_count = 0;
    load_each_work(shared, [&](const Work& work, Request& request) {
      int earlier;  // K runs a block ahead of V
      const auto push_values = [&] {
        Tiles::push(values, p.v, work.coord_of_columns(earlier, work.column_heads.begin));
      };
      for_each_step<Jvp>(work, request, p.problem, [&](const tile::TileCoord& at, bool first) {
        Tiles::push(keys, p.k, at);
        first ? load_queries(p, shared, work, q_count++) : push_values();
        earlier = at.token - work.first_column;
      });
      push_values();
    });
  }

  ANYATTN_DEVICE static void compute(const Params& p, Shared& shared, int warp);

 private:
  ANYATTN_DEVICE static void load_queries(const Params& p, Shared& shared, const Work& work,
                                          uint32_t count) {
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) {
      tile::Ring queries(shared.q[group], shared.q_barriers[group], count);
      Tiles::push(queries, p.q, work.coord_of_rows(work.share(group, tile::kGroupRows)));
    }
  }
};

}  // namespace anyattn::hopper

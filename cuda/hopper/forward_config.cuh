// How a forward kernel spends its registers and shared memory, and what it is launched with.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "attention/softmax.cuh"
#include "attention/work.cuh"
#include "core/problem.h"
#include "tile/outbox.cuh"
#include "tile/ring.cuh"
#include "tile/warpgroup.cuh"

namespace anyattn::hopper {

struct ForwardShape {
  int dim, value_dim;  ///< TMA pads smaller heads with zeros
  int groups;          ///< Math warpgroups, of 64 queries each
  int keys;            ///< In a block
  int stages;          ///< Blocks of K, and of V, in shared memory
  int q_stages;
  int out_slots;
  /// Frees Q's buffer early, and spares shared memory the reads.
  bool q_in_registers;
};

template <class Element, ForwardShape kShape>
struct ForwardConfig {
  using T = Element;
  static constexpr int kDim = kShape.dim, kValueDim = kShape.value_dim;
  static constexpr int kGroups = kShape.groups, kKeys = kShape.keys;
  static constexpr int kStages = kShape.stages, kQStages = kShape.q_stages, kWorkStages = 4;
  static constexpr bool kQInRegisters = kShape.q_in_registers;

  static constexpr int kQueries = kGroups * tile::kGroupRows;
  static constexpr int kMathWarps = kGroups * tile::kGroupWarps;
  using Registers = tile::RegisterSplit<kGroups>;

  using QTile = tile::SharedTile<T, tile::kGroupRows, kDim>;
  using KTile = tile::SharedTile<T, kKeys, kDim>;
  using VTile = tile::SharedTile<T, kKeys, kValueDim>;
  using Outbox = tile::Outbox<T, kValueDim, kShape.out_slots>;
};

template <class Config>
struct ForwardShared {
  typename Config::QTile q[Config::kGroups][Config::kQStages];
  typename Config::KTile k[Config::kStages];
  typename Config::VTile v[Config::kStages];
  typename Config::Outbox out[Config::kMathWarps];
  attention::Work work[Config::kWorkStages];
  tile::RingBarriers<Config::kQStages> q_barriers[Config::kGroups];
  tile::RingBarriers<Config::kStages> k_barriers, v_barriers;
  tile::RingBarriers<Config::kWorkStages> work_barriers;

  ANYATTN_DEVICE void init() {
    for (auto& barriers : q_barriers) barriers.init(tile::kGroupWarps);
    k_barriers.init(Config::kMathWarps);
    v_barriers.init(Config::kMathWarps);
    work_barriers.init(Config::kMathWarps);
    ptx::expose_to_async_units();
  }
};

template <class Config>
struct ForwardParams {
  CUtensorMap q, k, v, out;
  bool out_is_mapped;  ///< Otherwise it is float32 or oddly laid out, and written by element
  core::Problem problem;
  attention::WorkQueue<Config::kQueries> queue;
  attention::Scale scale;
  uint32_t group_size;
};

}  // namespace anyattn::hopper

// One side's tensors and tiles. The two sides mirror each other, so tensors are named for their
// part in the products:
//
//             scored   paired   S = scored_rows scored_columns^T     dP = the same, of paired
//   queries   Q        dO       dQ = dS scored_columns               O = P paired_columns
//   keys      K        V        dK = dS scored_columns               dV = P paired_columns
#pragma once

#include "core/problem.h"
#include "runtime/tensor_map.h"
#include "tile/shared.cuh"

namespace anyattn::hopper {

struct SideMaps {
  tile::MappedTensor scored, paired;
};

/// For a sweep that has no use for the paired tensor.
template <class T, int kTokens, int kDim>
struct ScoredTile {
  tile::SharedTile<T, kTokens, kDim> scored;

  static SideMaps maps(const core::Problem& p, bool of_keys) {
    return {runtime::tensor_map<decltype(scored)>(of_keys ? p.k : p.q, p.dim)};
  }

  ANYATTN_DEVICE void start_load(const SideMaps& maps, const tile::Corner& at,
                                 ptx::Mbarrier& landed) {
    scored.start_load(maps.scored, at, landed);
  }
};

template <class T, int kTokens, int kDim, int kValueDim>
struct PairOfTiles : ScoredTile<T, kTokens, kDim> {
  using Scored = ScoredTile<T, kTokens, kDim>;

  tile::SharedTile<T, kTokens, kValueDim> paired;

  static SideMaps maps(const core::Problem& p, bool of_keys) {
    return {Scored::maps(p, of_keys).scored,
            runtime::tensor_map<decltype(paired)>(of_keys ? p.v : p.dout, p.value_dim)};
  }

  ANYATTN_DEVICE void start_load(const SideMaps& maps, const tile::Corner& at,
                                 ptx::Mbarrier& landed) {
    Scored::start_load(maps, at, landed);
    paired.start_load(maps.paired, at, landed);
  }
};

}  // namespace anyattn::hopper

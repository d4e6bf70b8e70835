// Hopper's shared-bias kernels. Listing a row builds its kernels.
#pragma once

#include "hopper/shared_bias/warp.cuh"
#include "support/shared_bias_passes.h"

namespace anyattn::hopper {

template <class T, int kDim, SharedBiasShape kShape>
constexpr core::Kernel shared_bias_forward() {
  using Config = SharedBias<T, kDim, SharedBiasResults::kOut, kShape>;
  return support::shared_bias_row<Config>(table_row<Config>("hopper_forward_strips"));
}

template <class T, int kDim, SharedBiasShape kQueries, SharedBiasShape kKeys>
constexpr core::Kernel shared_bias_backward() {
  using Queries = SharedBias<T, kDim, SharedBiasResults::kDq, kQueries>;
  using Keys = SharedBias<T, kDim, SharedBiasResults::kDkDv, kKeys>;
  return support::shared_bias_row<Queries, Keys>(table_row<Queries>("hopper_backward_strips"));
}

using S = SharedBiasShape;

// After the head size comes the kernel's shape. The backward pass has one for dQ and dbias, and one
// for dK and dV.
// clang-format off
template <class T>
constexpr core::Kernel kSharedBiasKernels[] = {
    shared_bias_forward<T, 32,
        S{.sequences = 3, .warpgroups = 3, .block_n = 64, .stages = 2, .row_stages = 2,
          .bias_stages = 2, .out_slots = 3}>(),
    shared_bias_forward<T, 64,
        S{.sequences = 2, .warpgroups = 3, .block_n = 64, .stages = 2, .row_stages = 1,
          .bias_stages = 2, .out_slots = 2}>(),
    shared_bias_forward<T, 128,
        S{.sequences = 2, .warpgroups = 2, .block_n = 64, .stages = 2, .row_stages = 1,
          .bias_stages = 2, .out_slots = 0}>(),
    shared_bias_backward<T, 32,
        S{.sequences = 4, .warpgroups = 2, .block_n = 64, .stages = 2, .row_stages = 1,
          .bias_stages = 3, .out_slots = 1},
        S{.sequences = 2, .warpgroups = 2, .block_n = 64, .stages = 4, .row_stages = 2,
          .bias_stages = 4, .out_slots = 1}>(),
    shared_bias_backward<T, 64,
        S{.sequences = 2, .warpgroups = 2, .block_n = 64, .stages = 2, .row_stages = 1,
          .bias_stages = 3, .out_slots = 1},
        S{.sequences = 2, .warpgroups = 2, .block_n = 32, .stages = 4, .row_stages = 1,
          .bias_stages = 4, .out_slots = 1}>(),
    shared_bias_backward<T, 128,
        S{.sequences = 2, .warpgroups = 2, .block_n = 32, .stages = 2, .row_stages = 1,
          .bias_stages = 2, .out_slots = 0},
        S{.sequences = 1, .warpgroups = 2, .block_n = 32, .stages = 4, .row_stages = 1,
          .bias_stages = 4, .out_slots = 2}>(),
};
// clang-format on

}  // namespace anyattn::hopper

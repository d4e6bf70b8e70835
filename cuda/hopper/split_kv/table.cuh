// Hopper's split-KV kernels. Listing a row builds its kernel.
#pragma once

#include "hopper/split_kv/warp.cuh"

namespace anyattn::hopper {

/// `memory_cost` is that of core::SplitKvTraits.
template <class T, class Cached, SplitKvShape kShape, int kMemoryCost>
constexpr core::Kernel split_kv() {
  using Config = SplitKv<Cached, kShape>;
  return split_kv_row<Config, T, core::SplitKvTraits{.memory_cost = kMemoryCost, .light_cost = 90}>(
      kShape.sparse     ? "hopper_forward_sparse"
      : Config::kFloat8 ? "hopper_forward_split_kv_float8"
                        : "hopper_forward_split_kv",
      Config::kFloat8);
}

using S = SplitKvShape;

// clang-format off
template <class T>
constexpr core::Kernel kSplitKvKernels[] = {
    split_kv<T, T, S{.dim = 64, .value_dim = 64, .warpgroups = 3, .block_n = 128, .stages = 4,
                     .q_stages = 2}, 130>(),
    split_kv<T, T, S{.dim = 128, .value_dim = 128, .warpgroups = 2, .block_n = 128, .stages = 3,
                     .q_in_registers = true, .halves_values = true}, 220>(),
    split_kv<T, T, S{.dim = 256, .value_dim = 256, .warpgroups = 2, .block_n = 64,
                     .stages = 2}, 220>(),
};

template <class T>
constexpr core::Kernel kFloat8SplitKvKernels[] = {
    split_kv<T, fp8, S{.dim = 64, .value_dim = 64, .warpgroups = 2, .block_n = 128, .stages = 2,
                       .q_stages = 2, .float8_stages = 4, .q_in_registers = true}, 100>(),
    split_kv<T, fp8, S{.dim = 128, .value_dim = 128, .warpgroups = 2, .block_n = 128,
                       .stages = 2, .float8_stages = 2, .q_in_registers = true,
                       .halves_values = true}, 110>(),
    split_kv<T, fp8, S{.dim = 256, .value_dim = 256, .warpgroups = 2, .block_n = 64,
                       .stages = 2}, 110>(),
};

template <class T>
constexpr core::Kernel kSparseKernels[] = {
    split_kv<T, T, S{.dim = 128, .value_dim = 128, .warpgroups = 2, .block_n = 128, .stages = 3,
                     .q_in_registers = true, .halves_values = true, .sparse = true}, 220>(),
    split_kv<T, T, S{.dim = 256, .value_dim = 256, .warpgroups = 2, .block_n = 64, .stages = 2,
                     .sparse = true}, 220>(),
};
// clang-format on

}  // namespace anyattn::hopper

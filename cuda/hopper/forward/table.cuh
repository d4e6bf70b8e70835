// Hopper's forward kernels. Listing a row builds its kernel.
#pragma once

#include "hopper/forward/warp.cuh"
#include "support/passes.h"

namespace anyattn::hopper {

template <class T, ForwardShape kShape>
constexpr core::Kernel forward_row(double speed = 1) {
  using Config = Forward<T, kShape>;
  const char* name = Config::kFloat8              ? "hopper_forward_float8"
                     : kShape.scoring == kGeneral ? "hopper_forward_general"
                     : kShape.scoring == kBiased  ? "hopper_forward_biased"
                     : kShape.scoring == kMasked  ? "hopper_forward_masked"
                                                  : "hopper_forward";
  core::Kernel row = support::forward_row<Config>(table_row<Config>(name));
  if (Config::kFloat8) {
    row.float8 = core::Float8::kQueriesAndKeys;
    row.needs = core::kFloat8Q | core::kFloat8Kv;
    row.offers |= core::kDescales;
  }
  if (kShape.keeps_max) row.needs = core::kReturnMax, row.offers |= core::kReturnMax;
  row.speed = speed;
  return row;
}

using S = ForwardShape;

// A warp alone cannot keep the exponential unit busy, so small heads, where that unit is the
// limit, get more warpgroups. The speeds were measured on long unmasked sequences.
// clang-format off
template <class T>
constexpr core::Kernel kForwardKernels[] = {
    forward_row<T, S{.dim = 32, .value_dim = 32, .warpgroups = 3, .block_n = 128, .stages = 4,
                     .q_stages = 2, .out_slots = 1, .q_in_registers = true}>(),
    forward_row<T, S{.dim = 32, .value_dim = 32, .warpgroups = 4, .block_n = 64, .stages = 4,
                     .q_stages = 2, .out_slots = 1, .q_in_registers = true}>(0.95),
    forward_row<T, S{.dim = 64, .value_dim = 64, .warpgroups = 3, .block_n = 128, .stages = 4,
                     .q_stages = 2, .out_slots = 1}>(),
    forward_row<T, S{.dim = 64, .value_dim = 64, .warpgroups = 4, .block_n = 64, .stages = 4,
                     .q_stages = 2, .out_slots = 1}>(0.98),
    forward_row<T, S{.dim = 64, .value_dim = 64, .warpgroups = 2, .block_n = 128, .stages = 4,
                     .q_stages = 2, .out_slots = 1, .q_in_registers = true}>(0.80),
    forward_row<T, S{.dim = 80, .value_dim = 80, .warpgroups = 3, .block_n = 96, .stages = 2,
                     .q_stages = 2, .out_slots = 1}>(),
    forward_row<T, S{.dim = 96, .value_dim = 96, .warpgroups = 3, .block_n = 96, .stages = 2,
                     .q_stages = 2, .out_slots = 1}>(),
    forward_row<T, S{.dim = 96, .value_dim = 96, .warpgroups = 2, .block_n = 128, .stages = 2,
                     .q_stages = 1, .out_slots = 2, .q_in_registers = true}>(0.92),
    forward_row<T, S{.dim = 128, .value_dim = 128, .warpgroups = 2, .block_n = 128, .stages = 2,
                     .q_stages = 1, .out_slots = 2, .q_in_registers = true,
                     .halves_values = true}>(),
    forward_row<T, S{.dim = 192, .value_dim = 128, .warpgroups = 2, .block_n = 96, .stages = 2,
                     .q_stages = 1, .out_slots = 2, .q_in_registers = true}>(),
    forward_row<T, S{.dim = 160, .value_dim = 160, .warpgroups = 2, .block_n = 96, .stages = 2,
                     .q_stages = 1, .out_slots = 2}>(),
    forward_row<T, S{.dim = 192, .value_dim = 192, .warpgroups = 2, .block_n = 96, .stages = 2,
                     .q_stages = 1, .out_slots = 2}>(),
    forward_row<T, S{.dim = 256, .value_dim = 256, .warpgroups = 2, .block_n = 64, .stages = 2,
                     .q_stages = 1, .out_slots = 2}>(),
    forward_row<T, S{.dim = 64, .value_dim = 64, .warpgroups = 3, .block_n = 128, .stages = 4,
                     .q_stages = 2, .out_slots = 1, .keeps_max = true}>(),
    forward_row<T, S{.dim = 128, .value_dim = 128, .warpgroups = 2, .block_n = 128, .stages = 2,
                     .q_stages = 1, .out_slots = 2, .q_in_registers = true,
                     .halves_values = true, .keeps_max = true}>(),
    forward_row<T, S{.dim = 192, .value_dim = 128, .warpgroups = 2, .block_n = 96, .stages = 2,
                     .q_stages = 1, .out_slots = 2, .q_in_registers = true, .keeps_max = true}>(),
    forward_row<T, S{.dim = 256, .value_dim = 256, .warpgroups = 2, .block_n = 64, .stages = 2,
                     .q_stages = 1, .out_slots = 2, .keeps_max = true}>(),
};

template <class T>
constexpr core::Kernel kFloat8Kernels[] = {
    forward_row<T, S{.dim = 64, .value_dim = 64, .warpgroups = 3, .block_n = 128, .stages = 4,
                     .q_stages = 2, .out_slots = 1}>(),
    forward_row<T, S{.dim = 128, .value_dim = 128, .warpgroups = 3, .block_n = 80, .stages = 4,
                     .q_stages = 2, .out_slots = 1}>(),
    forward_row<T, S{.dim = 128, .value_dim = 128, .warpgroups = 2, .block_n = 128, .stages = 2,
                     .q_stages = 2, .out_slots = 2}>(0.92),
    forward_row<T, S{.dim = 256, .value_dim = 256, .warpgroups = 2, .block_n = 96, .stages = 2,
                     .q_stages = 1, .out_slots = 2}>(),
};

template <class T>
constexpr core::Kernel kGeneralForwardKernels[] = {
    forward_row<T, S{.dim = 32, .value_dim = 32, .warpgroups = 3, .block_n = 128, .stages = 4,
                     .q_stages = 2, .out_slots = 1, .q_in_registers = true, .scoring = kGeneral}>(),
    forward_row<T, S{.dim = 64, .value_dim = 64, .warpgroups = 3, .block_n = 128, .stages = 4,
                     .q_stages = 2, .out_slots = 1, .scoring = kMasked}>(),
    forward_row<T, S{.dim = 64, .value_dim = 64, .warpgroups = 4, .block_n = 64, .stages = 4,
                     .q_stages = 2, .out_slots = 1, .scoring = kMasked}>(0.98),
    forward_row<T, S{.dim = 64, .value_dim = 64, .warpgroups = 3, .block_n = 128, .stages = 3,
                     .q_stages = 1, .out_slots = 1, .scoring = kBiased}>(),
    forward_row<T, S{.dim = 64, .value_dim = 64, .warpgroups = 2, .block_n = 128, .stages = 3,
                     .q_stages = 2, .out_slots = 1, .q_in_registers = true,
                     .scoring = kBiased}>(0.80),
    forward_row<T, S{.dim = 64, .value_dim = 64, .warpgroups = 3, .block_n = 128, .stages = 3,
                     .q_stages = 1, .out_slots = 1, .scoring = kGeneral}>(),
    forward_row<T, S{.dim = 128, .value_dim = 128, .warpgroups = 2, .block_n = 128, .stages = 2,
                     .q_stages = 1, .out_slots = 2, .q_in_registers = true, .scoring = kMasked,
                     .halves_values = true}>(),
    forward_row<T, S{.dim = 128, .value_dim = 128, .warpgroups = 2, .block_n = 128, .stages = 2,
                     .q_stages = 1, .out_slots = 2, .q_in_registers = true, .scoring = kBiased,
                     .halves_values = true}>(),
    forward_row<T, S{.dim = 128, .value_dim = 128, .warpgroups = 2, .block_n = 128, .stages = 2,
                     .q_stages = 1, .out_slots = 2, .q_in_registers = true, .scoring = kGeneral,
                     .halves_values = true}>(),
    forward_row<T, S{.dim = 256, .value_dim = 256, .warpgroups = 2, .block_n = 64, .stages = 2,
                     .q_stages = 1, .out_slots = 2, .scoring = kGeneral}>(),
};
// clang-format on

}  // namespace anyattn::hopper

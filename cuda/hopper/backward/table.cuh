// Hopper's backward kernels. Listing a row builds its kernels.
#pragma once

#include "hopper/backward/mainloop.cuh"

namespace anyattn::hopper {

template <class T, Scoring kScoring, int kDim, BackwardShape kShape>
constexpr core::Kernel fused_backward(double speed = 1) {
  using Config = Backward<T, kDim, kDim, Gradients::kQKV, kShape, kScoring>;
  constexpr std::string_view kNames[] = {"hopper_backward_atomic", "hopper_backward_atomic_masked",
                                         "hopper_backward_atomic_biased",
                                         "hopper_backward_atomic_general"};
  core::Kernel row = backward_row<Config>(kNames[kScoring]);
  if (Config::kTakesBias) row.offers |= core::kBias;
  row.speed = speed;
  return row;
}

/// The same kernels for `deterministic`, under which their tiles take turns. Scores must be plain:
/// with a mask, a tile would not know whose turn comes before its own.
constexpr auto in_order(auto rows) {
  for (core::Kernel& row : rows)
    row.name = "hopper_backward_ordered", row.offers |= core::kDeterministic;
  return rows;
}

template <class T, Scoring kScoring, int kDim, int kValueDim, BackwardShape kQ, BackwardShape kK,
          BackwardShape... kV>
constexpr core::Kernel split_backward() {
  constexpr Gradients kWithK = sizeof...(kV) == 0 ? Gradients::kKV : Gradients::kK;
  const char* name = kScoring == kPlain    ? "hopper_backward"
                     : kScoring == kBiased ? "hopper_backward_biased"
                                           : "hopper_backward_general";
  return backward_row<Backward<T, kDim, kValueDim, Gradients::kQ, kQ, kScoring>,
                      Backward<T, kDim, kValueDim, kWithK, kK, kScoring>,
                      Backward<T, kDim, kValueDim, Gradients::kV, kV, kScoring>...>(name);
}

// After the head sizes come the kernels' shapes: for dQ, for dK, and for dV if it has its own.
// clang-format off
using S = BackwardShape;
template <class T>
constexpr core::Kernel kFusedBackwardKernels[] = {
    fused_backward<T, kPlain, 32,
        S{.warpgroups = 2, .block_n = 128, .stages = 4, .row_stages = 2, .out_slots = 1,
          .rows_in_registers = true}>(),
    fused_backward<T, kPlain, 64,
        S{.warpgroups = 2, .block_n = 128, .stages = 3, .row_stages = 1, .out_slots = 1}>(),
    fused_backward<T, kPlain, 64,
        S{.warpgroups = 2, .block_n = 64, .stages = 4, .row_stages = 2, .out_slots = 2}>(0.75),
    fused_backward<T, kPlain, 80,
        S{.warpgroups = 2, .block_n = 64, .stages = 3, .row_stages = 1, .out_slots = 1,
          .rows_in_registers = true, .stages_late = true}>(),
    fused_backward<T, kPlain, 96,
        S{.warpgroups = 2, .block_n = 64, .stages = 3, .row_stages = 1, .out_slots = 1,
          .stages_late = true}>(),
    fused_backward<T, kPlain, 128,
        S{.warpgroups = 2, .block_n = 64, .stages = 3, .row_stages = 1, .out_slots = 1,
          .stages_late = true}>(),
};

template <class T>
constexpr core::Kernel kSplitBackwardKernels[] = {
    split_backward<T, kPlain, 32, 32,
        S{.warpgroups = 3, .block_n = 96, .stages = 4, .row_stages = 2, .out_slots = 1,
          .rows_in_registers = true},
        S{.warpgroups = 3, .block_n = 64, .stages = 4, .row_stages = 2, .out_slots = 1,
          .rows_in_registers = true}>(),
    split_backward<T, kPlain, 64, 64,
        S{.warpgroups = 3, .block_n = 80, .stages = 4, .row_stages = 1, .out_slots = 1},
        S{.warpgroups = 2, .block_n = 128, .stages = 4, .row_stages = 1, .out_slots = 2}>(),
    split_backward<T, kPlain, 80, 80,
        S{.warpgroups = 3, .block_n = 64, .stages = 3, .row_stages = 1, .out_slots = 1},
        S{.warpgroups = 2, .block_n = 64, .stages = 4, .row_stages = 1, .out_slots = 1,
          .rows_in_registers = true}>(),
    split_backward<T, kPlain, 96, 96,
        S{.warpgroups = 3, .block_n = 64, .stages = 3, .row_stages = 1, .out_slots = 1},
        S{.warpgroups = 2, .block_n = 80, .stages = 3, .row_stages = 1, .out_slots = 2}>(),
    split_backward<T, kPlain, 128, 128,
        S{.warpgroups = 2, .block_n = 64, .stages = 4, .row_stages = 1, .out_slots = 2,
          .rows_in_registers = true},
        S{.warpgroups = 2, .block_n = 64, .stages = 4, .row_stages = 1, .out_slots = 1}>(),
    split_backward<T, kPlain, 192, 128,
        S{.warpgroups = 2, .block_n = 64, .stages = 3, .row_stages = 1, .out_slots = 1},
        S{.warpgroups = 2, .block_n = 48, .stages = 4, .row_stages = 1, .out_slots = 1}>(),
    split_backward<T, kPlain, 192, 192,
        S{.warpgroups = 2, .block_n = 48, .stages = 3, .row_stages = 1, .out_slots = 1},
        S{.warpgroups = 2, .block_n = 48, .stages = 3, .row_stages = 1, .out_slots = 1},
        S{.warpgroups = 2, .block_n = 64, .stages = 3, .row_stages = 1, .out_slots = 1,
          .rows_in_registers = true}>(),
    split_backward<T, kPlain, 256, 256,
        S{.warpgroups = 2, .block_n = 32, .stages = 3, .row_stages = 1, .out_slots = 0},
        S{.warpgroups = 2, .block_n = 32, .stages = 3, .row_stages = 1, .out_slots = 0},
        S{.warpgroups = 2, .block_n = 48, .stages = 3, .row_stages = 1, .out_slots = 1}>(),
};

template <class T>
constexpr core::Kernel kGeneralBackwardKernels[] = {
    fused_backward<T, kGeneral, 32,
        S{.warpgroups = 2, .block_n = 128, .stages = 4, .row_stages = 2, .out_slots = 1}>(),
    split_backward<T, kGeneral, 32, 32,
        S{.warpgroups = 2, .block_n = 128, .stages = 4, .row_stages = 2, .out_slots = 1,
          .rows_in_registers = true},
        S{.warpgroups = 3, .block_n = 64, .stages = 4, .row_stages = 2, .out_slots = 1}>(),
    fused_backward<T, kMasked, 64,
        S{.warpgroups = 2, .block_n = 128, .stages = 3, .row_stages = 1, .out_slots = 1}>(),
    fused_backward<T, kBiased, 64,
        S{.warpgroups = 2, .block_n = 64, .stages = 4, .row_stages = 2, .out_slots = 1,
          .dq_writer = false}>(),
    fused_backward<T, kGeneral, 64,
        S{.warpgroups = 2, .block_n = 128, .stages = 3, .row_stages = 1, .out_slots = 1}>(),
    fused_backward<T, kGeneral, 64,
        S{.warpgroups = 2, .block_n = 64, .stages = 4, .row_stages = 2, .out_slots = 1,
          .dq_writer = false}>(),
    split_backward<T, kBiased, 64, 64,
        S{.warpgroups = 2, .block_n = 128, .stages = 3, .row_stages = 1, .out_slots = 1},
        S{.warpgroups = 2, .block_n = 128, .stages = 3, .row_stages = 1, .out_slots = 1}>(),
    split_backward<T, kGeneral, 64, 64,
        S{.warpgroups = 2, .block_n = 128, .stages = 3, .row_stages = 1, .out_slots = 1},
        S{.warpgroups = 2, .block_n = 128, .stages = 3, .row_stages = 1, .out_slots = 1}>(),
    fused_backward<T, kMasked, 128,
        S{.warpgroups = 2, .block_n = 64, .stages = 3, .row_stages = 1, .out_slots = 1}>(),
    fused_backward<T, kGeneral, 128,
        S{.warpgroups = 2, .block_n = 64, .stages = 3, .row_stages = 1, .out_slots = 1}>(),
    split_backward<T, kGeneral, 128, 128,
        S{.warpgroups = 2, .block_n = 64, .stages = 4, .row_stages = 1, .out_slots = 2,
          .rows_in_registers = true},
        S{.warpgroups = 2, .block_n = 64, .stages = 3, .row_stages = 1, .out_slots = 1}>(),
    split_backward<T, kGeneral, 256, 256,
        S{.warpgroups = 2, .block_n = 32, .stages = 3, .row_stages = 1, .out_slots = 0},
        S{.warpgroups = 2, .block_n = 32, .stages = 3, .row_stages = 1, .out_slots = 0},
        S{.warpgroups = 2, .block_n = 32, .stages = 4, .row_stages = 1, .out_slots = 1}>(),
};
// clang-format on

}  // namespace anyattn::hopper

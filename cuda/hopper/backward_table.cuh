// Hopper's backward kernels, and how they are launched. Listing a row builds its kernels.
#pragma once

#include <algorithm>
#include <string_view>
#include <tuple>

#include "hopper/backward.cuh"
#include "portable/statistics.h"
#include "portable/sums.h"

namespace anyattn::hopper {

template <class Config>
void launch_if_wanted(const core::Launch& launch) {
  const core::Problem& p = launch.problem;
  const bool slopes_wanted = Config::kOfKeys ? p.dk.present : p.dq.present;
  if ((Config::kSlopes && slopes_wanted) || (Config::kValues && p.dv.present))
    launch_sweep<Config>(launch);
}

template <class... Configs>
void launch_backward(const core::Launch& launch) {
  const runtime::OnDevice current(launch.device);
  portable::compute_statistics(launch);
  constexpr bool kAddsDq = (Configs::kAddsDq || ...);
  if (kAddsDq) portable::clear_dq_sums(launch);
  (launch_if_wanted<Configs>(launch), ...);
  if (kAddsDq) portable::finish_dq(launch);
}

/// The sweeps run in this order. Those of the key side share a schedule, so their tiles are alike.
template <class First, class... Others>
constexpr core::Kernel row_of_sweeps(std::string_view family) {
  using Last = std::tuple_element_t<sizeof...(Others), std::tuple<First, Others...>>;
  static_assert(((Others::kRows == Last::kRows) && ...));
  core::Kernel row = table_row<First>(family, launch_backward<First, Others...>);
  row.pass = core::Pass::kBackward;
  row.key_tile = {Last::kColumns, Last::kRows};
  if (First::kOfKeys) row.tile = row.key_tile;
  row.shared_bytes = std::max({sizeof(typename First::Shared), sizeof(typename Others::Shared)...});
  row.needs_statistics = true;
  row.adds_dq = First::kAddsDq;
  return row;
}

template <class T, int kDim, BackwardShape kShape>
constexpr core::Kernel one_sweep() {
  return row_of_sweeps<Backward<T, kDim, kDim, Gradients::kQKV, kShape>>("hopper_backward_atomic");
}

template <class T, int kDim, int kValueDim, BackwardShape kQ, BackwardShape kK, BackwardShape... kV>
constexpr core::Kernel sweeps() {
  constexpr Gradients kWithK = sizeof...(kV) == 0 ? Gradients::kKV : Gradients::kK;
  return row_of_sweeps<Backward<T, kDim, kValueDim, Gradients::kQ, kQ>,
                       Backward<T, kDim, kValueDim, kWithK, kK>,
                       Backward<T, kDim, kValueDim, Gradients::kV, kV>...>("hopper_backward");
}

// After the head sizes come the shapes of the sweeps for dQ, for dK, and for dV if it has its own:
// warpgroups, columns, stages, row stages, outbox slots, whether the rows are in registers, and the
// pieces of dQ that are staged.
// clang-format off
using S = BackwardShape;
template <class T>
constexpr core::Kernel kBackwardKernels[] = {
    one_sweep<T,  32,   S{2, 128, 4, 2, 1, true,  4}>(),
    sweeps<T,  32,  32, S{3,  96, 4, 2, 1, true }, S{3,  64, 4, 2, 1, true }>(),
    one_sweep<T,  64,   S{2, 128, 3, 1, 1, false, 6}>(),
    sweeps<T,  64,  64, S{3,  80, 4, 1, 1, false}, S{2, 128, 4, 1, 2, false}>(),
    one_sweep<T,  80,   S{2,  64, 3, 1, 1, true,  6}>(),
    sweeps<T,  80,  80, S{3,  64, 3, 1, 1, false}, S{2,  64, 4, 1, 1, true }>(),
    one_sweep<T,  96,   S{2,  64, 3, 1, 1, false, 6}>(),
    sweeps<T,  96,  96, S{3,  64, 3, 1, 1, false}, S{2,  80, 3, 1, 2, false}>(),
    one_sweep<T, 128,   S{2,  64, 3, 1, 1, false, 6}>(),
    sweeps<T, 128, 128, S{2,  64, 4, 1, 2, true }, S{2,  64, 4, 1, 1, false}>(),
    sweeps<T, 192, 128, S{2,  64, 3, 1, 1, false}, S{2,  48, 4, 1, 1, false}>(),
    sweeps<T, 192, 192, S{2,  48, 3, 1, 1, false}, S{2,  48, 3, 1, 1, false}, S{2, 64, 3, 1, 1, true }>(),
    sweeps<T, 256, 256, S{2,  32, 3, 1, 0, false}, S{2,  32, 3, 1, 0, false}, S{2, 48, 3, 1, 1, false}>(),
};
// clang-format on

}  // namespace anyattn::hopper

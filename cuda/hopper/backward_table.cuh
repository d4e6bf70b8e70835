// Hopper's backward kernels, and how they are launched. Listing a row builds its kernels.
#pragma once

#include <algorithm>

#include "hopper/backward.cuh"
#include "portable/statistics.h"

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
  (launch_if_wanted<Configs>(launch), ...);
}

template <class OfQueries, class OfKeys, class... OfValues>
constexpr core::Kernel backward_row_of() {
  static_assert(((OfValues::kRows == OfKeys::kRows) && ...), "they share a schedule");
  core::Kernel row =
      table_row<OfQueries>("hopper_backward", launch_backward<OfQueries, OfKeys, OfValues...>);
  row.pass = core::Pass::kBackward;
  row.key_tile = {OfKeys::kColumns, OfKeys::kRows};
  row.shared_bytes = std::max({sizeof(typename OfQueries::Shared), sizeof(typename OfKeys::Shared),
                               sizeof(typename OfValues::Shared)...});
  row.needs_statistics = true;
  return row;
}

template <class T, int kDim, int kValueDim, BackwardShape kQ, BackwardShape kK, BackwardShape... kV>
constexpr core::Kernel backward_row() {
  return backward_row_of<
      Backward<T, kDim, kValueDim, Gradients::kQ, kQ>,
      Backward<T, kDim, kValueDim, sizeof...(kV) == 0 ? Gradients::kKV : Gradients::kK, kK>,
      Backward<T, kDim, kValueDim, Gradients::kV, kV>...>();
}

// After the head sizes come the shapes of the sweeps for dQ, for dK, and for dV if it has its own:
// warpgroups, columns, stages, row stages, outbox slots, and whether the rows are in registers.
// clang-format off
using S = BackwardShape;
template <class T>
constexpr core::Kernel kBackwardKernels[] = {
    backward_row<T,  32,  32, S{3,  96, 4, 2, 1, true }, S{3,  64, 4, 2, 1, true }>(),
    backward_row<T,  64,  64, S{3,  64, 4, 2, 1, true }, S{2, 128, 4, 1, 2, false}>(),
    backward_row<T,  80,  80, S{3,  64, 3, 1, 1, false}, S{2,  96, 3, 1, 0, false}>(),
    backward_row<T,  96,  96, S{3,  64, 3, 1, 1, false}, S{2,  80, 3, 1, 2, false}>(),
    backward_row<T, 128, 128, S{2,  64, 4, 1, 2, true }, S{2,  64, 4, 1, 1, false}>(),
    backward_row<T, 192, 128, S{2,  64, 3, 1, 1, false}, S{2,  32, 4, 1, 1, false}>(),
    backward_row<T, 192, 192, S{2,  48, 3, 1, 1, false}, S{2,  48, 3, 1, 1, false}, S{2, 64, 3, 1, 1, true }>(),
    backward_row<T, 256, 256, S{2,  32, 3, 1, 0, false}, S{2,  32, 3, 1, 0, false}, S{2, 48, 3, 1, 1, false}>(),
};
// clang-format on

}  // namespace anyattn::hopper

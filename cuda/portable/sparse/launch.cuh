// The portable sparse backward kernel, and its rows in the table. Making a row builds its kernels.
#pragma once

#include <algorithm>
#include <tuple>

#include "portable/sparse/backward.cuh"
#include "runtime/launch.cuh"
#include "support/passes.h"
#include "support/transpose_lists.h"

namespace anyattn::portable {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kCtasPerSm)
    sparse_backward_kernel(const __grid_constant__ typename Config::Params p) {
  SparseBackwardCta<Config>(p, *reinterpret_cast<SparseShared<Config>*>(isa::shared_memory()))
      .run();
}

/// The key side has a launch for each segment, so that those add to the sums in order.
template <class Element, int kHeadDim, attention::Gradients kGradients, Shape kShape>
void SparseBackward<Element, kHeadDim, kGradients, kShape>::launch(const core::Launch& launch) {
  const core::Problem& p = launch.problem;
  Params params(launch);
  const int ctas = kOfKeys ? params.lists.tiles_per_segment : launch.schedule.queries.workers;
  if (kOfKeys ? ctas == 0 : p.each_query(1).batch.product() * p.queries * p.heads == 0) return;
  // A kernel that makes only dbias needs one layer.
  const int width = !Base::kNeedsDs ? p.value_dim : kOfKeys || p.dq.present ? p.dim : 1;
  for (uint32_t segment = 0; segment < (kOfKeys ? params.lists.segments : 1); ++segment) {
    params.first_tile = segment * ctas;
    runtime::launch<sparse_backward_kernel<SparseBackward>>(
        {launch.device, launch.context.stream, ctas, Base::kThreads,
         shared_bytes_for<SparseShared<SparseBackward>>(), core::ceil_div(width, Base::kResult)},
        params);
  }
}

template <class... Configs>
void launch_sparse_backward(const core::Launch& launch) {
  const runtime::OnDevice current(launch.device);
  support::compute_lse_delta(launch);
  support::compute_dsinks(launch);
  if (launch.problem.dk.present || launch.problem.dv.present) support::transpose_lists(launch);
  (support::launch_if_wanted<Configs>(launch), ...);
}

/// The shapes are those for dQ, for dK, and for dV if it has a kernel of its own. `speed` is that
/// of the first.
template <class T, int kDim, Shape kQ, Shape kK, Shape... kV>
constexpr core::Kernel sparse_backward(double speed = 1) {
  using attention::Gradients;
  using Queries = SparseBackward<T, kDim, Gradients::kQ, kQ>;
  using Keys = SparseBackward<T, kDim, sizeof...(kV) == 0 ? Gradients::kKV : Gradients::kK, kK>;
  static_assert(((SparseBackward<T, kDim, Gradients::kV, kV>::kRows == Keys::kRows) && ...));
  return {.family = &core::kSparseBackward,
          .name = "portable_sparse_backward",
          .offers = core::kSparseBackwardOffers,
          .needs = core::kIndices,
          .pass = core::Pass::kBackward,
          .dtype = attention::kDTypeOf<T>,
          .loading = core::Loading::kVectors,
          .max_dim = kDim,
          .max_value_dim = std::min(kDim, core::kWidestGpuValues),
          .tile = {Queries::kRows, Queries::kColumns},
          .key_tile = {Keys::kColumns, Keys::kRows},
          .row_step = Queries::kRows,
          .ctas_per_sm = Keys::kCtasPerSm,
          .speed = speed,
          .shared_bytes =
              std::max({sizeof(SparseShared<Queries>), sizeof(SparseShared<Keys>),
                        sizeof(SparseShared<SparseBackward<T, kDim, Gradients::kV, kV>>)...}),
          .traits = &core::kConstant<core::SparseBackwardTraits{}>,
          .launch =
              launch_sparse_backward<Queries, Keys, SparseBackward<T, kDim, Gradients::kV, kV>...>};
}

}  // namespace anyattn::portable

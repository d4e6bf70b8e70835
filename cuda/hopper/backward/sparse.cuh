// The sparse fused backward kernel's launch, and its row in the table.
#pragma once

#include "hopper/backward/mainloop.cuh"
#include "hopper/backward/sparse_loader.cuh"
#include "support/transpose_lists.h"

namespace anyattn::hopper {

template <class T, int kDim, BackwardShape kShape>
ANYATTN_DEVICE void SparseBackward<T, kDim, kShape>::schedule(const Params& p, Shared& shared) {
  SparseScheduler<SparseBackward>(p).run(shared);
}

template <class T, int kDim, BackwardShape kShape>
ANYATTN_DEVICE void SparseBackward<T, kDim, kShape>::load(const Params& p, Shared& shared) {
  SparseLoader<SparseBackward>(p, shared).run();
}

template <class T, int kDim, BackwardShape kShape>
ANYATTN_DEVICE void SparseBackward<T, kDim, kShape>::compute(const Params& p, Shared& shared,
                                                             int warp) {
  tile::Accumulator<kDim> dk, dv;
  BackwardWarp<SparseBackward>(p, shared, warp, dk, dv).run();
}

/// The whole pass.
template <class T, int kDim, BackwardShape kShape>
void SparseBackward<T, kDim, kShape>::launch(const core::Launch& launch) {
  const runtime::OnDevice current(launch.device);
  const core::Problem boxed = in_box_order(launch.problem);
  core::Problem unboxed = launch.problem;
  if (core::has_heads_as_rows(unboxed))
    std::swap(unboxed.lse_delta.strides.token, unboxed.lse_delta.strides.head);
  const auto with = [&](const core::Problem& p) {
    return core::Launch{p, launch.schedule, launch.device, launch.context};
  };
  support::clear_dq_accum(with(boxed));
  support::transpose_lists(launch);
  support::compute_lse_delta(with(boxed));
  support::compute_dsinks(with(unboxed));
  support::prepare_masks(launch);
  launch_grid<SparseBackward>(launch, Params(launch));
  support::finish_dq(with(boxed), Dense::kAccumOrder);
}

template <class T>
constexpr core::Kernel sparse_backward() {
  using Config = SparseBackward<T, 128,
                                BackwardShape{.warpgroups = 2,
                                              .block_n = 64,
                                              .stages = 3,
                                              .row_stages = 1,
                                              .out_slots = 1,
                                              .dq_writer = false,
                                              .dq_fragments = 6}>;
  core::Kernel row = table_row<Config>("hopper_sparse_backward_atomic");
  row.family = &core::kSparseBackward;
  row.offers = core::kFusedSparseBackwardOffers;
  row.needs = core::kIndices;
  row.pass = core::Pass::kBackward;
  row.tile = row.key_tile = {Config::kColumns, Config::kRows};
  row.traits =
      &core::kConstant<core::SparseBackwardTraits{.granule = tile::kGroupRows, .adds_dq = true}>;
  row.launch = Config::launch;
  return row;
}

}  // namespace anyattn::hopper

// A whole pass of the shared-bias family. `Config::launch` starts one attention kernel.
#pragma once

#include <algorithm>

#include "core/families/shared_bias.h"
#include "runtime/checked.h"
#include "support/accum.h"
#include "support/lse_delta.h"
#include "support/pack_bias.h"
#include "support/prepare_masks.h"

namespace anyattn::support {

template <class Config>
void pack_and_launch(const core::Launch& launch) {
  pack_bias(launch, Config::kSide, Config::kColumns);
  Config::launch(launch);
}

template <class Config>
void launch_shared_bias_forward(const core::Launch& launch) {
  const runtime::OnDevice current(launch.device);
  prepare_masks(launch);
  pack_and_launch<Config>(launch);
}

template <class Queries, class Keys>
void launch_shared_bias_backward(const core::Launch& launch) {
  const runtime::OnDevice current(launch.device);
  const core::Problem& p = launch.problem;
  compute_lse_delta(launch);
  prepare_masks(launch);
  if (p.dq.present || p.dbias.present) pack_and_launch<Queries>(launch);
  if (p.dbias.present)
    finish_dbias(launch, launch.own<core::SharedBiasSchedule>().queries.parts,
                 Queries::kAccumOrder);
  if (p.dk.present || p.dv.present) pack_and_launch<Keys>(launch);
}

/// Completes a forward kernel's row of the table.
template <class Config>
constexpr core::Kernel shared_bias_row(core::Kernel row) {
  row.family = &core::kSharedBias;
  row.offers = core::kSharedBiasOffers;
  row.needs = core::kBias;
  row.traits = &core::kConstant<core::SharedBiasTraits{Config::kSequences}>;
  row.launch = launch_shared_bias_forward<Config>;
  return row;
}

/// The same for the backward pass, from its query side's.
template <class Queries, class Keys>
constexpr core::Kernel shared_bias_row(core::Kernel row) {
  row = shared_bias_row<Queries>(row);
  row.traits = &core::kConstant<core::SharedBiasTraits{Queries::kSequences, Keys::kSequences}>;
  row.launch = launch_shared_bias_backward<Queries, Keys>;
  row.pass = core::Pass::kBackward;
  row.key_tile = {Keys::kColumns, Keys::kRows};
  row.shared_bytes = std::max(sizeof(typename Queries::Shared), sizeof(typename Keys::Shared));
  return row;
}

}  // namespace anyattn::support

// A whole pass of the dense or the fused backward family: its attention kernels, and the small ones
// around them. `Config::launch` starts one attention kernel.
#pragma once

#include <tuple>

#include "core/families/fused_backward.h"
#include "runtime/checked.h"
#include "support/accum.h"
#include "support/copy.h"
#include "support/lse_delta.h"
#include "support/prepare_masks.h"
#include "support/row_max.h"
#include "support/sinks.h"

namespace anyattn::support {

template <class Config>
void launch_forward(const core::Launch& launch) {
  const runtime::OnDevice current(launch.device);
  clear_row_max(launch);
  prepare_masks(launch);
  Config::launch(launch);
}

/// The query side's kernel, when it also makes dbias.
template <class Config>
void launch_with_dbias(const core::Launch& launch) {
  const core::Problem& p = launch.problem;
  if (!p.dbias.accumulates && !p.sees_everything())  // some blocks may be skipped
    zero_rows(p.dbias, p.score_extents(), launch.device, launch.context);
  if (p.softcap == 0 || !p.dq.present) return Config::launch(launch);
  // dq comes through the cap's derivative and dbias does not, and a kernel holds only one dS.
  for (const core::Member other : {&core::Problem::dq, &core::Problem::dbias}) {
    core::Problem alone = p;
    alone.*other = {};
    Config::launch({alone, launch.schedule, launch.device, launch.context});
  }
}

template <class Config>
void launch_if_wanted(const core::Launch& launch) {
  const core::Problem& p = launch.problem;
  if constexpr (Config::kMakesDbias) {
    if (p.dbias.present) return launch_with_dbias<Config>(launch);
  }
  const bool ds_wanted = Config::kOfKeys ? p.dk.present : p.dq.present;
  if ((Config::kNeedsDs && ds_wanted) || (Config::kValues && p.dv.present)) Config::launch(launch);
}

template <class... Configs>
void launch_backward(const core::Launch& launch) {
  const runtime::OnDevice current(launch.device);
  using First = std::tuple_element_t<0, std::tuple<Configs...>>;
  if (First::kAddsDq) clear_dq_accum(launch);  // first, since no kernel starts early after a memset
  compute_lse_delta(launch);
  compute_dsinks(launch);
  prepare_masks(launch);
  (launch_if_wanted<Configs>(launch), ...);
  if (First::kAddsDq) finish_dq(launch, First::kAccumOrder);
}

/// Completes a forward kernel's row of the table.
template <class Config>
constexpr core::Kernel forward_row(core::Kernel row) {
  constexpr core::DenseTraits kTraits{Config::Policy::kMasked, Config::Policy::kBiased,
                                      Config::Policy::kGeneral};
  row.family = &core::kDense;
  row.offers = core::dense_offers(kTraits) | (Config::kTakesPages ? core::kPaged : 0);
  row.needs = core::dense_needs(kTraits);
  row.traits = &core::kConstant<kTraits>;
  row.launch = launch_forward<Config>;
  return row;
}

/// The same in forward mode, which always has the general policy.
template <class Config>
constexpr core::Kernel jvp_row(core::Kernel row) {
  row = forward_row<Config>(row);
  row.pass = core::Pass::kJvp;
  return row;
}

/// Completes the first kernel's row of the table. The kernels run in this order. Those of the key
/// side share a schedule, so their tiles are alike.
template <class First, class... Others>
constexpr core::Kernel backward_row(core::Kernel row) {
  using Last = std::tuple_element_t<sizeof...(Others), std::tuple<First, Others...>>;
  static_assert(((Others::kRows == Last::kRows) && ...));
  constexpr core::DenseTraits kTraits{First::Policy::kMasked, First::Policy::kBiased,
                                      First::Policy::kGeneral, First::kAddsDq,
                                      requires { requires First::kHasWriter; }};
  row.family = kTraits.adds_dq ? &core::kFusedBackward : &core::kDense;
  row.offers = kTraits.adds_dq ? core::fused_backward_offers(kTraits) : core::dense_offers(kTraits);
  row.needs = core::dense_needs(kTraits);
  row.traits = &core::kConstant<kTraits>;
  row.launch = launch_backward<First, Others...>;
  row.pass = core::Pass::kBackward;
  row.key_tile = {Last::kColumns, Last::kRows};
  if (First::kOfKeys) row.tile = row.key_tile;
  return row;
}

}  // namespace anyattn::support

#include "core/families/top_k_backward.h"
#include "hopper/top_k/backward.cuh"
#include "hopper/top_k/kernels.h"

namespace anyattn::hopper {
namespace {

template <class Config>
void launch(const core::Launch& launch) {
  const runtime::OnDevice current(launch.device);
  const typename Config::Params params(launch);
  support::compute_lse_delta(launch);
  support::compute_dsinks(launch);
  launch_grid<Config>(launch, params);
}

template <class T>
constexpr core::Kernel row() {
  core::Kernel row = table_row<TopKBackward<T>>("hopper_backward_top_k");
  row.family = &core::kTopKBackward;
  row.offers = core::kTopKBackwardOffers, row.needs = core::kIndices;
  row.pass = core::Pass::kBackward;
  row.loading = core::Loading::kVectors;
  row.traits = &core::kConstant<core::SplitKvTraits{.mla = true}>;
  row.launch = launch<TopKBackward<T>>;
  return row;
}

}  // namespace

core::KernelList top_k_backward() {
  static constexpr core::Kernel kRows[] = {row<bf16>(), row<fp16>()};
  return kRows;
}

}  // namespace anyattn::hopper

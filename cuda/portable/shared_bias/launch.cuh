// The portable shared-bias kernel, and its rows in the table. Making a row builds its kernels.
#pragma once

#include <string_view>

#include "portable/shared_bias/backward.cuh"
#include "portable/shared_bias/forward.cuh"
#include "runtime/launch.cuh"
#include "support/shared_bias_passes.h"

namespace anyattn::portable {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kCtasPerSm)
    shared_bias_kernel(const __grid_constant__ typename Config::Params p) {
  using Pass =
      std::conditional_t<Config::kForward, SharedBiasForward<Config>, SharedBiasBackward<Config>>;
  auto& shared = *reinterpret_cast<typename Config::Shared*>(isa::shared_memory());
  isa::await_earlier_kernels();
#pragma unroll 1
  for (int taken = 0;; ++taken) {
    if (threadIdx.x == 0) {
      auto place = p.scheduler.locate(blockIdx.x);
      place.bias_groups.begin += taken;
      shared.is_last = place.bias_groups.size() <= 1;
      p.scheduler.describe(shared.bias_group, place, p.problem);
    }
    __syncthreads();
    Pass(p, shared).run();
    if (Config::kResults != SharedBiasResults::kDq || shared.is_last) return;
    __syncthreads();
  }
}

/// The launch's device must be current.
template <class T, int kDim, SharedBiasResults kResults, SharedBiasShape kShape>
void SharedBias<T, kDim, kResults, kShape>::launch(const core::Launch& launch) {
  runtime::launch<shared_bias_kernel<SharedBias>>(
      {launch.device, launch.context.stream, launch.of(kSide).workers, kThreads, sizeof(Shared), 1,
       true},
      Params{launch.problem, Scheduler(launch)});
}

template <class Config>
constexpr core::Kernel shared_bias_row(std::string_view name) {
  return {.name = name,
          .dtype = attention::kDTypeOf<typename Config::T>,
          .loading = core::Loading::kVectors,
          .max_dim = Config::kDim,
          .max_value_dim = Config::kDim,
          .tile = {Config::kRows, Config::kColumns},
          .row_step = Config::kRows,
          .ctas_per_sm = Config::kCtasPerSm,
          .shared_bytes = sizeof(typename Config::Shared)};
}

template <class T, int kDim, SharedBiasShape kShape>
constexpr core::Kernel shared_bias_forward() {
  using Config = SharedBias<T, kDim, SharedBiasResults::kOut, kShape>;
  return support::shared_bias_row<Config>(shared_bias_row<Config>("portable_forward_strips"));
}

template <class T, int kDim, SharedBiasShape kQueries, SharedBiasShape kKeys>
constexpr core::Kernel shared_bias_backward() {
  using Queries = SharedBias<T, kDim, SharedBiasResults::kDq, kQueries>;
  using Keys = SharedBias<T, kDim, SharedBiasResults::kDkDv, kKeys>;
  return support::shared_bias_row<Queries, Keys>(
      shared_bias_row<Queries>("portable_backward_strips"));
}

}  // namespace anyattn::portable

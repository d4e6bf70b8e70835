// The split-KV kernel, and its rows in the table. Making a row builds its kernel.
#pragma once

#include <type_traits>

#include "core/families/split_kv.h"
#include "portable/split_kv/mainloop.cuh"
#include "runtime/launch.cuh"
#include "support/kv_splits.h"
#include "support/row_max.h"

namespace anyattn::portable {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kCtasPerSm)
    split_kv_kernel(const __grid_constant__ typename Config::Params p) {
  SplitKvCta<Config>(p,
                     *reinterpret_cast<typename SplitKvCta<Config>::Shared*>(isa::shared_memory()))
      .run();
}

template <class Config>
void launch_split_kv(const core::Launch& launch) {
  const runtime::OnDevice current(launch.device);
  support::clear_row_max(launch);
  support::schedule_splits(launch);
  runtime::launch<split_kv_kernel<Config>>(
      {launch.device, launch.context.stream, launch.schedule.queries.workers, Config::kThreads,
       shared_bytes_for<typename SplitKvCta<Config>::Shared>(), 1, true},
      typename Config::Params(launch));
  support::combine_splits(launch);
}

template <class T, class Cached, int kDim, Shape kShape, core::SplitKvTraits kTraits,
          bool kSparse = false>
constexpr core::Kernel split_kv(double speed = 1) {
  using Config =
      SplitKv<T, Cached, kDim, std::conditional_t<kTraits.mla, Mla, Decoding>, kShape, kSparse>;
  constexpr const char* kNames[4][2] = {
      {"portable_forward_decoding", "portable_forward_decoding_float8"},
      {"portable_forward_split_kv", "portable_forward_split_kv_float8"},
      {"portable_forward_latent", "portable_forward_latent_float8"},
      {"portable_forward_sparse", "portable_forward_sparse_float8"}};
  return {.family = &core::kSplitKv,
          .name = kNames[kSparse       ? 3
                         : kTraits.mla ? 2
                                       : Config::kRows > tile::kWarpRows][Config::kFloat8],
          .offers = core::split_kv_offers(Config::kFloat8),
          .needs = Config::kFloat8 ? core::kFloat8Kv : 0,
          .dtype = attention::kDTypeOf<T>,
          .float8 = Config::kFloat8 ? core::Float8::kKeysAndValues : core::Float8::kNothing,
          .loading = core::Loading::kVectors,
          .max_dim = kDim,
          .max_value_dim = Config::kResult,
          .tile = {Config::kRows, Config::kColumns},
          .row_step = Config::kRows,
          .ctas_per_sm = Config::kCtasPerSm,
          .speed = speed,
          .shared_bytes = sizeof(typename SplitKvCta<Config>::Shared),
          .traits = &core::kConstant<kTraits>,
          .launch = launch_split_kv<Config>};
}

template <class T, class Cached, int kDim, Shape kShape>
constexpr core::Kernel sparse(double speed = 1) {
  return core::as_sparse(split_kv<T, Cached, kDim, kShape, core::SplitKvTraits{}, true>(speed));
}

}  // namespace anyattn::portable

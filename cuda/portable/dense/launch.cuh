// The portable kernel, and its rows in the table. Making a row builds its kernels.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string_view>
#include <type_traits>

#include "core/families/short_sequences.h"
#include "portable/dense/backward.cuh"
#include "portable/dense/forward.cuh"
#include "portable/dense/jvp.cuh"
#include "runtime/launch.cuh"
#include "support/passes.h"
#include "support/tile_scheduler.h"

namespace anyattn::portable {

/// The kernel that stores dQ would spill on Blackwell.
template <class Config>
constexpr int kCtasInRegisters = Config::kCtasPerSm - (Config::kStoresDq && isa::kHoistsEagerly);

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, kCtasInRegisters<Config>)
    attention_kernel(const __grid_constant__ typename Config::Params p) {
  isa::await_earlier_kernels();
  if (!p.scheduler.has(blockIdx.x, p.problem)) return;
  using Pass = std::conditional_t<
      Config::kJvp, JvpCta<Config>,
      std::conditional_t<Config::kForward, ForwardCta<Config>, BackwardCta<Config>>>;
  Pass(p, *reinterpret_cast<Shared<Config>*>(isa::shared_memory())).run();
}

/// The launch's device must be current.
template <class Element, int kHeadDim, class Results, Shape kShape, Scoring kScoring>
void KernelConfig<Element, kHeadDim, Results, kShape, kScoring>::launch(
    const core::Launch& launch) {
  const core::Problem& p = launch.problem;
  // A kernel that makes only dbias needs one layer.
  const int width = !kNeedsDs ? p.value_dim : kOfKeys || p.dq.present ? p.dim : 1;
  support::prepare_scheduler(launch, kSide, kRows);
  runtime::launch<attention_kernel<KernelConfig>>(
      {launch.device, launch.context.stream, launch.of(kSide).workers, kThreads,
       shared_bytes_for<Shared<KernelConfig>>(), core::ceil_div(width, kResult), true},
      Params(launch));
}

/// The build fills in the target.
template <class Config>
constexpr core::Kernel table_row(std::string_view name, double speed) {
  return {.name = name,
          .dtype = attention::kDTypeOf<typename Config::T>,
          .loading = core::Loading::kVectors,
          .max_dim = Config::kDim,
          .max_value_dim = std::min(Config::kDim, core::kWidestGpuValues),
          .tile = {Config::kRows, Config::kColumns},
          .row_step = Config::kRows,
          .ctas_per_sm = Config::kCtasPerSm,
          .speed = speed,
          .shared_bytes = sizeof(Shared<Config>)};
}

template <class T, Scoring kScoring, int kDim, Shape kShape>
constexpr core::Kernel forward(double speed = 1) {
  using Config = KernelConfig<T, kDim, Attending, kShape, kScoring>;
  return support::forward_row<Config>(
      table_row<Config>(Config::kGeneral ? "portable_forward_general" : "portable_forward", speed));
}

template <class T, int kDim, Shape kShape>
constexpr core::Kernel jvp() {
  using Config = KernelConfig<T, kDim, Tangents, kShape, attention::kGeneral>;
  return support::jvp_row<Config>(table_row<Config>("portable_jvp", 1));
}

using attention::Gradients;

template <class T, int kDim, Gradients kGradients, Shape kShape, Scoring kScoring>
using Backward = KernelConfig<T, kDim, attention::Computing<kGradients>, kShape, kScoring>;

template <class First, class... Others>
constexpr core::Kernel row_of_kernels(std::string_view name, double speed) {
  core::Kernel row = support::backward_row<First, Others...>(table_row<First>(name, speed));
  row.shared_bytes = std::max({sizeof(Shared<First>), sizeof(Shared<Others>)...});
  return row;
}

template <class T, Scoring kScoring, int kDim, Shape kShape>
constexpr core::Kernel fused_backward(double speed = 1) {
  return row_of_kernels<Backward<T, kDim, Gradients::kQKV, kShape, kScoring>>(
      kScoring == attention::kPlain ? "portable_backward_atomic"
                                    : "portable_backward_atomic_general",
      speed);
}

/// The shapes are those for dQ, for dK, and for dV if it has a kernel of its own.
template <class T, int kDim, Shape kQ, Shape kK, Shape... kV>
constexpr core::Kernel split_backward(double speed = 1) {
  constexpr Scoring kScoring = attention::kGeneral;
  constexpr Gradients kWithK = sizeof...(kV) == 0 ? Gradients::kKV : Gradients::kK;
  return row_of_kernels<Backward<T, kDim, Gradients::kQ, kQ, kScoring>,
                        Backward<T, kDim, kWithK, kK, kScoring>,
                        Backward<T, kDim, Gradients::kV, kV, kScoring>...>(
      "portable_backward_general", speed);
}

constexpr core::Kernel for_short_sequences(core::Kernel row, std::string_view name) {
  row.family = &core::kShortSequences, row.offers = core::kShortSequencesOffers, row.name = name;
  return row;
}

template <class T, int kDim, Shape kShape>
constexpr core::Kernel short_forward() {
  return for_short_sequences(forward<T, attention::kPlain, kDim, kShape>(),
                             "portable_forward_short");
}

template <class T, int kDim, Shape kShape>
constexpr core::Kernel short_backward() {
  return for_short_sequences(
      row_of_kernels<Backward<T, kDim, Gradients::kQ, kShape, attention::kPlain>,
                     Backward<T, kDim, Gradients::kKV, kShape, attention::kPlain>>("", 1),
      "portable_backward_short");
}

template <class T, int kDim, Shape kShape>
constexpr core::Kernel whole_backward() {
  core::Kernel row =
      row_of_kernels<KernelConfig<T, kDim, WholeSequences, kShape, attention::kPlain>>(
          "portable_backward_short_fused", 1);
  row.family = &core::kWholeSequences, row.offers = core::kWholeSequencesOffers;
  return row;
}

}  // namespace anyattn::portable

// Compiled once per instruction set, which ANYATTN_ISA, ANYATTN_TARGET and ANYATTN_LIST name.
#include "cpu/kernels.h"

#include "core/families/cpu.h"
#include "cpu/backward.h"
#include "cpu/forward.h"
#include "cpu/logit_gradients.h"
#include "cpu/scratch.h"

#ifndef ANYATTN_USES_AMX
#include "cpu/jvp.h"
#endif

namespace anyattn::cpu {
namespace ANYATTN_ISA {
namespace {

using core::DType;

constexpr core::Target kTarget = core::ANYATTN_TARGET;

// AMX sums keys in runs that start where a panel's keys do, so a row depends on its neighbours.
constexpr core::Features kOffers = core::kCpuOffers | (kRoundsFactors ? 0 : core::kBatchInvariant);

template <DType kType>
using RealFor = std::conditional_t<kType == DType::kFloat64, double, float>;

/// Builds a Worker, which takes its matrices from an arena, in the thread's scratch, and runs it.
template <class Worker, class AnyTask>
void run_in_scratch(const AnyTask& task) {
  Arena sizing(nullptr);
  const Worker sized(task, sizing);
  Arena arena(thread_scratch(sizing.used()));
  [[maybe_unused]] const ProductSession session;
  Worker(task, arena).run();
}

template <class Real, bool kFewRows>
void launch_forward(const core::Launch& launch) {
  run_tasks(launch, run_in_scratch<Forward<Real, kFewRows>>);
}

template <class Real>
void launch_backward(const core::Launch& launch) {
  run_tasks(launch, run_in_scratch<Backward<Real>>);
  run_owned_tasks(launch, launch.problem.dbias, run_in_scratch<BiasGradient<Real>>);
  run_owned_tasks(launch, launch.problem.dsinks, run_in_scratch<SinkGradient<Real>>);
}

constexpr core::CpuTraits kNoRival;

template <DType kType>
constexpr core::Kernel row(std::string_view name, Tile tile, void (*launch)(const core::Launch&)) {
  return {.family = &core::kCpu,
          .name = name,
          .offers = kOffers,
          .target = kTarget,
          .dtype = kType,
          .tile = tile,
          .traits = &kNoRival,
          .launch = launch};
}

template <DType kType>
constexpr core::Kernel backward_row() {
  core::Kernel kernel =
      row<kType>("cpu_backward", {256, kBlockKeys}, launch_backward<RealFor<kType>>);
  kernel.pass = core::Pass::kBackward;
  kernel.key_tile = {256, 4 * kBlockKeys};
  return kernel;
}

template <DType kType>
constexpr core::Kernel forward_row(int rows, double speed) {
  using Real = RealFor<kType>;
  core::Kernel kernel = row<kType>("cpu_forward", {rows, kBlockKeys}, launch_forward<Real, false>);
  kernel.row_step = kLanes<Real>;
  kernel.speed = speed;
  return kernel;
}

// NOLINTBEGIN(modernize-avoid-c-style-cast): it takes a template argument for one
template <DType kType>
constexpr core::Kernel kTallestRow = forward_row<kType>(512, 1);
template <DType kType>
constexpr core::CpuTraits kRivalsTallest{.rival = &kTallestRow<kType>};
// NOLINTEND(modernize-avoid-c-style-cast)

template <DType kType>
constexpr core::Kernel decode_row(double speed) {
  using Real = RealFor<kType>;
  core::Kernel kernel =
      row<kType>("cpu_decode", {kLanes<Real>, kBlockKeys}, launch_forward<Real, true>);
  kernel.speed = speed;
  kernel.traits = &kRivalsTallest<kType>;
  return kernel;
}

// Tall tiles convert K and V less often; short ones keep many threads busy.
#define ANYATTN_ROWS(type)                                                     \
  kTallestRow<type>, forward_row<type>(256, 0.95), forward_row<type>(64, 0.8), \
      decode_row<type>(kFewRowsSpeed), backward_row<type>()

#ifdef ANYATTN_USES_AMX
constexpr double kFewRowsSpeed = 0.15;  // it does not use AMX
constexpr core::Kernel kKernels[] = {ANYATTN_ROWS(DType::kBFloat16)};
#else
template <class Real>
void launch_jvp(const core::Launch& launch) {
  run_tasks(launch, run_in_scratch<Jvp<Real>>);
}

template <DType kType>
constexpr core::Kernel jvp_row() {
  core::Kernel kernel = row<kType>("cpu_jvp", {256, kBlockKeys}, launch_jvp<RealFor<kType>>);
  kernel.pass = core::Pass::kJvp;
  return kernel;
}

constexpr double kFewRowsSpeed = 0.3;
constexpr core::Kernel kKernels[] = {ANYATTN_ROWS(DType::kFloat32),  jvp_row<DType::kFloat32>(),
                                     ANYATTN_ROWS(DType::kBFloat16), jvp_row<DType::kBFloat16>(),
                                     ANYATTN_ROWS(DType::kFloat16),  jvp_row<DType::kFloat16>(),
                                     ANYATTN_ROWS(DType::kFloat64),  jvp_row<DType::kFloat64>()};
#endif

}  // namespace
}  // namespace ANYATTN_ISA

// constinit: no code built for this instruction set may run before it is known to be present.
constinit const core::KernelList ANYATTN_LIST = ANYATTN_ISA::kKernels;

}  // namespace anyattn::cpu

// Hopper's forward kernels, and how they are launched. Listing a row builds its kernel.
#pragma once

#include "hopper/forward.cuh"
#include "portable/copy.h"
#include "runtime/launch.cuh"
#include "runtime/tensor_map.h"

namespace anyattn::hopper {

template <class Config>
void launch_forward(const core::Launch& launch) {
  const core::Problem& p = launch.problem;
  const runtime::OnDevice current(launch.device);
  const bool out_is_mapped = p.out.dtype == p.q.dtype && p.out.fits_tensor_map(p.value_dim) &&
                             p.value_dim % 8 == 0;  // TMA writes whole 16-byte chunks
  const ForwardParams<Config> params{
      .q = runtime::tensor_map<typename Config::QTile>(p.q, p.q_extents()),
      .k = runtime::tensor_map<typename Config::KTile>(p.k, p.k_extents()),
      .v = runtime::tensor_map<typename Config::VTile>(p.v, p.v_extents()),
      .out = out_is_mapped
                 ? runtime::tensor_map<typename Config::Outbox::Panel>(p.out, p.out_extents())
                 : CUtensorMap{},
      .out_is_mapped = out_is_mapped,
      .problem = p,
      .queue = attention::WorkQueue<Config::kQueries>(launch),
      .scale = attention::Scale::of(p.scale),
      .group_size = static_cast<uint32_t>(p.group_size())};
  if (launch.schedule.queued)
    runtime::zero(params.queue.counter(), sizeof(uint32_t), launch.context.stream);
  runtime::launch<forward<Config>>({launch.device, launch.context.stream, launch.schedule.workers,
                                    Config::Registers::kThreads, sizeof(ForwardShared<Config>)},
                                   params);
}

template <class T, ForwardShape kShape>
constexpr core::Kernel forward_row(double speed = 1) {
  using Config = ForwardConfig<T, kShape>;
  static_assert(sizeof(ForwardShared<Config>) <= core::kHopperSharedBytes);
  return {.family = "hopper_forward",
          .target = core::kHopper,
          .dtype = std::is_same_v<T, bf16> ? core::DType::kBFloat16 : core::DType::kFloat16,
          .max_dim = kShape.dim,
          .max_value_dim = kShape.value_dim,
          .tile = {Config::kQueries, Config::kKeys},
          .row_step = tile::kGroupRows,
          .speed = speed,
          .shared_bytes = sizeof(ForwardShared<Config>),
          .launch = launch_forward<Config>,
          .copy = portable::copy_rows};
}

// A warp alone cannot keep the exponential unit busy, so small heads, where that unit is the
// limit, get more warpgroups. The speeds were measured on long unmasked sequences.
// clang-format off
template <class T>
constexpr core::Kernel kForwardKernels[] = {
    //                            D   Dv groups keys stages  Q out  Q in registers
    forward_row<T, ForwardShape{ 32,  32,     3, 128,     4, 2,  1, true }>(),
    forward_row<T, ForwardShape{ 32,  32,     4,  64,     4, 2,  1, true }>(0.95),
    forward_row<T, ForwardShape{ 64,  64,     3, 128,     4, 2,  1, false}>(),
    forward_row<T, ForwardShape{ 64,  64,     4,  64,     4, 2,  1, false}>(0.98),
    forward_row<T, ForwardShape{ 64,  64,     2, 128,     4, 2,  1, true }>(0.80),
    forward_row<T, ForwardShape{ 80,  80,     3,  96,     2, 2,  1, false}>(),
    forward_row<T, ForwardShape{ 96,  96,     3,  96,     2, 2,  1, false}>(),
    forward_row<T, ForwardShape{ 96,  96,     2, 128,     2, 1,  2, true }>(0.92),
    forward_row<T, ForwardShape{128, 128,     2, 128,     2, 1,  2, true }>(),
    forward_row<T, ForwardShape{192, 128,     2,  96,     2, 1,  2, true }>(),
    forward_row<T, ForwardShape{160, 160,     2,  96,     2, 1,  2, false}>(),
    forward_row<T, ForwardShape{192, 192,     2,  96,     2, 1,  2, false}>(),
    forward_row<T, ForwardShape{256, 256,     2,  64,     2, 1,  2, false}>(),
};
// clang-format on

}  // namespace anyattn::hopper

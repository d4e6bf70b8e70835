// What the forward and backward kernels have in common: a persistent block in which one loader
// thread feeds some math warpgroups, each with 64 of a tile's rows. One thread does all the
// loading: more of them, waiting on mbarriers, slow the math warps down. A Config may also have a
// second thread `deal` the loader its work.
#pragma once

#include <cstddef>
#include <type_traits>

#include "attention/policy.cuh"
#include "attention/queue.cuh"
#include "attention/store.cuh"
#include "portable/helpers/queue.h"
#include "runtime/launch.cuh"
#include "runtime/tensor_map.h"
#include "tile/outbox.cuh"
#include "tile/ring.cuh"
#include "tile/warpgroup.cuh"

namespace anyattn::hopper {

using attention::PolicyFor;
using attention::Scoring;
using core::Span;
using enum Scoring;

inline constexpr int kWorkStages = 4;

/// The loader announces a piece of work, which the policy may yet find empty.
template <class Policy>
ANYATTN_DEVICE const auto& push_work(tile::Ring<typename Policy::Work, kWorkStages>& works,
                                     const attention::Work& work, const core::Problem& problem) {
  return works.push_written([&](typename Policy::Work& slot) {
    static_cast<attention::Work&>(slot) = work;
    Policy::complete(slot, problem);
  });
}

/// The blocks that a warpgroup attends to, and how many the loader sends before and after them.
struct Share {
  Span blocks;
  int before, after;
};

template <class Config>
ANYATTN_DEVICE Share share_of(const typename Config::Policy::Work& work, int group,
                              const core::Problem& problem) {
  using Policy = typename Config::Policy;
  const attention::Blocks<Config::kColumns> blocks{work.columns};
  Span seen = work.band.seen_by_any(work.share(group, tile::kGroupRows));
  if (Policy::kGeneral) seen = seen & work.columns;
  const int count = ptx::uniform(blocks.count());
  if (ptx::uniform(seen.empty())) {
    int sent = 0;
    for (int block = count - 1; block >= 0; block -= 1 + Policy::gap_below(block, work, problem))
      ++sent;
    return {{}, ptx::uniform(sent), 0};
  }
  const Span mine =
      Policy::has_gaps(problem) ? Span{0, count} : attention::uniform(blocks.touching(seen));
  return {mine, count - mine.end, mine.begin};
}

template <class Config>
__global__ void __launch_bounds__(Config::Registers::kThreads, 1)
    sweep(const __grid_constant__ typename Config::Params p) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Config::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.init();
    ptx::expose_to_async_units();
  }
  __syncthreads();

  const int warp = ptx::warp_index();
  if (warp >= Config::kMathWarps) {
    ptx::shrink_registers<Config::Registers::kLoader>();
    if constexpr (requires { Config::deal(p, shared); }) {
      if (warp == Config::kMathWarps + 1) ptx::run_alone([&] { Config::deal(p, shared); });
    }
    if (warp == Config::kMathWarps) ptx::run_alone([&] { Config::load(p, shared); });
  } else {
    ptx::grow_registers<Config::Registers::kMath>();
    Config::compute(p, shared, warp);
  }
}

/// The launch's device must be current.
template <class Config>
void launch_sweep(const core::Launch& launch) {
  constexpr size_t kSharedBytes = sizeof(typename Config::Shared);
  static_assert(kSharedBytes <= core::kHopperSharedBytes);
  const typename Config::Params params(launch);
  portable::prepare_queue(launch, Config::kSide, Config::kRows);
  runtime::launch<sweep<Config>>(
      {launch.device, launch.context.stream, launch.of(Config::kSide).workers,
       Config::Registers::kThreads, kSharedBytes},
      params);
}

/// A tensor of results. It goes through an outbox if TMA can write it, and else from registers.
template <class T, class Outbox>
struct Destination {
  tile::MappedTensor mapped{};
  bool is_mapped;

  Destination(const core::Operand& tensor, int columns)
      : is_mapped(Outbox::kExists && size_of(tensor.dtype) == sizeof(T) &&
                  tensor.fits_tensor_map(columns) &&
                  columns % 8 == 0) {  // TMA writes whole 16-byte chunks
    if (is_mapped)
      mapped = runtime::tensor_map<typename Outbox::Panel>(tensor, {.column = columns});
  }

  /// A float32 tensor is overwritten in the forward pass, and added to in the backward.
  template <core::Pass kPass, int kColumns>
  ANYATTN_DEVICE void store(const tile::Accumulator<kColumns>& values, const core::Operand& tensor,
                            int columns, const tile::Corner& at, Outbox& outbox) const {
    if constexpr (Outbox::kExists) {
      if (is_mapped) return outbox.send(values, mapped, at);
    }
    const attention::Rows rows{tensor, at};
    if (tensor.dtype != core::DType::kFloat32) {
      rows.store<T>(values, columns);
    } else if (kPass == core::Pass::kForward) {
      rows.store<float>(values, columns);
    } else {
      rows.add(values, columns);
    }
  }
};

/// The row of the kernel table that a pass's first kernel gives.
template <class Config>
constexpr core::Kernel table_row(std::string_view family, void (*launch)(const core::Launch&)) {
  return {.family = family,
          .target = core::kHopper,
          .dtype = attention::kDTypeOf<typename Config::T>,
          .max_dim = Config::kDim,
          .max_value_dim = Config::kValueDim,
          .tile = {Config::kRows, Config::kColumns},
          .row_step = tile::kGroupRows,
          .shared_bytes = sizeof(typename Config::Shared),
          .loading = core::Loading::kTensorMaps,
          .general = Config::kGeneralScores,
          .launch = launch};
}

}  // namespace anyattn::hopper

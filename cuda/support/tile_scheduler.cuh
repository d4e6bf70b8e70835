// The kernels behind support/tile_scheduler.h. Only support/kernels.cu includes this.
#pragma once

#include <cstdint>

#include "runtime/launch.cuh"
#include "support/tile_scheduler.h"

namespace anyattn::support {
namespace {

constexpr int kListingThreads = 1024;
constexpr int kClasses = 33;  // of length: one for each count of leading zeros

/// A counting sort by class. The order within a class varies from run to run, which no result
/// depends on. Offsets that overlap could make more tiles than `capacity`; those are dropped.
__global__ void __launch_bounds__(kListingThreads)
    list_tiles(const __grid_constant__ core::Problem p, core::Side side, int rows,
               uint32_t capacity, core::SchedulerHeader* header) {
  __shared__ uint32_t cursors[kClasses];  // in 64 bits, each addition would be a contended loop
  __shared__ bool overflows;
  const auto for_each_sequence = [&](auto visit) {
    const core::Side other =
        side == core::Side::kQueries ? core::Side::kKeys : core::Side::kQueries;
    for (int64_t i = threadIdx.x; i < p.owners(side).inner; i += kListingThreads) {
      const int columns = p.has({0, i}) ? p.token_range(other, {0, i}).size : 0;
      visit(static_cast<uint32_t>(i), core::ceil_div(p.token_range(side, {0, i}).size, rows),
            cursors[__clz(columns)]);
    }
  };

  if (threadIdx.x < kClasses) cursors[threadIdx.x] = 0;
  if (threadIdx.x == 0) overflows = false;
  __syncthreads();
  for_each_sequence([&](uint32_t, uint32_t tiles, uint32_t& cursor) {
    if (atomicAdd(&cursor, tiles) > UINT32_MAX - tiles) overflows = true;
  });
  __syncthreads();
  if (threadIdx.x == 0) {
    uint64_t total = 0;
    for (uint32_t& cursor : cursors) total += cursor, cursor = total - cursor;
    if (overflows || total > UINT32_MAX) total = 0;
    *header = {0, static_cast<uint32_t>(total < capacity ? total : capacity)};
  }
  __syncthreads();
  auto* table = reinterpret_cast<core::TileListEntry*>(header + 1);
  for_each_sequence([&](uint32_t sequence, uint32_t tiles, uint32_t& cursor) {
    const uint64_t first = atomicAdd(&cursor, tiles);
    for (uint64_t i = first; i < first + tiles && i < capacity; ++i) {
      table[i] = {sequence, static_cast<uint32_t>(first)};
    }
  });
}

/// Unlike a memset, this lets the attention kernel start up meanwhile.
__global__ void reset_scheduler(core::SchedulerHeader* header) {
  isa::admit_next_kernel();
  isa::await_earlier_kernels();
  *header = {};
}

}  // namespace

void prepare_scheduler(const core::Launch& launch, core::Side side, int rows) {
  auto* header = launch.at(launch.schedule.scheduler);
  if (launch.problem.varlen(side)) {
    runtime::launch<list_tiles>({launch.device, launch.context.stream, 1, kListingThreads},
                                launch.problem, side, rows,
                                static_cast<uint32_t>(launch.of(side).table_entries), header);
  } else if (launch.of(side).dynamic) {
    runtime::launch<reset_scheduler>({.device = launch.device,
                                      .stream = launch.context.stream,
                                      .ctas = 1,
                                      .threads = 1,
                                      .early = true},
                                     header);
  }
}

}  // namespace anyattn::support

#include <algorithm>
#include <cstdint>

#include "portable/copy.h"
#include "runtime/launch.cuh"

namespace anyattn::portable {
namespace {

constexpr int kThreads = 256;
constexpr int kChunk = 8;  // the elements that a thread writes at once

/// Takes the lowest digit, in base `extent`, off `index`.
template <class Index>
__device__ int64_t take(Index& index, int64_t extent) {
  const Index digit = index % static_cast<Index>(extent);
  index /= static_cast<Index>(extent);
  return digit;
}

/// Index is 32 bits wide where that is enough: the divisions are most of the work.
template <class Index>
__global__ void __launch_bounds__(kThreads) copy_chunks(const core::Copy copy, int64_t chunks) {
  const core::Extents& extents = copy.extents;
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t chunk = int64_t{blockIdx.x} * kThreads + threadIdx.x; chunk < chunks;
       chunk += step) {
    auto index = static_cast<Index>(chunk);
    const int64_t column = kChunk * take(index, core::ceil_div<int64_t>(extents.column, kChunk));
    const int64_t head = take(index, extents.head), token = take(index, extents.token);
    const int64_t inner = take(index, extents.batch.inner);
    const core::Batch batch{static_cast<int64_t>(index), inner};

    const auto* from = copy.from.row_of<const uint16_t>(batch, token, head);
    uint32_t pairs[kChunk / 2] = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (column + i >= extents.column) break;
      pairs[i / 2] |= uint32_t{from[(column + i) * copy.from.strides.column]} << i % 2 * 16;
    }
    auto* to = reinterpret_cast<uint4*>(copy.to.row_of<uint16_t>(batch, token, head));
    to[column / kChunk] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}

}  // namespace

void copy_rows(const core::Copy& copy, int device, const Context& context) {
  const core::Extents& extents = copy.extents;
  const int64_t chunks = extents.batch.outer * extents.batch.inner * extents.token * extents.head *
                         core::ceil_div<int64_t>(extents.column, kChunk);
  const int64_t blocks = std::min<int64_t>(core::ceil_div<int64_t>(chunks, kThreads), 1 << 20);
  const runtime::OnDevice current(device);
  const runtime::Grid grid{device, context.stream, static_cast<int>(blocks), kThreads};
  if (chunks <= UINT32_MAX) {
    runtime::launch<copy_chunks<uint32_t>>(grid, copy, chunks);
  } else {
    runtime::launch<copy_chunks<uint64_t>>(grid, copy, chunks);
  }
}

}  // namespace anyattn::portable

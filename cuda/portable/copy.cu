#include <cstdint>

#include "portable/chunks.cuh"
#include "portable/copy.h"
#include "ptx/math.cuh"

namespace anyattn::portable {
namespace {

struct Gather {
  core::Copy copy;

  __device__ void operator()(const Chunk& at) const {
    const auto* from = copy.from.row_of<const uint16_t>(at.batch, at.token, at.head);
    uint32_t pairs[kChunk / 2] = {};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (at.column + i >= copy.extents.column) break;
      pairs[i / 2] |= uint32_t{from[(at.column + i) * copy.from.strides.column]} << i % 2 * 16;
    }
    auto* to = copy.to.row_of<uint16_t>(at.batch, at.token, at.head) + at.column;
    *reinterpret_cast<uint4*>(to) = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

template <class T>
struct SumAndRound {
  core::Copy copy;
  bool dense = copy.from.fits_tensor_map(copy.extents.column) &&
               copy.to.fits_tensor_map(copy.extents.column);

  __device__ void operator()(const Chunk& at) const {
    const int64_t count = copy.extents.column - at.column;
    float sums[kChunk] = {};
    for (int64_t part = 0; part < copy.parts; ++part) {
      const auto* from =
          copy.from.row_of<const float>(at.batch, at.token, at.head * copy.parts + part);
      if (dense && count >= kChunk) {
        const auto terms = *reinterpret_cast<const Elements<float>*>(from + at.column);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) sums[i] += terms.values[i];
        continue;
      }
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (i < count) sums[i] += from[(at.column + i) * copy.from.strides.column];
      }
    }
    Elements<T> rounded;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) rounded.values[i] = sums[i];
    store_chunk(rounded, copy.to, at, copy.extents.column, dense);
  }
};

}  // namespace

void copy_rows(const core::Copy& copy, int device, const Context& context) {
  const runtime::OnDevice current(device);
  if (copy.from.dtype == copy.to.dtype) {
    for_each_chunk(copy.extents, device, context, Gather{copy});
  } else if (copy.to.dtype == core::DType::kBFloat16) {
    for_each_chunk(copy.extents, device, context, SumAndRound<bf16>{copy});
  } else {
    for_each_chunk(copy.extents, device, context, SumAndRound<fp16>{copy});
  }
}

}  // namespace anyattn::portable

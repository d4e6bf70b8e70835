// Writing a warp's rows from registers to a tensor of any layout.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "tile/registers.cuh"

namespace anyattn::attention {

/// Up to 16 tokens of one head.
struct Rows {
  const core::Operand& tensor;
  core::Batch batch;
  core::Span tokens;
  int32_t head;

  /// Writes the first `columns` of each row. The tensor holds T or float.
  template <class T, int kColumns>
  ANYATTN_DEVICE void store(const tile::Accumulator<kColumns>& values, int columns) const {
    if (tensor.dtype == core::DType::kFloat32) return store_as<float>(values, columns);
    store_as<T>(values, columns);
  }

  /// Writes one float a row.
  ANYATTN_DEVICE void store(tile::PerRow values) const {
    const int half = tile::quad_lane();
    if (half < tile::kHalves && has(half)) *start<float>(half) = half == 0 ? values[0] : values[1];
  }

 private:
  ANYATTN_DEVICE bool has(int half) const { return tile::row_of(half) < tokens.end - tokens.begin; }

  template <class Element>
  ANYATTN_DEVICE Element* start(int half) const {
    return tensor.row_of<Element>(batch, int64_t{tokens.begin} + tile::row_of(half), head);
  }

  template <class Element, int kColumns>
  ANYATTN_DEVICE void store_as(const tile::Accumulator<kColumns>& values, int columns) const {
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const int count = has(half) ? tile::elements_before(columns) : 0;
      Element* to = start<Element>(half) + tile::column_of(0) * tensor.strides.column;
#pragma unroll
      for (int n = 0; n < values.kPerRow; ++n) {
        if (n < count) *to = static_cast<Element>(values.at(half, n));
        to += (n % 2 == 0 ? 1 : 7) * tensor.strides.column;
      }
    }
  }
};

}  // namespace anyattn::attention

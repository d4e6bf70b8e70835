// Writing a warp's rows from registers to a tensor of any layout, and reading them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/problem/operand.h"
#include "tile/coord.h"
#include "tile/registers.cuh"

namespace anyattn::attention {

ANYATTN_DEVICE int64_t offset_of_row(const core::Operand& tensor, const tile::TileCoord& at,
                                     int row) {
  return tensor.offset(at.batch, int64_t{at.token} + row, at.head);
}

/// Up to 16 rows. `Where` has their number, `rows`, and an `offset_of_row`.
template <class Where>
struct RowsAt {
  const core::Operand& tensor;
  Where at;
  int first_column = 0;  ///< Even

  /// Writes, or adds, to a tensor of T or float32.
  template <class T, int kColumns>
  ANYATTN_DEVICE void put(const tile::Accumulator<kColumns>& values, int columns) const {
    tensor.accumulates ? add(values, columns) : write<T>(values, columns);
  }

  template <class T, int kColumns>
  ANYATTN_DEVICE void write(const tile::Accumulator<kColumns>& values, int columns) const {
    if (sizeof(T) == sizeof(float) || tensor.dtype == core::DType::kFloat32) {
      store<float>(values, columns);
    } else {
      store<T>(values, columns);
    }
  }

  /// Writes the first `columns` of each row. The tensor holds T.
  template <class T, int kColumns>
  ANYATTN_DEVICE void store(const tile::Accumulator<kColumns>& values, int columns) const {
    using Pair = std::conditional_t<sizeof(T) == 2, uint32_t, float2>;
    const core::Strides& s = tensor.strides;
    const int64_t steps = s.batch.outer | s.batch.inner | s.token | s.head | columns;
    if (s.column == 1 && steps % 2 == 0 &&
        reinterpret_cast<uintptr_t>(tensor.data) % sizeof(Pair) == 0) {
      for_each_pair<T>(values, columns, [](T* to, float first, float second) {
        if constexpr (sizeof(T) == 2) {
          *reinterpret_cast<Pair*>(to) = isa::pack<T>(first, second);
        } else {
          *reinterpret_cast<Pair*>(to) = {first, second};
        }
      });
      return;
    }
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const int count = count_in(half, columns);
      T* to = start<T>(half) + tile::column_of(0) * s.column;
#pragma unroll
      for (int n = 0; n < values.kPerRow; ++n) {
        if (n < count) *to = static_cast<T>(values.at(half, n));
        to += (tile::across(n + 1) - tile::across(n)) * s.column;
      }
    }
  }

  /// Calls use(element, half, n) for the first `columns` of each row. The tensor holds T.
  template <class T, int kColumns, class Use>
  ANYATTN_DEVICE void read(int columns, Use use) const {
    const int64_t stride = tensor.strides.column;
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const int count = count_in(half, columns);
      const T* from = start<T>(half) + tile::column_of(0) * stride;
#pragma unroll
      for (int n = 0; n < kColumns / 4; ++n) {
        use(n < count ? static_cast<float>(*from) : 0, half, n);
        from += (tile::across(n + 1) - tile::across(n)) * stride;
      }
    }
  }

  /// Adds to float32 rows that are aligned and padded.
  template <int kColumns>
  ANYATTN_DEVICE void add(const tile::Accumulator<kColumns>& values, int columns) const {
    for_each_pair<float>(values, columns, [](float* to, float first, float second) {
      isa::add_to_global(to, first, second);
    });
  }

  /// Overwrites such rows.
  template <int kColumns>
  ANYATTN_DEVICE void set(const tile::Accumulator<kColumns>& values, int columns) const {
    for_each_pair<float>(values, columns, [](float* to, float first, float second) {
      *reinterpret_cast<float2*>(to) = {first, second};
    });
  }

  /// Writes one float a row.
  ANYATTN_DEVICE void store(tile::PerRow values) const {
    const int half = tile::quad_lane();
    if (half < tile::kHalves && has(half))
      *start<float>(half) = half == 0 ? values.front() : values.back();
  }

  /// The same for tokens of one head, from one lane of each quad.
  ANYATTN_DEVICE void store_both(tile::PerRow values) const {
    float* first = start<float>(0);
    if (has(0)) *first = values[0];
    if constexpr (tile::kHalves > 1) {
      if (has(1)) first[tile::down(1) * tensor.strides.token] = values[1];
    }
  }

 private:
  ANYATTN_DEVICE bool has(int half) const { return tile::row_of(half) < at.rows; }
  ANYATTN_DEVICE int count_in(int half, int columns) const {
    return has(half) ? tile::elements_before(columns) : 0;
  }

  template <class Element>
  ANYATTN_DEVICE Element* start(int half) const {
    return reinterpret_cast<Element*>(tensor.data) + offset_of_row(tensor, at, tile::row_of(half)) +
           first_column * tensor.strides.column;
  }

  template <class Element, int kColumns, class Write>
  ANYATTN_DEVICE void for_each_pair(const tile::Accumulator<kColumns>& values, int columns,
                                    Write write) const {
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const int count = count_in(half, columns);
      Element* row = start<Element>(half) + tile::column_of(0);
#pragma unroll
      for (int n = 0; n < values.kPerRow; n += 2) {
        if (n < count) write(row + tile::across(n), values.at(half, n), values.at(half, n + 1));
      }
    }
  }
};

/// Tokens of one head.
using Rows = RowsAt<tile::TileCoord>;

}  // namespace anyattn::attention

// A warp's rows between registers and global memory, 16 bytes a lane. In pairs, as they lie in the
// registers, they would make four times as many requests, while the tensor cores wait.
#pragma once

#include <array>
#include <cstdint>

#include "attention/store.cuh"

namespace anyattn::hopper {

/// Stores the first `columns` of each row. The tensor holds T, and `is_vectorized`.
template <class T, class Where, int kColumns>
ANYATTN_DEVICE void store_vectors(const attention::RowsAt<Where>& rows,
                                  const tile::Accumulator<kColumns>& values, int columns) {
  using attention::offset_of_row;
  const int first = 8 * ptx::quad_lane();
#pragma unroll
  for (int half = 0; half < tile::kHalves; ++half) {
    const int row = tile::row_of(half), end = row < rows.at.rows ? columns - first : 0;
    T* to = ptx::in_global(reinterpret_cast<T*>(rows.tensor.data)) + rows.first_column + first +
            offset_of_row(rows.tensor, rows.at, row);
#pragma unroll
    for (int column = 0; column < kColumns; column += 32) {
      uint32_t words[4];
#pragma unroll
      for (int i = 0, n = column / 4; i < 4; ++i, n += 2)
        words[i] = ptx::pack<T>(values.at(half, n), values.at(half, n + 1));
      ptx::transpose_in_quad(words);
      if (column < end)
        *reinterpret_cast<uint4*>(to + column) = {words[0], words[1], words[2], words[3]};
    }
  }
}

/// Loads the first `columns` of each row, and zeroes the rest. `start_of(half)` gives where a row
/// starts. Rows are whole, aligned vectors.
template <class T, int kColumns, class StartOf>
ANYATTN_DEVICE void load_vectors(tile::Fragment<T, kColumns>& to, int columns, StartOf start_of) {
  const int first = 8 * ptx::quad_lane();
  uint4 vectors[tile::kHalves][kColumns / 32];
#pragma unroll
  for (int half = 0; half < tile::kHalves; ++half) {
    const auto* from = reinterpret_cast<const uint4*>(ptx::in_global(start_of(half)) + first);
#pragma unroll
    for (int i = 0; i < kColumns / 32; ++i)
      vectors[half][i] = first + 32 * i < columns ? from[4 * i] : uint4{};
  }
#pragma unroll
  for (int half = 0; half < tile::kHalves; ++half) {
#pragma unroll
    for (int i = 0; i < kColumns / 32; ++i) {
      const uint4 x = vectors[half][i];
      uint32_t words[] = {x.x, x.y, x.z, x.w};
      ptx::transpose_in_quad(words);
#pragma unroll
      for (int j = 0; j < 4; ++j) to.values[tile::pair_of(half, 8 * i + 2 * j)] = words[j];
    }
  }
}

/// Zeroes what `load_vectors` took from beyond a row that ends within a vector.
template <class T, int kColumns>
ANYATTN_DEVICE void clear_from(tile::Fragment<T, kColumns>& rows, int column) {
  const int count = tile::elements_before(max(column, 0));
#pragma unroll
  for (int n = 0; n < kColumns / 4; n += 2) {
    const uint32_t kept = n + 1 < count ? ~0U : n < count ? 0xffff : 0;
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) rows.values[tile::pair_of(half, n)] &= kept;
  }
}

/// Starts copying as much of each row as fits, from its column `first` on, into a warp's 16 rows of
/// a tile. What lies past the rows' `end` becomes zeros.
template <class Tile, class T>
ANYATTN_DEVICE void copy_vectors(Tile& to, int warp, std::array<const T*, tile::kHalves> rows,
                                 int first, int end) {
  const int own = 8 * ptx::quad_lane();
  const auto cursor = to.cursor(warp * tile::kWarpRows + tile::row_of(0), own);
#pragma unroll
  for (int half = 0; half < tile::kHalves; ++half) {
#pragma unroll
    for (int column = 0; column < Tile::kColumns; column += 32) {
      ptx::copy_16(cursor.at(tile::down(half), column), rows[half] + first + own + column,
                   column < end - first - own);
    }
  }
}

}  // namespace anyattn::hopper

// A warp's matrix products. It has one or more M tiles, accumulators of 16 rows each, that share
// each right factor: reading those from shared memory is what limits a product of only 16 rows.
#pragma once

#include <type_traits>

#include "tile/registers.cuh"

namespace anyattn::tile {

using isa::AlongRows, isa::DownColumns, isa::Factor, isa::Hand;

// A source of factors is called with a step along the summed index, and which 16 rows or columns.

template <class T, int kColumns, int kMTiles>
ANYATTN_DEVICE auto left_in(const Fragment<T, kColumns> (&fragments)[kMTiles]) {
  return [&](int step, int index) { return isa::factor_of<T>(fragments[index].values, step); };
}
template <class Tile>
ANYATTN_DEVICE auto left_in(const Tile& tile, int row, int column = 0) {
  return AlongRows<Hand::kLeft, Tile>(tile, row, column);
}
template <class Tile>
ANYATTN_DEVICE auto left_in_transposed(const Tile& tile, int column) {
  return DownColumns<Hand::kLeft, Tile>(tile, column);
}
template <int kEvery = 1, class Tile>
ANYATTN_DEVICE auto right_in(const Tile& tile, int column = 0, int row = 0) {
  return DownColumns<Hand::kRight, Tile, kEvery>(tile, column, row);
}
template <class Tile>
ANYATTN_DEVICE auto right_in_transposed(const Tile& tile, int row = 0) {
  return AlongRows<Hand::kRight, Tile>(tile, row, 0);
}

/// A warp writes 16 rows of a 16-bit shared tile, from (row, column) on, for others to multiply.
template <class Tile, class T, int kColumns>
ANYATTN_DEVICE void write(Tile& tile, int row, int column, const Fragment<T, kColumns>& from) {
  const auto cursor = tile.cursor(row + row_of(0), column + column_of(0));
#pragma unroll
  for (int i = 0; i < kHalves * kColumns / 8; ++i)
    isa::store_word(cursor.at(down(i % kHalves), across(i / kHalves * 2)), from.values[i]);
}

template <class T>
struct Multiplier {
  bool tf32;  ///< Whether float32 may be rounded to that

  /// Adds left times right, summed over `kInner`, to `kWidth` columns of c from `column` on.
  template <int kInner, int kWidth, int kColumns, int kMTiles, class Left, class Right>
  ANYATTN_DEVICE void add(Accumulator<kColumns> (&c)[kMTiles], const Left& left, const Right& right,
                          int column = 0) const {
    if constexpr (!std::is_same_v<T, float>) {
      add_rounded<kInner, kWidth>(c, left, right, column);
    } else if constexpr (!isa::kMultipliesAsTf32) {
      add_apart<kInner, kWidth>(c, column, left, right);
    } else if (tf32) {
      add_rounded<kInner, kWidth>(c, left, right, column);
    } else {
      add_apart<kInner, kWidth>(c, column, left, right);
    }
  }

  /// The same, with float32 always rounded to TF32.
  template <int kInner, int kWidth, int kColumns, int kMTiles, class Left, class Right>
  ANYATTN_DEVICE static void add_rounded(Accumulator<kColumns> (&c)[kMTiles], const Left& left,
                                         const Right& right, int column = 0) {
    for_each_pair<kInner, kWidth, kMTiles>(left, right, 0, [&](int i, int at, auto a, auto b) {
      if constexpr (std::is_same_v<T, float>) a = nudged(a), b = nudged(b);
      multiply_add(c[i].from(column + at), a, b);
    });
  }

 private:
  /// Calls use(i, column, a, b) for the factors of each accumulator's each 16 columns, from the
  /// right one's `first` on.
  template <int kInner, int kWidth, int kMTiles, class Left, class Right, class Use>
  ANYATTN_DEVICE static void for_each_pair(const Left& left, const Right& right, int first,
                                           Use use) {
#pragma unroll
    for (int step = 0; step < kInner / kDepth<T>; ++step) {
      Factor<T> lefts[kMTiles];
#pragma unroll
      for (int i = 0; i < kMTiles; ++i) lefts[i] = left(step, i);
#pragma unroll
      for (int j = 0; j < kWidth / 16; ++j) {
        const auto shared = isa::right_factor<kWidth>(right, step, first / 16 + j);
#pragma unroll
        for (int i = 0; i < kMTiles; ++i) use(i, 16 * j, lefts[i], shared);
      }
    }
  }

  /// A matrix instruction rounds every sum, on NVIDIA's cards towards zero: an error that would
  /// grow with the sequence. So a call's terms are summed apart from c. Where it multiplies as
  /// TF32, three products keep 21 bits of each term, and the small ones are summed apart from the
  /// large.
  template <int kInner, int kWidth, int kColumns, int kMTiles, class Left, class Right>
  ANYATTN_DEVICE static void add_apart(Accumulator<kColumns> (&c)[kMTiles], int column,
                                       const Left& left, const Right& right) {
    constexpr int kAtOnce = 32;
    static_assert(kWidth % kAtOnce == 0);
#pragma unroll
    for (int first = 0; first < kWidth; first += kAtOnce) {
      Accumulator<kAtOnce> large[kMTiles] = {}, small[kMTiles] = {};
      for_each_pair<kInner, kAtOnce, kMTiles>(
          left, right, first, [&](int i, int at, auto a, auto b) {
            if constexpr (isa::kMultipliesAsTf32) {
              const auto most = nudged(a);
              multiply_add(small[i].from(at), remainder(a, most), b);
              multiply_add(large[i].from(at), most, b);
              multiply_add(small[i].from(at), most, remainder(b, b));
            } else {
              multiply_add(large[i].from(at), a, b);
            }
          });
#pragma unroll
      for (int i = 0; i < kMTiles; ++i)
        large[i].add(small[i], 0), c[i].add(large[i], column + first);
    }
  }
};

}  // namespace anyattn::tile

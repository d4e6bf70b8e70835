// The factors of a warp's matrix instruction, and where their elements lie among the lanes.
#pragma once

#include <cstdint>

#include "ptx/copy.cuh"
#include "ptx/layout.cuh"
#include "ptx/matrix.cuh"
#include "ptx/mma.cuh"

namespace anyattn::ptx {

enum class Hand { kLeft, kRight };

/// 16 rows of a left factor, or 16 columns of a right one, kDepth long in the summed index.
template <class T>
struct Factor {
  uint32_t words[4];
};

/// Adds the product to this lane's elements of 16 columns.
template <class T>
ANYATTN_DEVICE void multiply_add(float* c, const Factor<T>& left, const Factor<T>& right) {
  mma<T>(c, left.words, &right.words[0]);
  mma<T>(c + 4, left.words, &right.words[2]);
}

/// Whether that multiplies float32 as TF32, and so needs these two.
inline constexpr bool kMultipliesAsTf32 = true;

/// A product cuts a factor's last 13 bits off. After this it about rounds them, for one
/// instruction where cvt.rna takes three.
ANYATTN_DEVICE Factor<float> nudged(Factor<float> x) {
#pragma unroll
  for (uint32_t& word : x.words) word = __float_as_uint(__uint_as_float(word) * (1 + 0x1.7p-12F));
  return x;
}

/// What a product that is given `part` lacks of x.
ANYATTN_DEVICE Factor<float> remainder(Factor<float> x, const Factor<float>& part) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float taken = __uint_as_float(part.words[i] & 0xffffe000);
    x.words[i] = __float_as_uint(__uint_as_float(x.words[i]) - taken);
  }
  return x;
}

/// The `step`-th left factor in a product's result. In float32 the summed index is permuted, even
/// ones first, since that is how the result lies. DownColumns does the same.
template <class T, class Register>
ANYATTN_DEVICE Factor<T> factor_of(const Register* fragment, int step) {
  const Register* x = &fragment[4 * step];
  if constexpr (sizeof(T) == 2) {
    return {x[0], x[1], x[2], x[3]};
  } else {
    return {__float_as_uint(x[0]), __float_as_uint(x[2]), __float_as_uint(x[1]),
            __float_as_uint(x[3])};
  }
}

/// A lane's row, and 16-byte chunk, in one ldmatrix. The quarters go down first, or across first.
struct Quarters {
  uint32_t row, chunk;

  ANYATTN_DEVICE explicit Quarters(bool down_first) {
    const uint32_t lane = lane_index();
    row = down_first ? lane % 16 : lane % 8 + lane / 16 * 8;
    chunk = down_first ? lane / 16 : lane / 8 % 2;
  }
};

/// Reads a shared tile's factors, from (row, column) on, when the sum runs along its rows.
template <Hand kHand, class Tile>
class AlongRows {
  using T = typename Tile::T;

 public:
  ANYATTN_DEVICE AlongRows(const Tile& tile, int row, int column) {
    const Quarters mine(kHand == Hand::kLeft);
    cursor_ = tile.cursor(row + mine.row, column + mine.chunk * (16 / sizeof(T)));
    pin(cursor_.first);  // or each step's address is worked out before the mainloop, and held
  }

  ANYATTN_DEVICE Factor<T> operator()(int step, int index) const {
    Factor<T> factor;
    load_matrix(factor.words, cursor_.at(16 * index, kDepth<T> * step));
    return factor;
  }

 private:
  typename Tile::Cursor cursor_;
};

/// The same when it runs down the columns. The factors start `kEvery` times 16 columns apart.
template <Hand kHand, class Tile, int kEvery = 1>
class DownColumns {
  using T = typename Tile::T;
  static_assert(sizeof(T) == 2 || kHand == Hand::kRight);

 public:
  ANYATTN_DEVICE DownColumns(const Tile& tile, int column, int row = 0) {
    const Quarters mine(kHand == Hand::kRight);
    cursor_ = sizeof(T) == 2 ? tile.cursor(row + mine.row, column + 8 * mine.chunk)
                             : tile.cursor(row + column_of(0), column + row_of(0));
    pin(cursor_.first);
  }

  ANYATTN_DEVICE Factor<T> operator()(int step, int index) const {
    const int row = kDepth<T> * step, column = 16 * kEvery * index;
    Factor<T> factor;
    if constexpr (sizeof(T) == 2) {
      load_matrix_transposed(factor.words, cursor_.at(row, column));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        factor.words[i] = __float_as_uint(load_float(cursor_.at(row + i % 2, column + i / 2 * 8)));
      }
    }
    return factor;
  }

 private:
  typename Tile::Cursor cursor_;
};

/// For a product that takes all the factors of `kWidth` columns.
template <int kWidth, class Source>
ANYATTN_DEVICE auto right_factor(const Source& source, int step, int index) {
  return source(step, index);
}

}  // namespace anyattn::ptx

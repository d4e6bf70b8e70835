// Tiles that a warp holds in registers: 16 rows, laid out as the tensor cores want them.
//
// A quad, four adjacent lanes, shares two rows that lie 8 apart: its "halves". In every 8 columns
// each lane of the quad has two adjacent ones.
#pragma once

#include <array>
#include <cstdint>

#include "ptx/math.cuh"
#include "ptx/warp.cuh"

namespace anyattn::tile {

inline constexpr int kWarpRows = 16;
inline constexpr int kHalves = 2;

/// The terms that a matrix instruction sums: 32 bytes of them.
template <class T>
inline constexpr int kDepth = 32 / sizeof(T);

/// A number for each of a lane's two rows.
using PerRow = std::array<float, kHalves>;

ANYATTN_DEVICE int quad_lane() { return ptx::lane_index() % 4; }

/// The row, within the warp's 16, of one of this lane's halves.
ANYATTN_DEVICE int row_of(int half) { return ptx::lane_index() / 4 + 8 * half; }

/// The column of this lane's n-th element in a row.
ANYATTN_DEVICE int column_of(int n) { return n / 2 * 8 + n % 2 + 2 * quad_lane(); }

/// How many of this lane's elements in a row lie left of `column`, which is not negative.
ANYATTN_DEVICE int elements_before(int column) {
  const int shifted = column + 8 - 2 * quad_lane();
  return shifted / 8 * 2 + min(shifted % 8, 2) - 2;
}

/// Reductions of a row's four lanes. Each of them gets the result.
ANYATTN_DEVICE float row_max(float x) {
  x = fmaxf(x, ptx::shuffle_xor(x, 1));
  return fmaxf(x, ptx::shuffle_xor(x, 2));
}
ANYATTN_DEVICE float row_sum(float x) {
  x += ptx::shuffle_xor(x, 1);
  return x + ptx::shuffle_xor(x, 2);
}

/// A word for each column, worked out once for the warp and passed to the lanes that need it.
template <int kColumns>
class PerColumn {
 public:
  template <class WordOfColumn>
  ANYATTN_DEVICE explicit PerColumn(WordOfColumn word_of) {
    const int first = column_of(row_of(0));
#pragma unroll
    for (int i = 0; i < kColumns / ptx::kLanes; ++i) words_[i] = word_of(first + ptx::kLanes * i);
  }

  /// That of this lane's n-th element in a row. All lanes must ask together.
  ANYATTN_DEVICE uint32_t operator[](int n) const {
    return ptx::shuffle_from_quad(words_[n / 8], n % 8);
  }

 private:
  static_assert(kColumns % ptx::kLanes == 0);

  uint32_t words_[kColumns / ptx::kLanes];
};

/// The result of a matrix product. Index it only with constants, or it goes to local memory.
/// So does any variable whose elements are read or written at more than about 1000 places.
template <int kColumns>
struct Accumulator {
  static constexpr int kPerRow = kColumns / 4;  ///< A lane's elements in each of its rows

  float values[kHalves * kPerRow];

  ANYATTN_DEVICE float& at(int half, int n) { return values[n / 2 * 4 + 2 * half + n % 2]; }
  ANYATTN_DEVICE float at(int half, int n) const { return values[n / 2 * 4 + 2 * half + n % 2]; }

  /// Replaces each element x by f(x, half, n).
  template <class F>
  ANYATTN_DEVICE void transform(F f) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
#pragma unroll
      for (int n = 0; n < kPerRow; ++n) at(half, n) = f(at(half, n), half, n);
    }
  }

  /// The largest of this lane's elements in a row.
  ANYATTN_DEVICE float lane_max(int half) const {
    float even = at(half, 0), odd = at(half, 1);
#pragma unroll
    for (int n = 2; n < kPerRow; n += 2) {
      even = fmaxf(even, at(half, n)), odd = fmaxf(odd, at(half, n + 1));
    }
    return fmaxf(even, odd);
  }

  /// Adds `terms` to the columns from `column` on, a multiple of 16.
  template <int kWidth>
  ANYATTN_DEVICE void add(const Accumulator<kWidth>& terms, int column) {
#pragma unroll
    for (int i = 0; i < kHalves * terms.kPerRow; ++i) values[column / 2 + i] += terms.values[i];
  }

  ANYATTN_DEVICE void scale_rows(PerRow factors) {
    transform([&](float x, int half, int) { return x * factors[half]; });
  }
  ANYATTN_DEVICE void scale(float factor) { scale_rows({factor, factor}); }
};

/// The left operand of a matrix product: an accumulator's layout, with 16-bit pairs in a register.
/// One of float8 can only be loaded.
template <class T, int kColumns>
struct Fragment {
  uint32_t values[kColumns * sizeof(T) / 8];

  /// Sets this lane's elements n and n + 1 of a row, for an even n.
  ANYATTN_DEVICE void set_pair(int half, int n, float first, float second) {
    values[n + half] = ptx::pack<T>(first, second);
  }

  ANYATTN_DEVICE void set(const Accumulator<kColumns>& from) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i)
      values[i] = ptx::pack<T>(from.values[2 * i], from.values[2 * i + 1]);
  }

  ANYATTN_DEVICE void clear(int half, int n) {
    values[n - n % 2 + half] &= n % 2 == 0 ? 0xffff0000 : 0xffff;
  }

  /// The four registers of one step's columns.
  ANYATTN_DEVICE uint32_t* block(int step) { return &values[4 * step]; }
  ANYATTN_DEVICE const uint32_t* block(int step) const { return &values[4 * step]; }
};

/// float32 is not rounded until it is multiplied.
template <int kColumns>
struct Fragment<float, kColumns> : Accumulator<kColumns> {
  ANYATTN_DEVICE void set_pair(int half, int n, float first, float second) {
    this->at(half, n) = first, this->at(half, n + 1) = second;
  }
  ANYATTN_DEVICE void set(const Accumulator<kColumns>& from) {
    this->transform([&](float, int half, int n) { return from.at(half, n); });
  }
  ANYATTN_DEVICE void clear(int half, int n) { this->at(half, n) = 0; }
};

}  // namespace anyattn::tile

// Tiles that a warp holds in registers: 16 rows, laid out as the matrix instruction wants them.
//
// Four lanes, a quad, share one row or two: its "halves". They take turns along it, a run of
// adjacent columns each. Which lanes, and how long a run is, is for the isa's layout.cuh to say.
#pragma once

#include <array>
#include <cstdint>

#include "tile/isa.cuh"

namespace anyattn::tile {

using isa::column_of, isa::quad_lane, isa::row_of;
using isa::kDepth, isa::kHalves, isa::kRun, isa::PerColumn;

inline constexpr int kWarpRows = 16;

/// A number for each of a lane's rows.
using PerRow = std::array<float, kHalves>;

/// An array of f(half).
template <class T = float, class F>
ANYATTN_DEVICE std::array<T, kHalves> for_each_row(F f) {
  if constexpr (kHalves == 1) {
    return {f(0)};
  } else {
    return {f(0), f(1)};
  }
}

template <class T>
ANYATTN_DEVICE std::array<T, kHalves> in_each_row(T x) {
  return for_each_row<T>([x](int) { return x; });
}

/// How far one of a lane's halves, or its n-th element in a row, lies from its first.
ANYATTN_DEVICE constexpr int down(int half) { return kWarpRows / kHalves * half; }
ANYATTN_DEVICE constexpr int across(int n) { return n / kRun * (4 * kRun) + n % kRun; }

/// How many of this lane's elements in a row lie left of `column`, which is not negative.
ANYATTN_DEVICE int elements_before(int column) {
  const int shifted = column + 4 * kRun - kRun * quad_lane();
  return shifted / (4 * kRun) * kRun + min(shifted % (4 * kRun), kRun) - kRun;
}

/// Reductions of a row's four lanes. Each of them gets the result.
ANYATTN_DEVICE float row_max(float x) { return isa::max_of_four(x, isa::kQuadStep); }
ANYATTN_DEVICE float row_sum(float x) { return isa::sum_of_four(x, isa::kQuadStep); }

/// A lane keeps its elements in adjacent pairs, those of its halves in turn.
ANYATTN_DEVICE constexpr int pair_of(int half, int n) { return n / 2 * kHalves + half; }

/// The result of a matrix product. Index it only with constants, or it goes to local memory.
/// So does any variable whose elements are read or written at more than about 1000 places.
template <int kColumns>
struct Accumulator {
  static constexpr int kPerRow = kColumns / 4;  ///< A lane's elements in each of its rows

  float values[kHalves * kPerRow];

  ANYATTN_DEVICE float& at(int half, int n) { return values[2 * pair_of(half, n) + n % 2]; }
  ANYATTN_DEVICE float at(int half, int n) const { return values[2 * pair_of(half, n) + n % 2]; }

  /// This lane's elements from a multiple of 16 columns on.
  ANYATTN_DEVICE float* from(int column) { return &values[column / 4 * kHalves]; }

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
    for (int i = 0; i < kHalves * terms.kPerRow; ++i) from(column)[i] += terms.values[i];
  }

  ANYATTN_DEVICE void scale_rows(PerRow factors) {
    transform([&](float x, int half, int) { return x * factors[half]; });
  }
  ANYATTN_DEVICE void scale(float factor) { scale_rows(in_each_row(factor)); }
};

/// The left operand of a matrix product: an accumulator's layout, with 16-bit pairs in a register.
/// One of float8 can only be loaded.
template <class T, int kColumns>
struct Fragment {
  uint32_t values[kHalves * kColumns * sizeof(T) / 16];

  /// Sets this lane's elements n and n + 1 of a row, for an even n.
  ANYATTN_DEVICE void set_pair(int half, int n, float first, float second) {
    values[pair_of(half, n)] = isa::pack<T>(first, second);
  }

  ANYATTN_DEVICE void set(const Accumulator<kColumns>& from) {
#pragma unroll
    for (int i = 0; i < kHalves * kColumns / 8; ++i)
      values[i] = isa::pack<T>(from.values[2 * i], from.values[2 * i + 1]);
  }

  ANYATTN_DEVICE void clear(int half, int n) {
    values[pair_of(half, n)] &= n % 2 == 0 ? 0xffff0000 : 0xffff;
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

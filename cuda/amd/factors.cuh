// The factors of an MFMA. See ptx/factors.cuh for the meanings.
//
// Left and right lie alike: a lane has terms 4 quad_lane() onwards of its own row, or column.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "amd/layout.cuh"
#include "amd/math.cuh"

namespace anyattn::amd {

enum class Hand { kLeft, kRight };

template <class T>
struct alignas(kRun * sizeof(T)) Factor {
  T terms[kRun];
};

/// One whose partner is weights or their gradients, which over a long row are mostly under 2^-14.
template <class T>
struct Weighed : Factor<T> {};

inline constexpr bool kMultipliesAsTf32 = false;

template <class T>
ANYATTN_DEVICE void multiply_as_float(float* c, const Factor<T>& left, const Factor<T>& right) {
  Four<float> sums{c[0], c[1], c[2], c[3]};
#pragma unroll
  for (int i = 0; i < kRun; ++i) sums = mfma_float(right.terms[i], left.terms[i], sums);
#pragma unroll
  for (int i = 0; i < kRun; ++i) c[i] = sums[i];
}

/// The right factor goes first, which transposes the result.
template <class T>
ANYATTN_DEVICE void multiply_add(float* c, const Factor<T>& left, const Factor<T>& right) {
  if constexpr (std::is_same_v<T, float>) {
    multiply_as_float(c, left, right);
  } else {
    Four<float> sums{c[0], c[1], c[2], c[3]};
    if constexpr (std::is_same_v<T, fp16>) {
      sums = mfma_fp16(std::bit_cast<Four<fp16>>(right), std::bit_cast<Four<fp16>>(left), sums);
    } else {
      sums =
          mfma_bf16(std::bit_cast<Four<int16_t>>(right), std::bit_cast<Four<int16_t>>(left), sums);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) c[i] = sums[i];
  }
}

/// Such weights are subnormal in float16. Where they would be lost, the float32 MFMA takes them.
ANYATTN_DEVICE void multiply_add(float* c, const Factor<fp16>& left, const Weighed<fp16>& right) {
  mfma_flushes_subnormals() ? multiply_as_float(c, left, right)
                            : multiply_add<fp16>(c, left, right);
}

template <class T, class Register>
ANYATTN_DEVICE Factor<T> factor_of(const Register* fragment, int step) {
  Factor<T> factor;
  __builtin_memcpy(&factor, fragment + step * sizeof(factor) / sizeof(Register), sizeof(factor));
  return factor;
}

template <Hand, class Tile>
class AlongRows {
  using T = typename Tile::T;

 public:
  ANYATTN_DEVICE AlongRows(const Tile& tile, int row, int column)
      : cursor_(tile.cursor(row + row_of(0), column + column_of(0))) {}

  ANYATTN_DEVICE Factor<T> operator()(int step, int index) const {
    return shared_at<Factor<T>>(cursor_.at(16 * index, kDepth<T> * step));
  }

 private:
  typename Tile::Cursor cursor_;
};

/// These cards cannot transpose as they read, so each term is a read of its own.
template <Hand, class Tile, int kEvery = 1>
class DownColumns {
  using T = typename Tile::T;

 public:
  ANYATTN_DEVICE DownColumns(const Tile& tile, int column, int row = 0)
      : cursor_(tile.cursor(row + column_of(0), column + row_of(0))) {}

  ANYATTN_DEVICE Weighed<T> operator()(int step, int index) const {
    Weighed<T> factor;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      factor.terms[i] = shared_at<T>(cursor_.at(kDepth<T> * step + i, 16 * kEvery * index));
    return factor;
  }

 private:
  typename Tile::Cursor cursor_;
};

}  // namespace anyattn::amd

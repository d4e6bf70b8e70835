// The factors of an MFMA. See ptx/factors.cuh for the meanings.
//
// Left and right lie alike: a lane has terms 4 quad_lane() onwards of its own row, or column.
#pragma once

#include <bit>
#include <cstdint>
#include <numeric>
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

/// The `place`-th of `kWays` right factors that have dealt their columns out in turn. A lane's sums
/// for them all are then those that it has anyway, in another order.
template <class T, int kWays>
struct Dealt {
  Weighed<T> factor;
  int place;
};

template <class T, int kWays>
ANYATTN_DEVICE void multiply_add(float* c, const Factor<T>& left, const Dealt<T, kWays>& right) {
  float* first = c - kRun * right.place + right.place;
  float sums[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) sums[i] = first[kWays * i];
  multiply_add(sums, left, right.factor);
#pragma unroll
  for (int i = 0; i < kRun; ++i) first[kWays * i] = sums[i];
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

template <size_t kBytes>
using Unsigned =
    std::conditional_t<kBytes == 2, uint16_t, std::conditional_t<kBytes == 4, uint32_t, uint64_t>>;

/// These cards cannot transpose as they read, so a lane's terms lie in four rows. A left factor
/// takes a read for each. Right ones share their reads, each of which has a term of several.
template <Hand, class Tile, int kEvery = 1>
class DownColumns {
  using T = typename Tile::T;

 public:
  ANYATTN_DEVICE DownColumns(const Tile& tile, int column, int row = 0)
      : cursor_(tile.cursor(row + column_of(0), column)) {}

  ANYATTN_DEVICE Weighed<T> operator()(int step, int index) const {
    return dealt<1>(step, index).factor;
  }

  template <int kWays>
  ANYATTN_DEVICE Dealt<T, kWays> dealt(int step, int index) const {
    const int place = index % kWays, first = row_of(0) % kRun * kWays;
    const typename Tile::Cursor mine{
        cursor_.at(0, first / kRun * 16 * kEvery + row_of(0) / kRun * kRun + first % kRun)};
    Dealt<T, kWays> result{{}, place};
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const auto terms = shared_at<Unsigned<kWays * sizeof(T)>>(
          mine.at(kDepth<T> * step + i, 16 * kEvery * (index - place)));
      // Taken from an array of float16, each term would get a read of its own.
      const auto term = static_cast<Unsigned<sizeof(T)>>(terms >> 8 * sizeof(T) * place);
      result.factor.terms[i] = std::bit_cast<T>(term);
    }
    return result;
  }

 private:
  typename Tile::Cursor cursor_;
};

template <int kWidth, class Tile>
ANYATTN_DEVICE auto right_factor(const AlongRows<Hand::kRight, Tile>& source, int step, int index) {
  return source(step, index);
}

template <int kWidth, class Tile, int kEvery>
ANYATTN_DEVICE auto right_factor(const DownColumns<Hand::kRight, Tile, kEvery>& source, int step,
                                 int index) {
  constexpr int kInOneRead = sizeof(uint64_t) / sizeof(typename Tile::T);
  return source.template dealt<std::gcd(kWidth / 16, kInOneRead)>(step, index);
}

}  // namespace anyattn::amd

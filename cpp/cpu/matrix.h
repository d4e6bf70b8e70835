// Matrices in a thread's scratch memory, and their product.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/simd.h"

namespace anyattn::cpu::ANYATTN_ISA {

/// A product works on a patch of this many rows and vectors, all in registers.
inline constexpr int kPatchRows = 6;
inline constexpr int kPatchVectors = kVectorRegisters == 32 ? 4 : 2;

/// Rows of vectors.
template <class Real>
struct Matrix {
  Vector<Real>* data = nullptr;
  int64_t pitch = 0;

  ANYATTN_INLINE Vector<Real>* operator[](int64_t row) const { return data + row * pitch; }
  [[nodiscard]] ANYATTN_INLINE Matrix from(int64_t row, int64_t vector = 0) const {
    return {(*this)[row] + vector, pitch};
  }
};

/// A matrix read one number at a time, as it lies or transposed.
template <class Real>
struct Scalars {
  const Real* data = nullptr;
  int64_t row_step = 0, column_step = 1;

  Scalars() = default;
  ANYATTN_INLINE explicit Scalars(Matrix<Real> matrix)
      : data(reinterpret_cast<const Real*>(matrix.data)), row_step(matrix.pitch * kLanes<Real>) {}

  [[nodiscard]] ANYATTN_INLINE Scalars transposed() const {
    Scalars flipped = *this;
    flipped.row_step = column_step, flipped.column_step = row_step;
    return flipped;
  }
  [[nodiscard]] ANYATTN_INLINE Scalars from(int64_t row, int64_t column = 0) const {
    Scalars part = *this;
    part.data += row * row_step + column * column_step;
    return part;
  }
  ANYATTN_INLINE Real operator()(int64_t row, int64_t column) const {
    return data[row * row_step + column * column_step];
  }
};

template <class Real>
ANYATTN_INLINE int64_t vectors_for(int64_t columns) {
  return core::ceil_div<int64_t>(columns, kLanes<Real>);
}

/// Hands out scratch memory. Given none, it only adds up the bytes.
class Arena {
 public:
  explicit Arena(std::byte* memory) : memory_(memory) {}

  template <class Real>
  Matrix<Real> matrix(int64_t rows, int64_t vectors) {
    auto* data = memory_ == nullptr ? nullptr : reinterpret_cast<Vector<Real>*>(memory_ + used_);
    used_ += rows * vectors * kVectorBytes;
    return {data, vectors};
  }

  /// For a matrix that is read down its columns: an odd number of cache lines from row to row
  /// spreads them over all of the cache's sets.
  template <class Real>
  Matrix<Real> spread_matrix(int64_t rows, int64_t columns) {
    constexpr int64_t kPerLine = 64 / kVectorBytes;
    return matrix<Real>(rows,
                        (core::ceil_div(vectors_for<Real>(columns), kPerLine) | 1) * kPerLine);
  }

  /// Rows of zeros.
  template <class Real>
  Matrix<Real> zeros(int64_t rows, int64_t vectors) {
    const Matrix<Real> fresh = matrix<Real>(rows, vectors);
    if (memory_ != nullptr) std::memset(fresh.data, 0, rows * vectors * kVectorBytes);
    return fresh;
  }

  [[nodiscard]] size_t used() const { return used_; }

 private:
  std::byte* memory_;
  size_t used_ = 0;
};

/// The sizes of a product: (rows x inner) times (inner x vectors).
struct ProductSize {
  int64_t rows, inner, vectors;
};

/// Does the largest patch, up to kRows x kVectors, that starts at (row, vector).
template <int kRows, int kVectors, class Real, class Emit>
ANYATTN_INLINE void multiply_patch(Scalars<Real> a, Matrix<Real> b, ProductSize size, int64_t row,
                                   int64_t vector, Emit& emit) {
  if constexpr (kVectors > 1) {
    if (size.vectors - vector < kVectors) {
      return multiply_patch<kRows, kVectors - 1>(a, b, size, row, vector, emit);
    }
  }
  for (; row + kRows <= size.rows; row += kRows) {
    Vector<Real> sums[kRows][kVectors] = {};
    for (int64_t i = 0; i < size.inner; ++i) {
#pragma GCC unroll 12
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[r][v] += a(row + r, i) * b[i][vector + v];
      }
    }
#pragma GCC unroll 12
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) emit(row + r, vector + v, sums[r][v]);
    }
  }
  if constexpr (kRows > 1) {
    multiply_patch<(kRows > 4 ? 4 : kRows / 2), kVectors>(a, b, size, row, vector, emit);
  }
}

/// Calls emit(row, vector, value) once for each vector of a b.
template <class Real, class Emit>
ANYATTN_INLINE void multiply(Scalars<Real> a, Matrix<Real> b, ProductSize size, Emit emit) {
  for (int64_t vector = 0; vector < size.vectors; vector += kPatchVectors) {
    multiply_patch<kPatchRows, kPatchVectors>(a, b, size, 0, vector, emit);
  }
}

}  // namespace anyattn::cpu::ANYATTN_ISA

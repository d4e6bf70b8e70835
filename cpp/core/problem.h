// A validated call, as plain data that a kernel can take by value.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"
#include "core/band.h"

namespace anyattn::core {

enum class DType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat64, kInt32, kInt64 };

ANYATTN_INLINE constexpr int64_t size_of(DType dtype) {
  if (dtype == DType::kFloat16 || dtype == DType::kBFloat16) return 2;
  return dtype == DType::kFloat32 || dtype == DType::kInt32 ? 4 : 8;
}

/// In bytes: what a GPU's widest loads need.
inline constexpr int64_t kRowAlignment = 16;

/// A value for each of a Problem's two batch axes.
struct Batch {
  int64_t outer = 0;
  int64_t inner = 0;

  bool operator==(const Batch&) const = default;
};

/// In elements. An axis that a tensor lacks, broadcasts or has only once has stride 0.
struct Strides {
  Batch batch;
  int64_t token = 0;
  int64_t head = 0;
  int64_t column = 0;

  bool operator==(const Strides&) const = default;
};

/// The size of each axis that `Strides` has.
using Extents = Strides;

/// Any tensor of a call, seen as [batch, batch, token, head, column].
struct Operand {
  std::byte* data = nullptr;
  Strides strides;
  DType dtype = DType::kFloat32;
  bool present = false;

  /// The address of a row's first column.
  [[nodiscard]] ANYATTN_INLINE std::byte* row(Batch batch, int64_t token, int64_t head) const {
    return data + size_of(dtype) * offset(batch, token, head);
  }

  /// The same, for a caller that knows the type.
  template <class Element>
  [[nodiscard]] ANYATTN_INLINE Element* row_of(Batch batch, int64_t token, int64_t head) const {
    return reinterpret_cast<Element*>(data) + offset(batch, token, head);
  }

  [[nodiscard]] ANYATTN_INLINE int64_t offset(Batch batch, int64_t token, int64_t head) const {
    return batch.outer * strides.batch.outer + batch.inner * strides.batch.inner +
           token * strides.token + head * strides.head;
  }

  /// Whether a GPU's copy engine can take it: dense rows at multiples of kRowAlignment bytes, and
  /// strides from 0 to 2^40 bytes.
  [[nodiscard]] bool fits_tensor_map(int64_t columns) const {
    const int64_t steps =
        (strides.batch.outer | strides.batch.inner | strides.token | strides.head) * size_of(dtype);
    return (strides.column == 1 || columns == 1) && steps >> 40 == 0 &&
           steps % kRowAlignment == 0 && reinterpret_cast<uintptr_t>(data) % kRowAlignment == 0;
  }

  bool operator==(const Operand&) const = default;
};

struct Problem {
  Batch batch;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int32_t queries = 0;
  int32_t keys = 0;
  int32_t dim = 0;
  int32_t value_dim = 0;

  Operand q, k, v, out, lse;
  Operand q_offsets;  ///< Replaces `q_offset` when present

  double scale = 0;
  int64_t q_offset = 0;
  Reach reach;

  /// The query heads of all sequences.
  [[nodiscard]] ANYATTN_INLINE int64_t sequence_heads() const {
    return batch.outer * batch.inner * heads;
  }

  /// The query heads that share a key head.
  [[nodiscard]] ANYATTN_INLINE int64_t group_size() const {
    return heads == 0 ? 1 : heads / kv_heads;
  }

  [[nodiscard]] Extents q_extents() const { return {batch, queries, heads, dim}; }
  [[nodiscard]] Extents k_extents() const { return {batch, keys, kv_heads, dim}; }
  [[nodiscard]] Extents v_extents() const { return {batch, keys, kv_heads, value_dim}; }
  [[nodiscard]] Extents out_extents() const { return {batch, queries, heads, value_dim}; }

  [[nodiscard]] ANYATTN_INLINE Band band(Batch at) const {
    int64_t offset = q_offset;
    if (q_offsets.present) {
      const void* entry = q_offsets.row(at, 0, 0);
      offset = q_offsets.dtype == DType::kInt32 ? *static_cast<const int32_t*>(entry)
                                                : *static_cast<const int64_t*>(entry);
    }
    return {queries, keys, offset, reach};
  }

  bool operator==(const Problem&) const = default;
};

/// Every operand, for code that treats them alike.
inline constexpr std::array kOperands = {&Problem::q,   &Problem::k,   &Problem::v,
                                         &Problem::out, &Problem::lse, &Problem::q_offsets};

/// An operand that kernels read in whole rows, and that is copied if they cannot.
struct RowInput {
  const char* name;
  Operand Problem::* operand;
  Extents (Problem::*extents)() const;
};
inline constexpr std::array kRowInputs = {RowInput{"q", &Problem::q, &Problem::q_extents},
                                          RowInput{"k", &Problem::k, &Problem::k_extents},
                                          RowInput{"v", &Problem::v, &Problem::v_extents}};

}  // namespace anyattn::core

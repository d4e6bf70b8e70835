// Which keys a query sees. The planner and every kernel take it from here.
#pragma once

#include <cstdint>

#include "core/arithmetic.h"

namespace anyattn::core {

/// How far a query sees from its position. `causal` is a right reach of 0.
struct Reach {
  static constexpr int64_t kUnlimited = -1;

  int64_t left = kUnlimited;
  int64_t right = kUnlimited;

  bool operator==(const Reach&) const = default;
};

/// The indices begin <= i < end.
struct Span {
  int32_t begin = 0;
  int32_t end = 0;

  [[nodiscard]] ANYATTN_INLINE bool empty() const { return begin >= end; }
  [[nodiscard]] ANYATTN_INLINE bool contains(int32_t i) const { return begin <= i && i < end; }
};

/// The visible part of one sequence's scores: all that lies between two diagonals.
class Band {
 public:
  Band() = default;

  /// Exact for every `q_offset` and reach, however large.
  ANYATTN_INLINE Band(int32_t queries, int32_t keys, int64_t q_offset, Reach reach)
      : first_(reach.left == Reach::kUnlimited ? -queries
                                               : diagonal(q_offset, -reach.left, queries, keys)),
        last_(reach.right == Reach::kUnlimited ? keys
                                               : diagonal(q_offset, reach.right, queries, keys)),
        keys_(keys) {}

  [[nodiscard]] ANYATTN_INLINE Span seen_by(int32_t query) const {
    return {key_at(query, first_), key_at(query + 1, last_)};
  }

  /// The keys that at least one of these queries sees.
  [[nodiscard]] ANYATTN_INLINE Span seen_by_any(Span queries) const {
    if (queries.empty()) return {};
    return {seen_by(queries.begin).begin, seen_by(queries.end - 1).end};
  }

  /// The keys that need no mask for these queries.
  [[nodiscard]] ANYATTN_INLINE Span seen_by_all(Span queries) const {
    return {seen_by(queries.end - 1).begin, seen_by(queries.begin).end};
  }

 private:
  /// offset + shift, held to where a diagonal leaves the matrix.
  ANYATTN_INLINE static int32_t diagonal(int64_t offset, int64_t shift, int32_t queries,
                                         int32_t keys) {
    if (shift > 0 && offset > INT64_MAX - shift) return keys;
    if (shift < 0 && offset < INT64_MIN - shift) return -queries;
    return static_cast<int32_t>(clamp<int64_t>(offset + shift, -queries, keys));
  }

  /// row + shift, held to [0, keys_] without leaving 32 bits.
  [[nodiscard]] ANYATTN_INLINE int32_t key_at(int32_t row, int32_t shift) const {
    return row + clamp(shift, -row, keys_ - row);
  }

  // Query i sees key j where first_ <= j - i <= last_.
  int32_t first_;
  int32_t last_;
  int32_t keys_;
};

}  // namespace anyattn::core

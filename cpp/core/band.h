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

  [[nodiscard]] ANYATTN_INLINE int32_t size() const { return end - begin; }
  [[nodiscard]] ANYATTN_INLINE bool empty() const { return begin >= end; }
  [[nodiscard]] ANYATTN_INLINE bool contains(int32_t i) const { return begin <= i && i < end; }
  [[nodiscard]] ANYATTN_INLINE bool covers(Span other) const {
    return begin <= other.begin && other.end <= end;
  }

  /// The part of this span that lies in `outer`.
  [[nodiscard]] ANYATTN_INLINE Span within(Span outer) const {
    return {clamp(begin, outer.begin, outer.end), clamp(end, outer.begin, outer.end)};
  }
};

/// The visible part of one sequence's scores: what lies between two diagonals, in the rows and
/// columns that are not padding. Rows are queries and columns keys, until it is transposed.
class Band {
 public:
  Band() = default;

  /// Exact for every `q_offset` and reach, however large.
  ANYATTN_INLINE Band(int32_t queries, Span keys, int64_t q_offset, Reach reach)
      : rows_{0, queries},
        columns_(keys),
        first_(reach.left == Reach::kUnlimited ? -queries : diagonal(q_offset, -reach.left)),
        last_(reach.right == Reach::kUnlimited ? keys.end : diagonal(q_offset, reach.right)) {}

  [[nodiscard]] ANYATTN_INLINE Band transposed() const {
    Band flipped{};
    flipped.rows_ = columns_, flipped.columns_ = rows_;
    flipped.first_ = -last_, flipped.last_ = -first_;
    return flipped;
  }

  /// The rows that are not padding.
  [[nodiscard]] ANYATTN_INLINE Span rows() const { return rows_; }

  /// For a row that is not padding.
  [[nodiscard]] ANYATTN_INLINE Span seen_by(int32_t row) const {
    return {column_at(row, first_), column_at(row + 1, last_)};
  }

  /// The columns that at least one of these rows sees.
  [[nodiscard]] ANYATTN_INLINE Span seen_by_any(Span rows) const {
    const Span live = rows.within(rows_);
    if (live.empty()) return {};
    return {seen_by(live.begin).begin, seen_by(live.end - 1).end};
  }

  /// The columns that need no mask for these rows, none of which is padding. It may be reversed.
  [[nodiscard]] ANYATTN_INLINE Span seen_by_all(Span rows) const {
    return {seen_by(rows.end - 1).begin, seen_by(rows.begin).end};
  }

 private:
  /// offset + shift, held to where a diagonal leaves the matrix.
  [[nodiscard]] ANYATTN_INLINE int32_t diagonal(int64_t offset, int64_t shift) const {
    if (shift > 0 && offset > INT64_MAX - shift) return columns_.end;
    if (shift < 0 && offset < INT64_MIN - shift) return -rows_.end;
    return static_cast<int32_t>(clamp<int64_t>(offset + shift, -rows_.end, columns_.end));
  }

  /// row + shift, held to the columns without leaving 32 bits.
  [[nodiscard]] ANYATTN_INLINE int32_t column_at(int32_t row, int32_t shift) const {
    return row + clamp(shift, columns_.begin - row, columns_.end - row);
  }

  Span rows_, columns_;
  // Row i sees column j where first_ <= j - i <= last_.
  int32_t first_ = 0;
  int32_t last_ = 0;
};

}  // namespace anyattn::core

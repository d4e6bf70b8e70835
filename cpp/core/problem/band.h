// Which keys a query sees. The planner and every kernel take it from here.
#pragma once

#include <cstdint>

#include "core/problem/arithmetic.h"

namespace anyattn::core {

/// How far a query sees from its position. `causal` is a right bound of 0.
struct WindowBounds {
  static constexpr int64_t kUnlimited = -1;

  int64_t left = kUnlimited;
  int64_t right = kUnlimited;

  bool operator==(const WindowBounds&) const = default;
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

  /// The indices that are in both. If there are none it may be reversed.
  [[nodiscard]] ANYATTN_INLINE Span operator&(Span other) const {
    return {begin > other.begin ? begin : other.begin, end < other.end ? end : other.end};
  }

  /// The least span that covers both.
  [[nodiscard]] ANYATTN_INLINE Span operator|(Span other) const {
    if (empty() || other.empty()) return empty() ? other : *this;
    return {begin < other.begin ? begin : other.begin, end > other.end ? end : other.end};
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

  /// Exact for every `q_offset` and window, however large.
  ANYATTN_INLINE Band(int32_t queries, Span keys, int64_t q_offset, WindowBounds window)
      : rows_{0, queries},
        columns_(keys),
        first_(window.left == WindowBounds::kUnlimited ? -queries
                                                       : diagonal(q_offset, -window.left)),
        last_(window.right == WindowBounds::kUnlimited ? keys.end
                                                       : diagonal(q_offset, window.right)) {}

  [[nodiscard]] ANYATTN_INLINE Band transposed() const {
    Band flipped{};
    flipped.rows_ = columns_, flipped.columns_ = rows_;
    flipped.first_ = -last_, flipped.last_ = -first_;
    return flipped;
  }

  /// With only those of its columns that lie in `part`.
  [[nodiscard]] ANYATTN_INLINE Band narrowed(Span part) const {
    Band narrow = *this;
    narrow.columns_ = part.within(columns_);
    return narrow;
  }

  /// The rows that are not padding.
  [[nodiscard]] ANYATTN_INLINE Span rows() const { return rows_; }

  /// The columns that are not.
  [[nodiscard]] ANYATTN_INLINE Span columns() const { return columns_; }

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

/// Squares along the diagonal: a row sees the columns of its own chunk. It knows nothing of
/// padding, so it only ever narrows a band.
class Chunks {
 public:
  /// Sizes and offsets are held to this, so that their sums cannot overflow.
  static constexpr int64_t kFarthest = int64_t{1} << 61;

  Chunks() = default;

  /// A size of 0 is one chunk that holds everything.
  ANYATTN_INLINE Chunks(int64_t size, int64_t q_offset, int32_t first_key) {
    if (size == 0) return;
    size_ = clamp<int64_t>(size, 1, kFarthest);
    first_row_ = first_key - clamp(q_offset, -kFarthest, kFarthest);
    first_column_ = first_key;
  }

  [[nodiscard]] ANYATTN_INLINE Chunks transposed() const {
    Chunks flipped = *this;
    flipped.first_row_ = first_column_, flipped.first_column_ = first_row_;
    return flipped;
  }

  [[nodiscard]] ANYATTN_INLINE Span seen_by(int32_t row) const {
    const int64_t place = row - first_row_;
    if (place < 0) return {};
    if (place < size_) return {column_at(0), column_at(size_)};
    // A later chunk with a place past 32 bits starts past every key.
    if (place >> 32 != 0) return {INT32_MAX, INT32_MAX};
    const int64_t start = place - static_cast<uint32_t>(place) % static_cast<uint32_t>(size_);
    return {column_at(start), column_at(start + size_)};
  }

  /// For one row or more. They mean what Band's do.
  [[nodiscard]] ANYATTN_INLINE Span seen_by_any(Span rows) const {
    return {seen_by(rows.begin).begin, seen_by(rows.end - 1).end};
  }
  [[nodiscard]] ANYATTN_INLINE Span seen_by_all(Span rows) const {
    return {seen_by(rows.end - 1).begin, seen_by(rows.begin).end};
  }

 private:
  [[nodiscard]] ANYATTN_INLINE int32_t column_at(int64_t place) const {
    return static_cast<int32_t>(clamp<int64_t>(first_column_ + place, 0, INT32_MAX));
  }

  int64_t size_ = kFarthest;
  int64_t first_row_ = 0, first_column_ = 0;  // where the first chunk starts
};

}  // namespace anyattn::core

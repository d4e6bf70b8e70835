// One key head of one sequence, as both passes walk it.
//
// Its rows are the queries of all the query heads that read it, query by query. A panel is a few
// vectors of rows, one to a lane. Keys come in blocks, each converted once for many panels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "cpu/matrix.h"
#include "cpu/rows.h"
#include "cpu/softmax.h"

namespace anyattn::cpu::ANYATTN_ISA {

inline constexpr int kBlockKeys = 16 * kPatchRows;

/// Rows that are not padding.
struct Panel {
  int64_t first;
  int rows;
  int vectors;
};

template <class Real>
class Head {
  static constexpr int kWidth = kLanes<Real>;
  static constexpr int kRowsAhead = 8;  // to prefetch

 public:
  Head(const core::Problem& problem, core::Batch batch, int64_t kv_head)
      : batch_(batch),
        kv_head_(kv_head),
        group_(problem.group_size()),
        sequence_(problem.sequence(core::Side::kQueries, batch)) {}

  [[nodiscard]] const core::Band& band() const { return sequence_.band; }
  [[nodiscard]] int64_t rows() const { return sequence_.rows.size * group_; }
  /// The rows from here on are padding.
  [[nodiscard]] int64_t live_rows() const { return band().rows().end * group_; }
  [[nodiscard]] int64_t first_row_of(int32_t query) const { return query * group_; }

  [[nodiscard]] bool sees_keys(int64_t row) const { return !band().seen_by(query_of(row)).empty(); }

  [[nodiscard]] core::Span queries_of(int64_t first_row, int64_t end_row) const {
    if (first_row >= end_row) return {};
    return {query_of(first_row), query_of(end_row - 1) + 1};
  }

  [[nodiscard]] std::byte* row(const core::Operand& tensor, int64_t index) const {
    return tensor.row(batch_, sequence_.rows.first + query_of(index),
                      kv_head_ * group_ + index % group_);
  }
  [[nodiscard]] std::byte* key(const core::Operand& tensor, int32_t index) const {
    return tensor.row(batch_, sequence_.columns.first + index, kv_head_);
  }

  /// Calls visit(panel, index) for the rows from `first` to `end`.
  template <int kRows, class Visit>
  ANYATTN_INLINE static void for_each_panel(int64_t first, int64_t end, Visit visit) {
    for (int index = 0; first < end; first += kRows, ++index) {
      const auto rows = static_cast<int>(lesser<int64_t>(kRows, end - first));
      visit(Panel{first, rows, core::ceil_div(rows, kWidth)}, index);
    }
  }

  /// Blocks end on multiples of their size, so that a row's sums do not depend on its tile.
  template <class Visit>
  ANYATTN_INLINE static void for_each_block(core::Span keys, Visit visit) {
    for (core::Span block{keys.begin, keys.begin}; block.end < keys.end;) {
      block.begin = block.end;
      block.end += lesser(kBlockKeys - block.begin % kBlockKeys, keys.end - block.begin);
      visit(block);
    }
  }

  void load_keys(const core::Operand& tensor, int32_t columns, core::Span keys,
                 Matrix<Real> to) const {
    for (int j = keys.begin; j < keys.end; ++j) {
      prefetch_row(tensor, key(tensor, j + lesser(kRowsAhead, sequence_.columns.size - 1 - j)),
                   columns);
      load_row<Real>(tensor, key(tensor, j), columns, to[j - keys.begin]);
    }
  }

  /// Fills the panel's last vector up by repeating its last row.
  void load_rows(const core::Operand& tensor, int32_t columns, const Panel& panel,
                 Matrix<Real> to) const {
    for (int i = 0; i < panel.vectors * kWidth; ++i) {
      const int64_t index = panel.first + lesser(i, panel.rows - 1);
      prefetch_row(tensor, row(tensor, lesser(index + kRowsAhead, rows() - 1)), columns);
      load_row<Real>(tensor, row(tensor, index), columns, to[i]);
    }
  }

  /// Writes zeros, from a row that `spare` has room for.
  void clear_rows(const core::Operand& tensor, int32_t columns, int64_t first, int64_t end,
                  Vector<Real>* spare) const {
    std::memset(spare, 0, vectors_for<Real>(columns) * kVectorBytes);
    for (; first < end; ++first) store_row<Real>(tensor, row(tensor, first), columns, spare);
  }

  void describe(const Panel& panel, Visibility<Real>& visibility) const {
    for (int i = 0; i < panel.vectors * kWidth; ++i) {
      visibility.set(i, band().seen_by(query_of(panel.first + lesser(i, panel.rows - 1))));
    }
  }

  /// The keys of a block that any of a panel's rows sees, and whether some row does not see all.
  struct Part {
    core::Span keys;
    bool masked;
  };
  [[nodiscard]] Part part_of(core::Span block, const Panel& panel) const {
    const core::Span queries = queries_of(panel.first, panel.first + panel.rows);
    const core::Span keys = band().seen_by_any(queries).within(block);
    return {keys, !band().seen_by_all(queries).covers(keys)};
  }

 private:
  [[nodiscard]] int32_t query_of(int64_t index) const {
    return static_cast<int32_t>(index / group_);
  }

  core::Batch batch_;
  int64_t kv_head_, group_;
  core::Sequence sequence_;
};

/// From a row for each of a panel's rows, to a lane for each.
template <class Real>
void rows_to_lanes(Matrix<Real> rows, int64_t columns, const Panel& panel, Matrix<Real> lanes) {
  for (int64_t v = 0; v < panel.vectors; ++v) {
    for (int64_t d = 0; d < vectors_for<Real>(columns); ++d) {
      transpose<Real>(rows[v * kLanes<Real>] + d, rows.pitch, lanes[d * kLanes<Real>] + v,
                      lanes.pitch);
    }
  }
}

template <class Real>
void lanes_to_rows(Matrix<Real> lanes, int64_t columns, const Panel& panel, Matrix<Real> rows) {
  for (int64_t v = 0; v < panel.vectors; ++v) {
    for (int64_t d = 0; d < vectors_for<Real>(columns); ++d) {
      transpose<Real>(lanes[d * kLanes<Real>] + v, lanes.pitch, rows[v * kLanes<Real>] + d,
                      rows.pitch);
    }
  }
}

template <class Real>
Real scale_of(const core::Problem& problem) {
  return static_cast<Real>(core::clamp<double>(problem.scale, -kLargest<Real>, kLargest<Real>));
}

}  // namespace anyattn::cpu::ANYATTN_ISA

// One key head of one sequence, as both passes walk it.
//
// Its rows are the queries of all the query heads that read it, query by query. A panel is a few
// vectors of rows, one to a lane. Keys come in blocks, each converted once for many panels.
//
// A slot numbers the keys that the head walks. It is the key's own position, unless the head has
// taken a list of `indices`: then the slots are that list's keys, in rising order. So what a row
// sees is a span of slots either way.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem/problem.h"
#include "cpu/factors.h"
#include "cpu/rows.h"
#include "cpu/softmax.h"
#include "cpu/sorted_lists.h"
#include "cpu/thread_pool.h"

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
      : p_(problem),
        batch_(batch),
        kv_head_(kv_head),
        group_(problem.group_size()),
        first_head_(kv_head * group_),
        sequence_(problem.sequence(core::Side::kQueries, batch)) {}

  /// With the rows of only one query head.
  static Head alone(const core::Problem& problem, core::Batch batch, int64_t query_head) {
    Head head(problem, batch, query_head / problem.group_size());
    head.group_ = 1, head.first_head_ = query_head;
    return head;
  }

  /// Walks from now on the keys that a row's list names, of those in `keys`. `entries` has room for
  /// a list, and must last. Returns the end of the rows that share the list.
  int64_t take_list(int64_t row, core::Span keys, int32_t* entries) {
    const int64_t block = query_of(row) / p_.lists.query_block;
    has_list_ = true, entries_ = entries;
    entry_count_ =
        sort_list(p_, batch_, sequence_.rows.first + block, first_head_ / p_.lists.heads.value(),
                  keys & sequence_.band.columns(), entries);
    return (block + 1) * p_.lists.query_block.value() * group_;
  }

  [[nodiscard]] bool has_list() const { return has_list_; }

  [[nodiscard]] ANYATTN_INLINE int32_t key_in(int32_t slot) const {
    if (!has_list_) return slot;
    const core::Divisor& size = p_.lists.key_block;
    return static_cast<int32_t>(entries_[slot / size] * size.value() + slot % size);
  }

  [[nodiscard]] core::Span slots_of(core::Span keys) const {
    return has_list_ ? core::Span{slots_before(keys.begin), slots_before(keys.end)} : keys;
  }

  [[nodiscard]] core::Batch batch() const { return batch_; }
  [[nodiscard]] int64_t q_offset() const { return sequence_.shift; }
  [[nodiscard]] int64_t rows() const { return sequence_.rows.size * group_; }
  /// The rows from here on are padding.
  [[nodiscard]] int64_t live_rows() const { return sequence_.band.rows().end * group_; }
  [[nodiscard]] int64_t first_row_of(int32_t query) const { return query * group_; }

  [[nodiscard]] int32_t query_of(int64_t row) const { return static_cast<int32_t>(row / group_); }
  [[nodiscard]] int64_t head_of(int64_t row) const { return first_head_ + row % group_; }

  /// The slots that a row may see. A mask or a bias can hide more.
  [[nodiscard]] core::Span seen_by(int64_t row) const {
    const int32_t query = query_of(row);
    const core::Span keys = sequence_.band.seen_by(query) & sequence_.chunks.seen_by(query);
    return slots_of(p_.has_key_range() ? keys & p_.key_range(batch_, sequence_.rows.first + query)
                                       : keys);
  }

  /// The keys that the columns of `draft_mask` stand for. They may start before key 0.
  [[nodiscard]] core::Span draft_keys() const {
    const int32_t end = sequence_.band.columns().end;
    return {end - p_.draft_keys, end};
  }

  /// The least span that covers those of some rows, which are not padding.
  [[nodiscard]] core::Span seen_by_any(int64_t first_row, int64_t end_row) const {
    core::Span keys;
    for (int64_t row = first_row; row < end_row; row += group_ - row % group_)
      keys = keys | seen_by(row);
    return keys;
  }

  /// A span that covers the queries that see any of these keys.
  [[nodiscard]] core::Span seeing(core::Span keys) const {
    const core::Span queries = sequence_.band.transposed().seen_by_any(keys);
    return keys.empty() ? queries : queries & sequence_.chunks.transposed().seen_by_any(keys);
  }

  [[nodiscard]] std::byte* row(const core::Operand& tensor, int64_t index) const {
    return tensor.row(batch_, sequence_.rows.first + query_of(index), head_of(index));
  }

  /// -inf if there are none.
  [[nodiscard]] Real sink_of(int64_t row) const {
    if (!p_.sinks.present) return -kInfinity<Real>;
    return load_number<Real>(p_.sinks, p_.sinks.row(p_.sinks_for(batch_), 0, head_of(row)));
  }

  /// 1 if the call has no such tensor.
  [[nodiscard]] double descale_in(const core::Operand& descales) const {
    if (!descales.present) return 1;
    return load_number<Real>(descales, descales.row(p_.sinks_for(batch_), 0, kv_head_));
  }

  [[nodiscard]] std::byte* key(const core::Operand& tensor, int32_t index) const {
    if (!p_.page_table.present)
      return tensor.row(batch_, sequence_.columns.first + index, kv_head_);
    return tensor.row({}, 0, kv_head_) +
           p_.paged_offset(tensor, batch_, index) * size_of(tensor.dtype);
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
  /// With `batch_invariant` they count from the end of the left padding.
  template <class Visit>
  ANYATTN_INLINE void for_each_block(core::Span slots, Visit visit) const {
    const int32_t origin = p_.batch_invariant ? slots_of(sequence_.band.columns()).begin : 0;
    for (core::Span block{slots.begin, slots.begin}; block.end < slots.end && !is_abandoned();) {
      block.begin = block.end;
      block.end +=
          lesser(kBlockKeys - (block.begin - origin) % kBlockKeys, slots.end - block.begin);
      visit(block);
    }
  }

  void load_block(core::Span slots, Matrix<Real> k, Matrix<Real> v) const {
    load_keys(p_.k, p_.dim, slots, k);
    load_keys(p_.v, p_.value_dim, slots, v);
  }

  void load_keys(const core::Operand& tensor, int32_t columns, core::Span slots,
                 Matrix<Real> to) const {
    const int32_t last = (has_list_ ? slots.end : sequence_.columns.size) - 1;
    for (int j = slots.begin; j < slots.end; ++j) {
      prefetch_row(tensor, key(tensor, key_in(j + lesser(kRowsAhead, last - j))), columns);
      load_row<Real>(tensor, key(tensor, key_in(j)), columns, to[j - slots.begin]);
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

  /// Into a tensor like lse, if the call has it.
  void store_number(const core::Operand& tensor, int64_t index, Real value) const {
    if (tensor.present) *reinterpret_cast<Real*>(row(tensor, index)) = value;
  }

  /// Writes zeros, from a row that `spare` has room for.
  void clear_rows(const core::Operand& tensor, int32_t columns, int64_t first, int64_t end,
                  Vector<Real>* spare) const {
    std::memset(spare, 0, vectors_for<Real>(columns) * kVectorBytes);
    for (; first < end; ++first) store_row<Real>(tensor, row(tensor, first), columns, spare);
  }

  void describe(const Panel& panel, Visibility<Real>& visibility) const {
    for (int i = 0; i < panel.vectors * kWidth; ++i) {
      visibility.set(i, seen_by(panel.first + lesser(i, panel.rows - 1)));
    }
  }

 private:
  [[nodiscard]] int32_t slots_before(int32_t key) const {
    if (key <= 0) return 0;
    const core::Divisor& size = p_.lists.key_block;
    const auto entry = static_cast<int32_t>(key / size);
    const int32_t before = entries_before(entries_, entry_count_, entry);
    const bool is_listed = before < entry_count_ && entries_[before] == entry;
    return static_cast<int32_t>(before * size.value() + (is_listed ? key % size : 0));
  }

  const core::Problem& p_;
  core::Batch batch_;
  int64_t kv_head_, group_, first_head_;
  core::Sequence sequence_;
  bool has_list_ = false;
  const int32_t* entries_ = nullptr;
  int32_t entry_count_ = 0;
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

/// The nearest finite Real.
template <class Real>
Real narrowed(double x) {
  return static_cast<Real>(core::clamp<double>(x, -kLargest<Real>, kLargest<Real>));
}

}  // namespace anyattn::cpu::ANYATTN_ISA

// The gradients of q, k and v on a CPU.
//
//   dV = P^T dO      dK = scale * dS^T Q      dQ = scale * dS K
//
// A task holds a tile of rows and loops over blocks of keys, as the forward pass does. A task of
// the query side has one tile, and keeps dQ. One of the key side keeps dK and dV for its keys
// through all the tiles that see them, and if it has the whole head, each tile's dQ too.
#pragma once

#include <cstdint>

#include "cpu/score_gradients.h"
#include "cpu/tasks.h"
#include "cpu/thread_pool.h"

namespace anyattn::cpu::ANYATTN_ISA {

template <class Real>
class Backward {
  using V = Vector<Real>;
  static constexpr int kPanelRows = ScoreGradients<Real>::kPanelRows;

 public:
  Backward(const Task& task, Arena& arena)
      : p_(task.problem),
        task_(task),
        of_keys_(task.side == core::Side::kKeys),
        wants_dq_(!of_keys_ || task.whole),
        dim_vectors_(vectors_for<Real>(p_.dim)),
        value_vectors_(vectors_for<Real>(p_.value_dim)),
        tile_(p_, task.tile.queries, wants_dq_, arena) {
    const int64_t keys = of_keys_ ? task.end_row - task.first_row : 0;
    dq_ = arena.matrix<Real>(task.tile.queries / kPanelRows, kPanelRows * dim_vectors_);
    ds_ = room_for_right<Real>(arena, kBlockKeys, kPatchVectors);
    gathered_ = arena.matrix<Real>(p_.indices.present ? kBlockKeys : 0,
                                   greater(dim_vectors_, value_vectors_));
    dk_ = arena.zeros<Real>(p_.dk.present ? keys : 0, dim_vectors_);
    dv_ = arena.zeros<Real>(p_.dv.present ? keys : 0, value_vectors_);
  }

  void run() const {
    const Head<Real> owner(p_, task_.batch, task_.kv_head);
    if (!of_keys_) {
      mainloop(owner, task_.first_row, task_.end_row, {0, p_.keys});
      return;
    }
    const core::Span keys{static_cast<int32_t>(task_.first_row),
                          static_cast<int32_t>(task_.end_row)};
    const core::Batch sharers = p_.sharers(core::Side::kKeys);
    for (int64_t i = 0; i < sharers.product() && !is_abandoned(); ++i) {
      const Head<Real> head(p_, task_.batch + sharers.at(i), task_.kv_head);
      const core::Span queries = head.seeing(keys);
      // Tiles start on multiples of their size, so that a key's sums do not depend on its task.
      const int64_t tile = task_.tile.queries;
      const int64_t end = task_.whole ? head.rows() : head.first_row_of(queries.end);
      int64_t row = task_.whole ? 0 : head.first_row_of(queries.begin) / tile * tile;
      for (; row < end && !is_abandoned(); row += tile)
        mainloop(head, row, lesser(row + tile, head.rows()), keys);
    }
    store_keys(owner, p_.dk, p_.dim, dk_, narrowed<Real>(p_.scale));
    store_keys(owner, p_.dv, p_.value_dim, dv_, 1);
  }

 private:
  /// One tile of rows, over the keys that it sees of `keys`.
  void mainloop(const Head<Real>& head, int64_t first, int64_t end_row, core::Span keys) const {
    const int64_t end = core::clamp(head.live_rows(), first, end_row);
    tile_.runs.for_each(
        head, first, end, keys,
        [&](const Head<Real>& own, int64_t row, int64_t next) { take_run(own, row, next, keys); });
    if (wants_dq_) head.clear_rows(p_.dq, p_.dim, end, end_row, dq_.data);
  }

  void take_run(const Head<Real>& head, int64_t first, int64_t end, core::Span keys) const {
    if (wants_dq_)
      std::memset(dq_.data, 0,
                  core::ceil_div<int64_t>(end - first, kPanelRows) * dq_.pitch * sizeof(V));
    tile_.mainloop(head, first, end, keys,
                   [&](const Patch<Real>& patch, int index, Left<Real> k_transposed) {
                     add(patch, index, k_transposed);
                   });
    if (!wants_dq_) return;
    head.template for_each_panel<kPanelRows>(
        first, end, [&](const Panel& panel, int index) { store_dq(head, panel, index); });
  }

  void add(const Patch<Real>& patch, int index, Left<Real> k_transposed) const {
    const Panel& panel = patch.panel;
    const int keys = patch.keys.size();
    tile_.scoring.uncap(patch, tile_.ds);
    if (wants_dq_) {
      add_product(k_transposed, as_right(tile_.ds, keys, panel.vectors, ds_),
                  {p_.dim, keys, panel.vectors}, tile_.lanes(dq_[index]));
    }
    const int64_t row = int64_t{index} * kPanelRows;
    if (of_keys_ && p_.dk.present) add_to_keys(patch, tile_.ds, tile_.q_rows.from(row), dk_);
    if (of_keys_ && p_.dv.present) {
      tile_.scoring.drop(patch, tile_.weights);
      add_to_keys(patch, tile_.weights, tile_.dout_rows.from(row), dv_);
    }
  }

  /// sums += factors rows, where `factors` and `sums` have a row for each key.
  void add_to_keys(const Patch<Real>& patch, Matrix<Real> factors, Matrix<Real> rows,
                   Matrix<Real> sums) const {
    const ProductSize size{patch.keys.size(), patch.panel.rows, sums.pitch};
    const Left<Real> left = as_left(factors, size.rows, size.inner);
    if (!patch.head.has_list())
      return add_product(left, rows, size, sums.from(patch.keys.begin - task_.first_row));
    std::memset(gathered_.data, 0, size.rows * gathered_.pitch * sizeof(V));
    add_product(left, rows, size, gathered_);
    for (int key = 0; key < size.rows; ++key) {
      V* sum = sums[patch.position(key) - task_.first_row];
      for (int64_t d = 0; d < size.vectors; ++d) sum[d] += gathered_[key][d];
    }
  }

  [[gnu::noinline]] static void add_product(Left<Real> a, Matrix<Real> b, ProductSize size,
                                            Matrix<Real> c) {
    multiply(a, b, size, [=](int64_t row, int64_t v, V sum) { c[row][v] += sum; });
  }

  void store_dq(const Head<Real>& head, const Panel& panel, int index) const {
    const Matrix<Real> rows = tile_.q_rows;  // which the mainloop has done with
    lanes_to_rows(tile_.lanes(dq_[index]), p_.dim, panel, rows);
    for (int i = 0; i < panel.rows; ++i) {
      for (int64_t d = 0; d < dim_vectors_; ++d) rows[i][d] *= narrowed<Real>(p_.scale);
      store_row<Real>(p_.dq, head.row(p_.dq, panel.first + i), p_.dim, rows[i]);
    }
  }

  void store_keys(const Head<Real>& head, const core::Operand& tensor, int32_t columns,
                  Matrix<Real> sums, Real factor) const {
    for (int64_t key = task_.first_row; tensor.present && key < task_.end_row; ++key) {
      V* row = sums[key - task_.first_row];
      for (int64_t d = 0; d < sums.pitch; ++d) row[d] *= factor;
      put_row<Real>(tensor, head.key(tensor, static_cast<int32_t>(key)), columns, row);
    }
  }

  const core::Problem& p_;
  const Task& task_;
  bool of_keys_, wants_dq_;
  int64_t dim_vectors_, value_vectors_;
  ScoreGradients<Real> tile_;
  Matrix<Real> ds_;
  Matrix<Real> dq_;        // a row for each panel
  Matrix<Real> gathered_;  // a row for each key of a list's patch
  Matrix<Real> dk_, dv_;   // a row for each key of the task
};

}  // namespace anyattn::cpu::ANYATTN_ISA

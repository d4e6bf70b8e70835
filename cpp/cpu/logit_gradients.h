// The gradients of the bias and of the sinks on a CPU. Each has a pass of its own, in which a task
// owns some elements and sums all their terms, so the bits do not depend on the threads.
#pragma once

#include <cstdint>

#include "cpu/score_gradients.h"
#include "cpu/tasks.h"
#include "cpu/thread_pool.h"

namespace anyattn::cpu::ANYATTN_ISA {

/// dbias is dS, summed over the axes along which the bias is broadcast.
template <class Real>
class BiasGradient {
  using V = Vector<Real>;
  static constexpr int kPanelRows = ScoreGradients<Real>::kPanelRows;

 public:
  BiasGradient(const OwnedTask& task, Arena& arena)
      : p_(task.problem),
        task_(task),
        sums_queries_(p_.dbias.strides.token == 0),
        sums_keys_(p_.dbias.strides.column == 0),
        tile_(p_, task.tile.queries, false, arena),
        sums_(arena.zeros<Real>(core::round_up(task.keys.size(), kLanes<Real>),
                                task.tile.queries / kLanes<Real>)),
        rows_(arena.spread_matrix<Real>(kPanelRows, task.keys.size())) {}

  void run() const {
    const core::Extents terms = p_.terms_of(p_.dbias);
    const core::Span keys = sums_keys_ ? core::Span{0, p_.keys} : task_.keys;
    for (int64_t i = 0; i < terms.batch.product() * terms.head && !is_abandoned(); ++i) {
      const auto head = Head<Real>::alone(p_, task_.batch + terms.batch.at(i / terms.head),
                                          task_.head + i % terms.head);
      const auto end =
          lesser<int64_t>(head.live_rows(), sums_queries_ ? p_.queries : task_.queries.end);
      for (int64_t row = task_.queries.begin; row < end && !is_abandoned();
           row += task_.tile.queries) {
        const auto use = [&](const Patch<Real>& patch, int, Left<Real>) { add(patch, row); };
        tile_.runs.for_each(head, row, lesser(row + task_.tile.queries, end), keys,
                            [&](const Head<Real>& own, int64_t first, int64_t next) {
                              tile_.mainloop(own, first, next, keys, use);
                            });
      }
    }
    sums_queries_ ? store_sum_of_rows() : store_rows();
  }

 private:
  /// `first_row` is the tile's.
  void add(const Patch<Real>& patch, int64_t first_row) const {
    const int rows = patch.panel.rows;
    for (int key = 0; key < patch.keys.size(); ++key) {
      V* of_key = sums_[sums_keys_ ? 0 : patch.position(key) - task_.keys.begin];
      Real* sums = reinterpret_cast<Real*>(of_key) + (patch.panel.first - first_row);
      const auto* ds = reinterpret_cast<const Real*>(tile_.ds[key]);
      for (int i = 0; i < rows; ++i) sums[i] += ds[i];
    }
  }

  void store_sum_of_rows() const {
    std::memset(rows_.data, 0, rows_.pitch * sizeof(V));
    for (int key = 0; key < task_.keys.size(); ++key) {
      V sum{};
      for (int64_t v = 0; v < sums_.pitch; ++v) sum += sums_[key][v];
      rows_[0][key / kLanes<Real>][key % kLanes<Real>] = sum_of_lanes<Real>(sum);
    }
    store(0, rows_[0]);
  }

  void store_rows() const {
    Head<Real>::template for_each_panel<kPanelRows>(
        task_.queries.begin, task_.queries.end, [&](const Panel& panel, int index) {
          lanes_to_rows(sums_.from(0, index * kPatchVectors), task_.keys.size(), panel, rows_);
          for (int i = 0; i < panel.rows; ++i) store(panel.first + i, rows_[i]);
        });
  }

  void store(int64_t query, V* row) const {
    const core::Operand& to = p_.dbias;
    put_row<Real>(to,
                  to.row(task_.batch, query, task_.head) +
                      task_.keys.begin * to.strides.column * size_of(to.dtype),
                  task_.keys.size(), row);
  }

  const core::Problem& p_;
  const OwnedTask& task_;
  bool sums_queries_, sums_keys_;
  ScoreGradients<Real> tile_;
  Matrix<Real> sums_;  // a row for each key
  Matrix<Real> rows_;
};

/// dsink = -sum(exp(sink - lse) * delta), over the queries that are not padding.
template <class Real>
class SinkGradient {
 public:
  SinkGradient(const OwnedTask& task, Arena& arena)
      : p_(task.problem),
        task_(task),
        rows_(arena.matrix<Real>(2, vectors_for<Real>(p_.value_dim))) {}

  void run() const {
    const core::Batch sharers = p_.terms_of(p_.dsinks).batch;
    double sum = 0;
    for (int64_t i = 0; i < sharers.product() && !is_abandoned(); ++i) {
      const auto head = Head<Real>::alone(p_, task_.batch + sharers.at(i), task_.head);
      const Real sink = head.sink_of(0);
      for (int64_t row = 0; row < head.live_rows() && !is_abandoned(); ++row) {
        const Real lse = lse_of(p_, head, row);
        if (lse == kInfinity<Real>) continue;
        load_row<Real>(p_.dout, head.row(p_.dout, row), p_.value_dim, rows_[0]);
        sum -= __builtin_exp(lesser<Real>(sink - lse, 0)) *
               delta_of(p_, head, row, rows_[0], rows_[1]);
      }
    }
    Vector<Real> total = splat(static_cast<Real>(sum));
    put_row<Real>(p_.dsinks, p_.dsinks.row(task_.batch, 0, task_.head), 1, &total);
  }

 private:
  const core::Problem& p_;
  const OwnedTask& task_;
  Matrix<Real> rows_;
};

}  // namespace anyattn::cpu::ANYATTN_ISA

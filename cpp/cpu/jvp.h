// Forward mode on a CPU, laid out as its forward pass is. With P the weights:
//
//   T = scale (tQ K^T + Q tK^T)    tlse = rowsum(P * T)    tO = (P * T) V + P tV - tlse O
#pragma once

#include <cstdint>
#include <utility>

#include "cpu/scoring.h"
#include "cpu/tasks.h"

namespace anyattn::cpu::ANYATTN_ISA {

template <class Real>
class Jvp {
  using V = Vector<Real>;
  static constexpr int kPanelRows = kPatchVectors * kLanes<Real>;

 public:
  Jvp(const Task& task, Arena& arena)
      : p_(task.problem),
        task_(task),
        head_(p_, task.batch, task.kv_head),
        scoring_(p_, arena),
        dim_vectors_(vectors_for<Real>(p_.dim)),
        value_vectors_(vectors_for<Real>(p_.value_dim)) {
    const auto panels = core::ceil_div<int64_t>(task.end_row - task.first_row, kPanelRows);
    for (Matrix<Real>* each : {&q_, &tq_})
      *each = arena.matrix<Real>(panels, kPanelRows * dim_vectors_);
    tout_ = arena.matrix<Real>(panels, kPanelRows * value_vectors_);
    states_ = arena.matrix<Real>(panels, core::ceil_div(sizeof(State), sizeof(V)));
    for (Matrix<Real>* each : {&k_, &tk_}) *each = arena.spread_matrix<Real>(kBlockKeys, p_.dim);
    for (Matrix<Real>* each : {&v_, &tv_})
      *each = arena.spread_matrix<Real>(kBlockKeys, p_.value_dim);
    for (Matrix<Real>* each : {&weights_, &tangents_})
      *each = arena.matrix<Real>(kBlockKeys, kPatchVectors);
    rows_ = arena.matrix<Real>(kPanelRows + 1, greater(dim_vectors_, value_vectors_));
  }

  void run() const {
    const int64_t first = task_.first_row,
                  end = core::clamp(head_.live_rows(), first, task_.end_row);
    head_.template for_each_panel<kPanelRows>(
        first, end, [&](const Panel& panel, int index) { start(panel, index); });
    scoring_.template for_each_patch<kPanelRows>(
        head_, first, end, head_.seen_by_any(first, end), [&](core::Span keys) { load(keys); },
        [&](int index) { return &state(index).lanes; },
        [&](const Patch<Real>& patch, int index, int place) { attend(patch, index, place); });
    head_.template for_each_panel<kPanelRows>(
        first, end, [&](const Panel& panel, int index) { finish(panel, index); });
    head_.clear_rows(p_.tout, p_.value_dim, end, task_.end_row, rows_[0]);
    for (int64_t row = end; row < task_.end_row; ++row) head_.store_number(p_.tlse, row, 0);
  }

 private:
  struct State {
    V lse[kPatchVectors];  ///< +inf for a query that sees no key
    V tlse[kPatchVectors];
    Lanes<Real> lanes;
  };

  [[nodiscard]] State& state(int index) const { return *reinterpret_cast<State*>(states_[index]); }
  [[nodiscard]] static Matrix<Real> lanes_in(Matrix<Real> panels, int index) {
    return {panels[index], kPatchVectors};
  }

  void start(const Panel& panel, int index) const {
    State& own = state(index);
    std::memset(tout_[index], 0, tout_.pitch * sizeof(V));
    own.lanes.describe(p_, head_, panel);
    for (int i = 0; i < panel.vectors * kLanes<Real>; ++i) {
      const Real lse =
          load_number<Real>(p_.lse, head_.row(p_.lse, panel.first + lesser(i, panel.rows - 1)));
      own.lse[i / kLanes<Real>][i % kLanes<Real>] = lse == -kInfinity<Real> ? -lse : lse;
      own.tlse[i / kLanes<Real>][i % kLanes<Real>] = 0;
    }
    for (const auto& [tensor, to] : {std::pair{&p_.q, q_}, {&p_.tq, tq_}}) {
      if (!tensor->present) continue;
      head_.load_rows(*tensor, p_.dim, panel, rows_);
      rows_to_lanes(rows_, p_.dim, panel, lanes_in(to, index));
    }
  }

  void load(core::Span keys) const {
    head_.load_block(keys, k_, v_);
    if (p_.tk.present) head_.load_keys(p_.tk, p_.dim, keys, tk_);
    if (p_.tv.present) head_.load_keys(p_.tv, p_.value_dim, keys, tv_);
  }

  /// `first` is where the patch's keys lie in the block.
  void attend(const Patch<Real>& patch, int index, int first) const {
    const ProductSize scoring{patch.keys.size(), p_.dim, patch.panel.vectors};
    const Real scale = narrowed<Real>(p_.scale);
    const auto score = [&](Matrix<Real> to, Matrix<Real> keys, Matrix<Real> queries) {
      add_product(to, scale, Scalars(keys).from(first), lanes_in(queries, index), scoring);
    };
    for (const Matrix<Real> each : {weights_, tangents_})
      std::memset(each.data, 0, scoring.rows * each.pitch * sizeof(V));
    score(weights_, k_, q_);
    if (p_.tq.present) score(tangents_, k_, tq_);
    if (p_.tk.present) score(tangents_, tk_, q_);
    weigh(patch, state(index));

    const auto accumulate = [&](Matrix<Real> factors, Matrix<Real> values) {
      scoring_.drop(patch, factors);
      add_product(lanes_in(tout_, index), 1, Scalars(values).transposed().from(0, first), factors,
                  {p_.value_dim, scoring.rows, scoring.vectors});
    };
    accumulate(tangents_, v_);
    if (p_.tv.present) accumulate(weights_, tv_);
  }

  /// From the scores and T, to P and P * T.
  void weigh(const Patch<Real>& patch, State& own) const {
    scoring_.add_terms(patch, weights_);
    scoring_.uncap(patch, tangents_);
    if (patch.ragged)
      patch.lanes.visibility.mask(weights_, patch.keys, patch.panel.vectors, -kInfinity<Real>);
    V sums[kPatchVectors] = {};
    patch.transform(weights_, [&](V score, int key, int v) {
      const V exponent = score - own.lse[v];
      const V weight = exp<Real>(exponent > 0 ? V{} : exponent);
      sums[v] += tangents_[key][v] = weight == 0 ? V{} : weight * tangents_[key][v];
      return weight;
    });
    for (int v = 0; v < patch.panel.vectors; ++v) own.tlse[v] += sums[v];
  }

  [[gnu::noinline]] static void add_product(Matrix<Real> to, Real factor, Scalars<Real> left,
                                            Matrix<Real> right, ProductSize size) {
    const Matrix<Real> sums{to.data, kPatchVectors};
    multiply(left, Matrix<Real>{right.data, kPatchVectors}, size,
             [=](int64_t row, int64_t v, V sum) { sums[row][v] += factor * sum; });
  }

  void finish(const Panel& panel, int index) const {
    lanes_to_rows(lanes_in(tout_, index), p_.value_dim, panel, rows_);
    V* out = rows_[kPanelRows];
    for (int i = 0; i < panel.rows; ++i) {
      const int64_t row = panel.first + i;
      const Real tlse = state(index).tlse[i / kLanes<Real>][i % kLanes<Real>];
      const bool sees = state(index).lse[i / kLanes<Real>][i % kLanes<Real>] != kInfinity<Real>;
      load_row<Real>(p_.out, head_.row(p_.out, row), p_.value_dim, out);
      for (int64_t d = 0; d < value_vectors_; ++d)
        out[d] = sees ? rows_[i][d] - tlse * out[d] : V{};
      store_row<Real>(p_.tout, head_.row(p_.tout, row), p_.value_dim, out);
      head_.store_number(p_.tlse, row, sees ? tlse : 0);
    }
  }

  const core::Problem& p_;
  const Task& task_;
  Head<Real> head_;
  Scoring<Real> scoring_;
  int64_t dim_vectors_, value_vectors_;
  Matrix<Real> q_, tq_, tout_, states_;  // a row for each panel
  Matrix<Real> k_, tk_, v_, tv_, weights_, tangents_, rows_;
};

}  // namespace anyattn::cpu::ANYATTN_ISA

// The forward pass on a CPU.
//
// A panel keeps Q and O transposed, a row to a lane, so both products broadcast numbers from K or V
// as they lie, and no head size needs padding.
#pragma once

#include <cstdint>

#include "cpu/runs.h"
#include "cpu/scoring.h"
#include "cpu/tasks.h"

namespace anyattn::cpu::ANYATTN_ISA {

/// With `kFewRows`, for decoding, the tile has too few rows to fill a vector. Q and O then stay as
/// they are, and the products run along the head instead.
template <class Real, bool kFewRows>
class Forward {
  using V = Vector<Real>;
  static constexpr int kPanelVectors = kFewRows ? 1 : kPatchVectors;
  static constexpr int kPanelRows = kPanelVectors * kLanes<Real>;

 public:
  Forward(const Task& task, Arena& arena)
      : p_(task.problem),
        task_(task),
        head_(p_, task.batch, task.kv_head),
        scoring_(p_, arena),
        runs_(p_, arena),
        scale_(narrowed<Real>(p_.scale * head_.descale_in(p_.q_descales) *
                              head_.descale_in(p_.k_descales))),
        gain_(narrowed<Real>(p_.v_descale * head_.descale_in(p_.v_descales))),
        dim_vectors_(vectors_for<Real>(p_.dim)),
        value_vectors_(vectors_for<Real>(p_.value_dim)) {
    const auto panels = core::ceil_div<int64_t>(task.end_row - task.first_row, kPanelRows);
    q_ = arena.matrix<Real>(panels, kPanelRows * dim_vectors_);
    out_ = arena.matrix<Real>(panels, kPanelRows * value_vectors_);
    states_ = arena.matrix<Real>(panels, core::ceil_div(sizeof(State), sizeof(V)));
    k_ = arena.spread_matrix<Real>(kBlockKeys + kSpareRows, p_.dim);
    v_ = arena.spread_matrix<Real>(kBlockKeys, p_.value_dim);
    v_transposed_ = room_for_transposed<Real>(arena, kBlockKeys, p_.value_dim);
    scores_ = arena.matrix<Real>(kBlockKeys, kPanelVectors);
    rows_ = arena.matrix<Real>(kPanelRows, greater(dim_vectors_, value_vectors_));
  }

  void run() const {
    const int64_t end = core::clamp(head_.live_rows(), task_.first_row, task_.end_row);
    runs_.for_each(
        head_, task_.first_row, end, {0, p_.keys},
        [&](const Head<Real>& head, int64_t first, int64_t next) { mainloop(head, first, next); });
    head_.clear_rows(p_.out, p_.value_dim, end, task_.end_row, rows_[0]);
    for (int64_t row = end; row < task_.end_row; ++row) {
      head_.store_number(p_.lse, row, head_.sink_of(row));
      head_.store_number(p_.row_max, row, -kInfinity<Real>);
    }
  }

 private:
  struct State {
    OnlineSoftmax<Real> softmax;
    Lanes<Real> lanes;
  };

  /// As factors. With few rows they stay in `k_` and `v_`.
  struct Block {
    Left<Real> k, v_transposed;
  };

  [[nodiscard]] State& state(int index) const { return *reinterpret_cast<State*>(states_[index]); }
  [[nodiscard]] Matrix<Real> q(int index) const {
    return {q_[index], kFewRows ? dim_vectors_ : kPanelVectors};
  }
  [[nodiscard]] Matrix<Real> out(int index) const {
    return {out_[index], kFewRows ? value_vectors_ : kPanelVectors};
  }

  void mainloop(const Head<Real>& head, int64_t first, int64_t end) const {
    const auto for_each_panel = [&](auto visit) {
      head.template for_each_panel<kPanelRows>(first, end, visit);
    };
    for_each_panel([&](const Panel& panel, int index) { start(head, panel, index); });
    Block block;
    scoring_.template for_each_patch<kPanelRows>(
        head, first, end, head.seen_by_any(first, end),
        [&](core::Span slots) { block = load(head, slots); },
        [&](int index) { return &state(index).lanes; },
        [&](const Patch<Real>& patch, int index, int place) {
          attend(patch, index, block, place);
        });
    for_each_panel([&](const Panel& panel, int index) { finish(head, panel, index); });
  }

  void start(const Head<Real>& head, const Panel& panel, int index) const {
    std::memset(out_[index], 0, out_.pitch * sizeof(V));
    state(index).softmax.reset();
    for (int i = 0; p_.sinks.present && i < panel.rows; ++i)
      state(index).softmax.start_with(i, head.sink_of(panel.first + i));
    state(index).lanes.describe(p_, head, panel);
    head.load_rows(p_.q, p_.dim, panel, kFewRows ? q(index) : rows_);
    if (kFewRows) return;
    rows_to_lanes(rows_, p_.dim, panel, q(index));
    as_right(q(index), p_.dim, panel.vectors, q(index));
  }

  [[nodiscard]] Block load(const Head<Real>& head, core::Span keys) const {
    head.load_block(keys, k_, v_);
    if (kFewRows) return {};
    return {as_left(k_, keys.size(), p_.dim),
            transposed_as_left(v_, keys.size(), p_.value_dim, v_transposed_)};
  }

  /// `first` is where the patch's keys lie in the block.
  void attend(const Patch<Real>& patch, int index, const Block& block, int first) const {
    const Panel& panel = patch.panel;
    const int keys = patch.keys.size();
    score(panel, q(index), block, first, keys);
    scoring_.add_terms(patch, scores_);
    if (patch.ragged)
      patch.lanes.visibility.mask(scores_, patch.keys, panel.vectors, -kInfinity<Real>);
    state(index).softmax.advance(scores_, keys, panel.vectors);
    scoring_.drop(patch, scores_);
    accumulate(panel, index, block, first, keys);
  }

  /// scores = scale * K Q^T
  [[gnu::noinline]] void score(const Panel& panel, Matrix<Real> queries, const Block& block,
                               int first, int keys) const {
    const Real scale = scale_;
    const Matrix<Real> scores{scores_.data, kPanelVectors};
    if constexpr (kFewRows) {
      for (int key = 0; key < keys; ++key) {
        scores[key][0] = V{};
        for (int row = 0; row < panel.rows; ++row) {
          scores[key][0][row] = scale * dot<Real>(queries[row], k_[first + key], dim_vectors_);
        }
      }
    } else {
      multiply(block.k.from(first), Matrix<Real>{queries.data, kPanelVectors},
               {keys, p_.dim, panel.vectors},
               [=](int64_t key, int64_t v, V sum) { scores[key][v] = scale * sum; });
    }
  }

  /// O = correction * O + weights^T V
  [[gnu::noinline]] void accumulate(const Panel& panel, int index, const Block& block, int first,
                                    int keys) const {
    const Matrix<Real> weights{scores_.data, kPanelVectors}, o = out(index);
    const V* correction = state(index).softmax.correction;
    if constexpr (kFewRows) {
      multiply(
          Scalars(weights).transposed(), v_.from(first), {panel.rows, keys, value_vectors_},
          [=](int64_t row, int64_t d, V sum) { o[row][d] = o[row][d] * correction[0][row] + sum; });
    } else {
      multiply(block.v_transposed.from(0, first), as_right(weights, keys, panel.vectors, weights),
               {p_.value_dim, keys, panel.vectors},
               [=](int64_t d, int64_t v, V sum) { o[d][v] = o[d][v] * correction[v] + sum; });
    }
  }

  void finish(const Head<Real>& head, const Panel& panel, int index) const {
    const OnlineSoftmax<Real>& softmax = state(index).softmax;
    if (!kFewRows) lanes_to_rows(out(index), p_.value_dim, panel, rows_);
    for (int i = 0; i < panel.rows; ++i) {
      V* values = (kFewRows ? out(index) : rows_)[i];
      const Real inverse = softmax.inverse(i);
      for (int64_t d = 0; d < value_vectors_; ++d)
        values[d] = inverse == 0 ? V{} : values[d] * inverse * gain_;
      store_row<Real>(p_.out, head.row(p_.out, panel.first + i), p_.value_dim, values);
      if (p_.lse.present) head.store_number(p_.lse, panel.first + i, softmax.lse(i));
      head.store_number(p_.row_max, panel.first + i, softmax.largest(i));
    }
  }

  const core::Problem& p_;
  const Task& task_;
  Head<Real> head_;
  Scoring<Real> scoring_;
  Runs<Real> runs_;
  Real scale_, gain_;
  int64_t dim_vectors_, value_vectors_;
  Matrix<Real> q_, out_, states_;  // a row for each panel
  Matrix<Real> k_, v_, v_transposed_, scores_, rows_;
};

}  // namespace anyattn::cpu::ANYATTN_ISA

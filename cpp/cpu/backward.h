// The backward pass on a CPU.
//
//   P  = exp(scale * Q K^T - lse)      dV = P^T dO
//   dS = P * (dO V^T - delta)          dK = scale * dS^T Q
//   delta = rowsum(dO * O) - dlse      dQ = scale * dS K
//
// A task sweeps tiles of rows over blocks of keys, as the forward pass does. A task of the query
// side has one tile, and keeps dQ. One of the key side keeps dK and dV for its keys through all the
// tiles that see them, and if it has the whole head, each tile's dQ too.
#pragma once

#include <cstdint>

#include "cpu/head.h"
#include "cpu/tasks.h"

namespace anyattn::cpu::ANYATTN_ISA {

template <class Real>
class Backward {
  using V = Vector<Real>;
  static constexpr int kPanelRows = kPatchVectors * kLanes<Real>;

 public:
  static void launch(const core::Launch& launch) { run_tasks(launch, run_in_scratch<Backward>); }

  Backward(const Task& task, Arena& arena)
      : p_(task.problem),
        task_(task),
        of_keys_(task.side == core::Side::kKeys),
        wants_dq_(!of_keys_ || task.whole),
        dim_vectors_(vectors_for<Real>(p_.dim)),
        value_vectors_(vectors_for<Real>(p_.value_dim)) {
    const int64_t panels = task.tile.queries / kPanelRows;
    const int64_t keys = of_keys_ ? task.end_row - task.first_row : 0;
    q_rows_ = arena.spread_matrix<Real>(task.tile.queries, p_.dim);
    dout_rows_ = arena.spread_matrix<Real>(task.tile.queries, p_.value_dim);
    q_ = arena.matrix<Real>(panels, kPanelRows * dim_vectors_);
    dout_ = arena.matrix<Real>(panels, kPanelRows * value_vectors_);
    dq_ = arena.matrix<Real>(panels, kPanelRows * dim_vectors_);
    states_ = arena.matrix<Real>(panels, sizeof(State) / sizeof(V));
    k_ = arena.spread_matrix<Real>(kBlockKeys, p_.dim);
    v_ = arena.spread_matrix<Real>(kBlockKeys, p_.value_dim);
    weights_ = arena.matrix<Real>(kBlockKeys, kPatchVectors);
    slopes_ = arena.matrix<Real>(kBlockKeys, kPatchVectors);
    spare_ = arena.matrix<Real>(1, greater(dim_vectors_, value_vectors_));
    dk_ = arena.zeros<Real>(p_.dk.present ? keys : 0, dim_vectors_);
    dv_ = arena.zeros<Real>(p_.dv.present ? keys : 0, value_vectors_);
  }

  void run() const {
    const Head<Real> owner(p_, task_.batch, task_.kv_head);
    if (!of_keys_) {
      sweep(owner, task_.first_row, task_.end_row, {0, p_.keys});
      return;
    }
    const core::Span keys{static_cast<int32_t>(task_.first_row),
                          static_cast<int32_t>(task_.end_row)};
    const core::Batch sharers = p_.sharers(core::Side::kKeys);
    for (int64_t i = 0; i < sharers.product(); ++i) {
      const core::Batch at{task_.batch.outer + i / sharers.inner,
                           task_.batch.inner + i % sharers.inner};
      const Head<Real> head(p_, at, task_.kv_head);
      const core::Span queries = head.band().transposed().seen_by_any(keys);
      // Tiles start on multiples of their size, so that a key's sums do not depend on its task.
      const int64_t tile = task_.tile.queries;
      const int64_t end = task_.whole ? head.rows() : head.first_row_of(queries.end);
      int64_t row = task_.whole ? 0 : head.first_row_of(queries.begin) / tile * tile;
      for (; row < end; row += tile) sweep(head, row, lesser(row + tile, head.rows()), keys);
    }
    store_keys(owner, p_.dk, p_.dim, dk_, scale_of<Real>(p_));
    store_keys(owner, p_.dv, p_.value_dim, dv_, 1);
  }

 private:
  struct State {
    V lse[kPatchVectors], delta[kPatchVectors];
    Visibility<Real> visibility;
  };

  [[nodiscard]] State& state(int index) const { return *reinterpret_cast<State*>(states_[index]); }
  ANYATTN_INLINE static Matrix<Real> lanes(V* data) { return {data, kPatchVectors}; }

  /// One tile of rows, over the keys that it sees of `keys`.
  void sweep(const Head<Real>& head, int64_t first, int64_t end_row, core::Span keys) const {
    const int64_t end = core::clamp(head.live_rows(), first, end_row);
    const auto for_each_panel = [&](auto visit) {
      head.template for_each_panel<kPanelRows>(first, end, visit);
    };

    for_each_panel([&](const Panel& panel, int index) { start(head, panel, index); });
    keys = head.band().seen_by_any(head.queries_of(first, end)).within(keys);
    head.for_each_block(keys, [&](core::Span block) {
      head.load_keys(p_.k, p_.dim, block, k_);
      head.load_keys(p_.v, p_.value_dim, block, v_);
      for_each_panel([&](const Panel& panel, int index) { attend(head, panel, index, block); });
    });
    if (!wants_dq_) return;
    for_each_panel([&](const Panel& panel, int index) { store_dq(head, panel, index); });
    head.clear_rows(p_.dq, p_.dim, end, end_row, spare_[0]);
  }

  void start(const Head<Real>& head, const Panel& panel, int index) const {
    const Matrix<Real> q_rows = q_rows_.from(index * kPanelRows),
                       dout_rows = dout_rows_.from(index * kPanelRows);
    head.load_rows(p_.q, p_.dim, panel, q_rows);
    head.load_rows(p_.dout, p_.value_dim, panel, dout_rows);
    for (int i = 0; i < panel.rows;
         ++i) {  // a query that sees no key passes nothing on, not even NaN
      if (head.sees_keys(panel.first + i)) continue;
      std::memset(q_rows[i], 0, dim_vectors_ * sizeof(V));
      std::memset(dout_rows[i], 0, value_vectors_ * sizeof(V));
    }
    rows_to_lanes(q_rows, p_.dim, panel, lanes(q_[index]));
    rows_to_lanes(dout_rows, p_.value_dim, panel, lanes(dout_[index]));
    if (wants_dq_) std::memset(dq_[index], 0, dq_.pitch * sizeof(V));

    State& mine = state(index);
    head.describe(panel, mine.visibility);
    for (int i = 0; i < panel.vectors * kLanes<Real>; ++i) {
      const int64_t row = panel.first + lesser(i, panel.rows - 1);
      const auto scalar = [&](const core::Operand& tensor) {
        return tensor.present ? *reinterpret_cast<const Real*>(head.row(tensor, row)) : 0;
      };
      load_row<Real>(p_.out, head.row(p_.out, row), p_.value_dim, spare_[0]);
      mine.lse[i / kLanes<Real>][i % kLanes<Real>] = scalar(p_.lse);
      mine.delta[i / kLanes<Real>][i % kLanes<Real>] =
          dot<Real>(dout_rows[i], spare_[0], value_vectors_) - scalar(p_.dlse);
    }
  }

  void attend(const Head<Real>& head, const Panel& panel, int index, core::Span block) const {
    const auto [keys, masked] = head.part_of(block, panel);
    if (keys.empty()) return;
    const Matrix<Real> k = k_.from(keys.begin - block.begin), v = v_.from(keys.begin - block.begin);
    const State& mine = state(index);

    product(Scalars(k), q_[index], {keys.size(), p_.dim, panel.vectors}, weights_.data);
    product(Scalars(v), dout_[index], {keys.size(), p_.value_dim, panel.vectors}, slopes_.data);
    differentiate(mine, keys.size(), panel.vectors);
    if (masked) {
      mine.visibility.mask(weights_, keys, panel.vectors, 0);
      mine.visibility.mask(slopes_, keys, panel.vectors, 0);
    }

    if (wants_dq_) {
      add_product(Scalars(k).transposed(), slopes_, {p_.dim, keys.size(), panel.vectors},
                  lanes(dq_[index]));
    }
    const int64_t key = keys.begin - task_.first_row, row = int64_t{index} * kPanelRows;
    if (of_keys_ && p_.dk.present) {
      add_product(Scalars(slopes_), q_rows_.from(row), {keys.size(), panel.rows, dim_vectors_},
                  dk_.from(key));
    }
    if (of_keys_ && p_.dv.present) {
      add_product(Scalars(weights_), dout_rows_.from(row),
                  {keys.size(), panel.rows, value_vectors_}, dv_.from(key));
    }
  }

  [[gnu::noinline]] static void product(Scalars<Real> a, V* b, ProductSize size, V* c) {
    multiply(a, lanes(b), size, [=](int64_t row, int64_t v, V sum) { lanes(c)[row][v] = sum; });
  }

  [[gnu::noinline]] static void add_product(Scalars<Real> a, Matrix<Real> b, ProductSize size,
                                            Matrix<Real> c) {
    multiply(a, b, size, [=](int64_t row, int64_t v, V sum) { c[row][v] += sum; });
  }

  /// Turns Q K^T into P, and dO V^T into dS. A huge lse has lost the digits that would keep the
  /// exponent from being positive, so that is clamped.
  void differentiate(const State& mine, int keys, int vectors) const {
    const Real scale = scale_of<Real>(p_);
    for (int v = 0; v < vectors; ++v) {
      const V lse = mine.lse[v], delta = mine.delta[v];
      for (int key = 0; key < keys; ++key) {
        const V weight = exp<Real>(lesser(lanes(weights_.data)[key][v] * scale - lse, V{}));
        lanes(weights_.data)[key][v] = weight;
        lanes(slopes_.data)[key][v] = weight * (lanes(slopes_.data)[key][v] - delta);
      }
    }
  }

  void store_dq(const Head<Real>& head, const Panel& panel, int index) const {
    lanes_to_rows(lanes(dq_[index]), p_.dim, panel, q_rows_);
    for (int i = 0; i < panel.rows; ++i) {
      for (int64_t d = 0; d < dim_vectors_; ++d) q_rows_[i][d] *= scale_of<Real>(p_);
      store_row<Real>(p_.dq, head.row(p_.dq, panel.first + i), p_.dim, q_rows_[i]);
    }
  }

  void store_keys(const Head<Real>& head, const core::Operand& tensor, int32_t columns,
                  Matrix<Real> sums, Real factor) const {
    for (int64_t key = task_.first_row; tensor.present && key < task_.end_row; ++key) {
      std::byte* address = head.key(tensor, static_cast<int32_t>(key));
      V* row = sums[key - task_.first_row];
      if (tensor.accumulates) load_row<Real>(tensor, address, columns, spare_[0]);
      for (int64_t d = 0; d < sums.pitch; ++d)
        row[d] = row[d] * factor + (tensor.accumulates ? spare_[0][d] : V{});
      store_row<Real>(tensor, address, columns, row);
    }
  }

  const core::Problem& p_;
  const Task& task_;
  bool of_keys_, wants_dq_;
  int64_t dim_vectors_, value_vectors_;
  Matrix<Real> q_rows_, dout_rows_;        // the tile, a row for each row
  Matrix<Real> q_, dout_, dq_, states_;    // the tile, a row for each panel
  Matrix<Real> k_, v_, weights_, slopes_;  // a row for each key of the block
  Matrix<Real> dk_, dv_;                   // a row for each key of the task
  Matrix<Real> spare_;
};

}  // namespace anyattn::cpu::ANYATTN_ISA

// Recomputing the weights and their gradient, for a tile of rows over blocks of keys.
//
//   P  = exp(scores - lse)
//   dS = P * (dO V^T - delta)
//   delta = rowsum(dO * O) - dlse
#pragma once

#include <cstdint>

#include "cpu/scoring.h"

namespace anyattn::cpu::ANYATTN_ISA {

/// `spare` has room for a row of out.
template <class Real>
Real delta_of(const core::Problem& p, const Head<Real>& head, int64_t row, const Vector<Real>* dout,
              Vector<Real>* spare) {
  load_row<Real>(p.out, head.row(p.out, row), p.value_dim, spare);
  const Real dlse = p.dlse.present ? *reinterpret_cast<const Real*>(head.row(p.dlse, row)) : 0;
  return dot<Real>(dout, spare, vectors_for<Real>(p.value_dim)) - dlse;
}

/// A row with no logit at all gets +inf, which gives every score a weight of 0.
template <class Real>
Real lse_of(const core::Problem& p, const Head<Real>& head, int64_t row) {
  const Real lse = *reinterpret_cast<const Real*>(head.row(p.lse, row));
  return lse == -kInfinity<Real> ? kInfinity<Real> : lse;
}

template <class Real>
class Slopes {
  using V = Vector<Real>;

 public:
  static constexpr int kPanelRows = kPatchVectors * kLanes<Real>;

  Slopes(const core::Problem& problem, int64_t rows, Arena& arena)
      : scoring(problem, arena),
        q_rows(arena.spread_matrix<Real>(rows, problem.dim)),
        dout_rows(arena.spread_matrix<Real>(rows, problem.value_dim)),
        weights(arena.matrix<Real>(kBlockKeys, kPatchVectors)),
        slopes(arena.matrix<Real>(kBlockKeys, kPatchVectors)),
        p_(problem) {
    const int64_t panels = rows / kPanelRows;
    q_ = arena.matrix<Real>(panels, kPanelRows * vectors_for<Real>(p_.dim));
    dout_ = arena.matrix<Real>(panels, kPanelRows * vectors_for<Real>(p_.value_dim));
    states_ = arena.matrix<Real>(panels, core::ceil_div(sizeof(State), sizeof(V)));
    k_ = arena.spread_matrix<Real>(kBlockKeys, p_.dim);
    v_ = arena.spread_matrix<Real>(kBlockKeys, p_.value_dim);
    spare_ = arena.matrix<Real>(1, vectors_for<Real>(p_.value_dim));
  }

  /// Takes rows that are not padding over what they see of `keys`. For each patch it leaves P,
  /// before dropout, and dS, after the softcap, and calls use(patch, panel's index, patch's k).
  template <class Use>
  ANYATTN_INLINE void sweep(const Head<Real>& head, int64_t first, int64_t end, core::Span keys,
                            Use use) const {
    keys = keys & head.seen_by_any(first, end);
    if (keys.empty()) return;
    head.template for_each_panel<kPanelRows>(
        first, end, [&](const Panel& panel, int index) { start(head, panel, index); });
    scoring.template for_each_patch<kPanelRows>(
        head, first, end, keys, k_, v_, [&](int index) { return &state(index).lanes; },
        [&](const Patch<Real>& patch, int index, int place) {
          differentiate(patch, index, place);
          use(patch, index, k_.from(place));
        });
  }

  ANYATTN_INLINE static Matrix<Real> lanes(V* data) { return {data, kPatchVectors}; }

  const Scoring<Real> scoring;
  const Matrix<Real> q_rows, dout_rows;  ///< The tile, a row for each row
  const Matrix<Real> weights, slopes;    ///< A row for each key of the patch

 private:
  struct State {
    V lse[kPatchVectors], delta[kPatchVectors];
    Lanes<Real> lanes;
  };

  [[nodiscard]] State& state(int index) const { return *reinterpret_cast<State*>(states_[index]); }

  void start(const Head<Real>& head, const Panel& panel, int index) const {
    const Matrix<Real> q = q_rows.from(index * kPanelRows),
                       dout = dout_rows.from(index * kPanelRows);
    head.load_rows(p_.q, p_.dim, panel, q);
    head.load_rows(p_.dout, p_.value_dim, panel, dout);
    // A query that sees no key passes nothing on, not even NaN.
    for (int i = 0; i < panel.rows; ++i) {
      if (!head.seen_by(panel.first + i).empty()) continue;
      std::memset(q[i], 0, vectors_for<Real>(p_.dim) * sizeof(V));
      std::memset(dout[i], 0, vectors_for<Real>(p_.value_dim) * sizeof(V));
    }
    rows_to_lanes(q, p_.dim, panel, lanes(q_[index]));
    rows_to_lanes(dout, p_.value_dim, panel, lanes(dout_[index]));

    State& mine = state(index);
    mine.lanes.describe(p_, head, panel);
    for (int i = 0; i < panel.vectors * kLanes<Real>; ++i) {
      const int64_t row = panel.first + lesser(i, panel.rows - 1);
      const Real lse = lse_of(p_, head, row);
      mine.lse[i / kLanes<Real>][i % kLanes<Real>] = lse;
      mine.delta[i / kLanes<Real>][i % kLanes<Real>] =
          lse == kInfinity<Real> ? 0 : delta_of(p_, head, row, dout[i], spare_[0]);
    }
  }

  /// `first` is where the patch's keys lie in the block.
  void differentiate(const Patch<Real>& patch, int index, int first) const {
    const int keys = patch.keys.size(), vectors = patch.panel.vectors;
    product(Scalars(k_.from(first)), q_[index], {keys, p_.dim, vectors}, weights.data);
    product(Scalars(v_.from(first)), dout_[index], {keys, p_.value_dim, vectors}, slopes.data);
    Real scale = narrowed<Real>(p_.scale);
    if (!p_.has_plain_scores()) {
      patch.transform(weights, [=](V x, int, int) { return x * scale; });
      scale = 1;
      scoring.add_terms(patch, weights);
      scoring.drop(patch, slopes);
    }
    exponentiate(state(index), scale, keys, vectors);
    if (patch.ragged) {
      patch.lanes.visibility.mask(weights, patch.keys, vectors, 0);
      patch.lanes.visibility.mask(slopes, patch.keys, vectors, 0);
    }
  }

  [[gnu::noinline]] static void product(Scalars<Real> a, V* b, ProductSize size, V* c) {
    multiply(a, lanes(b), size, [=](int64_t row, int64_t v, V sum) { lanes(c)[row][v] = sum; });
  }

  /// Turns the scores into P, and dP into dS. A huge lse has lost the digits that would keep the
  /// exponent from being positive, so that is clamped.
  void exponentiate(const State& mine, Real scale, int keys, int vectors) const {
    const Matrix<Real> p = lanes(weights.data), ds = lanes(slopes.data);
    for (int v = 0; v < vectors; ++v) {
      const V lse = mine.lse[v], delta = mine.delta[v];
      for (int key = 0; key < keys; ++key) {
        const V weight = exp<Real>(lesser(p[key][v] * scale - lse, V{}));
        p[key][v] = weight;
        ds[key][v] = weight * (ds[key][v] - delta);
      }
    }
  }

  const core::Problem& p_;
  Matrix<Real> q_, dout_, states_;  // the tile, a row for each panel
  Matrix<Real> k_, v_, spare_;
};

}  // namespace anyattn::cpu::ANYATTN_ISA

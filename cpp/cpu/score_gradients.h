// Recomputing the weights and their gradient, for a tile of rows over blocks of keys.
//
//   P  = exp(scores - lse)
//   dS = P * (dO V^T - delta)
//   delta = rowsum(dO * O) - dlse
#pragma once

#include <cstdint>

#include "core/families/cpu.h"
#include "cpu/runs.h"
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
class ScoreGradients {
  using V = Vector<Real>;

 public:
  static constexpr int kPanelRows = kPatchVectors * kLanes<Real>;

  /// With `transposes_k`, the mainloop also gives the factor that dQ needs.
  ScoreGradients(const core::Problem& problem, int64_t rows, bool transposes_k, Arena& arena)
      : scoring(problem, arena),
        runs(problem, arena),
        q_rows(arena.spread_matrix<Real>(rows, problem.dim)),
        dout_rows(arena.spread_matrix<Real>(rows, problem.value_dim)),
        weights(arena.matrix<Real>(kBlockKeys, kPatchVectors)),
        ds(arena.matrix<Real>(kBlockKeys, kPatchVectors)),
        p_(problem),
        transposes_k_(transposes_k),
        has_terms_((core::features_of(problem) & ~core::kCpuPlainScores) != 0) {
    const int64_t panels = rows / kPanelRows;
    q_ = arena.matrix<Real>(panels, kPanelRows * vectors_for<Real>(p_.dim));
    dout_ = arena.matrix<Real>(panels, kPanelRows * vectors_for<Real>(p_.value_dim));
    states_ = arena.matrix<Real>(panels, core::ceil_div(sizeof(State), sizeof(V)));
    k_ = arena.spread_matrix<Real>(kBlockKeys + kSpareRows, p_.dim);
    v_ = arena.spread_matrix<Real>(kBlockKeys + kSpareRows, p_.value_dim);
    k_transposed_ = room_for_transposed<Real>(arena, kBlockKeys, p_.dim);
    spare_ = arena.matrix<Real>(1, vectors_for<Real>(p_.value_dim));
  }

  /// Takes one of `runs` over what its rows see of `keys`. For each patch it leaves P,
  /// before dropout, and dS, after the softcap, and calls use(patch, panel's index, patch's K^T).
  template <class Use>
  ANYATTN_INLINE void mainloop(const Head<Real>& head, int64_t first, int64_t end, core::Span keys,
                               Use use) const {
    keys = head.slots_of(keys) & head.seen_by_any(first, end);
    if (keys.empty()) return;
    head.template for_each_panel<kPanelRows>(
        first, end, [&](const Panel& panel, int index) { start(head, panel, index); });
    Block block;
    scoring.template for_each_patch<kPanelRows>(
        head, first, end, keys, [&](core::Span span) { block = load(head, span); },
        [&](int index) { return &state(index).lanes; },
        [&](const Patch<Real>& patch, int index, int place) {
          differentiate(patch, index, block, place);
          use(patch, index, transposes_k_ ? block.k_transposed.from(0, place) : Left<Real>{});
        });
  }

  ANYATTN_INLINE static Matrix<Real> lanes(V* data) { return {data, kPatchVectors}; }

  const Scoring<Real> scoring;
  const Runs<Real> runs;
  const Matrix<Real> q_rows, dout_rows;  ///< The tile's rows, each panel a right factor
  const Matrix<Real> weights, ds;        ///< A row for each key of the patch

 private:
  struct State {
    V lse[kPatchVectors], delta[kPatchVectors];
    Lanes<Real> lanes;
  };

  struct Block {
    Left<Real> k_transposed, k, v;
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
    if (kRoundsFactors && p_.dout.dtype != p_.q.dtype) round_as_factor(dout, panel);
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
    as_right(lanes(q_[index]), p_.dim, panel.vectors, lanes(q_[index]));
    as_right(lanes(dout_[index]), p_.value_dim, panel.vectors, lanes(dout_[index]));
    as_right(q, panel.rows, vectors_for<Real>(p_.dim), q);
    as_right(dout, panel.rows, vectors_for<Real>(p_.value_dim), dout);
  }

  /// delta must come from the same dO as dP, or they would not cancel.
  void round_as_factor(Matrix<Real> dout, const Panel& panel) const {
    for (int i = 0; i < panel.vectors * kLanes<Real>; ++i) {
      for (int64_t d = 0; d < vectors_for<Real>(p_.value_dim); ++d)
        dout[i][d] = BFloat16<Real>::widen(BFloat16<Real>::narrow(dout[i][d]));
    }
  }

  [[nodiscard]] Block load(const Head<Real>& head, core::Span keys) const {
    head.load_block(keys, k_, v_);
    return {
        transposes_k_ ? transposed_as_left(k_, keys.size(), p_.dim, k_transposed_) : Left<Real>{},
        as_left(k_, keys.size(), p_.dim), as_left(v_, keys.size(), p_.value_dim)};
  }

  /// `first` is where the patch's keys lie in the block.
  void differentiate(const Patch<Real>& patch, int index, const Block& block, int first) const {
    const int keys = patch.keys.size(), vectors = patch.panel.vectors;
    product(block.k.from(first), q_[index], {keys, p_.dim, vectors}, weights.data);
    product(block.v.from(first), dout_[index], {keys, p_.value_dim, vectors}, ds.data);
    Real scale = narrowed<Real>(p_.scale);
    if (has_terms_) {
      patch.transform(weights, [=](V x, int, int) { return x * scale; });
      scale = 1;
      scoring.add_terms(patch, weights);
      scoring.drop(patch, ds);
    }
    exponentiate(state(index), scale, keys, vectors);
    if (patch.ragged) {
      patch.lanes.visibility.mask(weights, patch.keys, vectors, 0);
      patch.lanes.visibility.mask(ds, patch.keys, vectors, 0);
    }
  }

  [[gnu::noinline]] static void product(Left<Real> a, V* b, ProductSize size, V* c) {
    multiply(a, lanes(b), size, [=](int64_t row, int64_t v, V sum) { lanes(c)[row][v] = sum; });
  }

  /// Turns the scores into P, and dP into dS. A huge lse has lost the digits that would keep the
  /// exponent from being positive, so that is clamped.
  void exponentiate(const State& mine, Real scale, int keys, int vectors) const {
    const Matrix<Real> p = lanes(weights.data), dp = lanes(ds.data);
    for (int v = 0; v < vectors; ++v) {
      const V lse = mine.lse[v], delta = mine.delta[v];
      for (int key = 0; key < keys; ++key) {
        const V weight = exp<Real>(lesser(p[key][v] * scale - lse, V{}));
        p[key][v] = weight;
        dp[key][v] = weight * (dp[key][v] - delta);
      }
    }
  }

  const core::Problem& p_;
  const bool transposes_k_, has_terms_;
  Matrix<Real> q_, dout_, states_;  // the tile, a row for each panel
  Matrix<Real> k_, v_, k_transposed_, spare_;
};

}  // namespace anyattn::cpu::ANYATTN_ISA

// Online softmax of a panel: a few vectors of queries, one to a lane. Scores have a row for each
// key, so maxima and sums run down columns, and no lane ever needs another.
#pragma once

#include <cstdint>

#include "core/problem/band.h"
#include "cpu/matrix.h"

namespace anyattn::cpu::ANYATTN_ISA {

/// The keys that each lane's query sees.
template <class Real>
struct Visibility {
  Vector<IntegerLike<Real>> first_key[kPatchVectors], end_key[kPatchVectors];
  core::Span any, all;  ///< What any of the queries sees, and what all do

  /// The queries come in order, from 0.
  void set(int query, core::Span keys) {
    any = query == 0 ? keys : any | keys, all = query == 0 ? keys : all & keys;
    first_key[query / kLanes<Real>][query % kLanes<Real>] = keys.begin;
    end_key[query / kLanes<Real>][query % kLanes<Real>] = keys.end;
  }

  /// Puts `filler` wherever a query does not see a key.
  void mask(Matrix<Real> scores, core::Span keys, int64_t vectors, Real filler) const {
    for (int key = keys.begin; key < keys.end; ++key) {
      Vector<Real>* row = scores[key - keys.begin];
      for (int v = 0; v < vectors; ++v) {
        row[v] = ((first_key[v] <= key) & (end_key[v] > key)) ? row[v] : splat(filler);
      }
    }
  }
};

template <class Real>
struct OnlineSoftmax {
  using V = Vector<Real>;

  V peak[kPatchVectors];  ///< The largest score so far
  V top[kPatchVectors];   ///< That, or the sink
  V sum[kPatchVectors];
  V correction[kPatchVectors];  ///< What the output so far must be multiplied by

  void reset() {
    for (int v = 0; v < kPatchVectors; ++v)
      peak[v] = top[v] = splat(-kInfinity<Real>), sum[v] = V{};
  }

  /// Gives a query a first logit, whose value is zero.
  void start_with(int query, Real sink) {
    top[query / kLanes<Real>][query % kLanes<Real>] = sink;
    sum[query / kLanes<Real>][query % kLanes<Real>] = sink == -kInfinity<Real> ? 0 : 1;
  }

  /// Turns a block's scores into weights, in place.
  void advance(Matrix<Real> scores, int keys, int64_t vectors) {
    for (int v = 0; v < vectors; ++v) {
      V even = peak[v], odd = peak[v];
      for (int key = 0; key < keys; key += 2) {
        even = greater(even, scores[key][v]);
        odd = greater(odd, scores[lesser(key + 1, keys - 1)][v]);
      }
      peak[v] = greater(even, odd);
      const V highest = greater(top[v], peak[v]);
      const V reference = highest == -kInfinity<Real> ? V{} : highest;
      V added{};
      for (int key = 0; key < keys; ++key) {
        added += scores[key][v] = exp<Real>(scores[key][v] - reference);
      }
      correction[v] = exp<Real>(top[v] - reference);
      sum[v] = sum[v] * correction[v] + added;
      top[v] = highest;
    }
  }

  /// What the finished output must be multiplied by: 0 for a query that saw no key.
  [[nodiscard]] Real inverse(int query) const {
    const Real total = sum[query / kLanes<Real>][query % kLanes<Real>];
    return total == 0 ? 0 : 1 / total;
  }

  [[nodiscard]] Real largest(int query) const {
    return peak[query / kLanes<Real>][query % kLanes<Real>];
  }

  [[nodiscard]] Real lse(int query) const {
    const int v = query / kLanes<Real>, lane = query % kLanes<Real>;
    return static_cast<Real>(top[v][lane] + __builtin_log(sum[v][lane]));
  }
};

}  // namespace anyattn::cpu::ANYATTN_ISA

// What the options do to a panel's scores, in either pass. Scores have a row for each key.
#pragma once

#include <cstdint>

#include "cpu/head.h"

namespace anyattn::cpu::ANYATTN_ISA {

/// What each of a panel's lanes sees, and needs to know of its query and its head.
template <class Real>
struct Lanes {
  using Words = Vector<uint32_t, Real>;

  Visibility<Real> visibility;
  Vector<Real> slopes[kPatchVectors];
  Vector<Real> later[kPatchVectors];  ///< How many queries after the panel's first
  Words query_words[kPatchVectors];
  core::DropoutWords<Words> key_words[kPatchVectors];

  void describe(const core::Problem& p, const Head<Real>& head, const Panel& panel) {
    head.describe(panel, visibility);
    if (!p.alibi_slopes.present && p.dropout.rate == 0) return;
    for (int i = 0; i < panel.vectors * kLanes<Real>; ++i) {
      const int64_t row = panel.first + lesser(i, panel.rows - 1);
      const int v = i / kLanes<Real>, lane = i % kLanes<Real>;
      if (p.alibi_slopes.present) {
        slopes[v][lane] = load_number<Real>(p.alibi_slopes, head.row(p.alibi_slopes, row));
        later[v][lane] = static_cast<Real>(head.query_of(row) - head.query_of(panel.first));
      }
      if (p.dropout.rate > 0) {
        const core::DropoutHead words = p.dropout_of(head.batch(), head.head_of(row));
        query_words[v][lane] = words.queries[head.query_of(row)];
        key_words[v].shift[lane] = words.keys.shift, key_words[v].salt[lane] = words.keys.salt;
      }
    }
  }
};

/// A panel's share of a block of keys.
template <class Real>
struct Patch {
  const Head<Real>& head;
  const Panel& panel;
  const Lanes<Real>& lanes;
  core::Span keys;  ///< As slots
  bool ragged;      ///< Some lane's keys end, or start, within it
  bool mixed;       ///< The mask has a False in it

  /// Where the patch's `key`-th key lies in its sequence.
  [[nodiscard]] ANYATTN_INLINE int32_t position(int key) const {
    return head.key_in(keys.begin + key);
  }

  /// Replaces each vector x of the scores by f(x, key, v), with keys counted from the patch's
  /// first.
  template <class F>
  ANYATTN_INLINE void transform(Matrix<Real> scores, F f) const {
    for (int key = 0; key < keys.size(); ++key) {
      for (int v = 0; v < panel.vectors; ++v) scores[key][v] = f(scores[key][v], key, v);
    }
  }
};

template <class Real>
class Scoring {
  using V = Vector<Real>;

 public:
  Scoring(const core::Problem& problem, Arena& arena) : p_(problem) {
    const bool loads = p_.bias.present || p_.mask.present || p_.draft_mask.present;
    rows_ = arena.spread_matrix<Real>(loads ? kPatchVectors * kLanes<Real> : 0, kBlockKeys);
    loaded_ = arena.matrix<Real>(loads ? kBlockKeys : 0, kPatchVectors);
    capped_ = arena.matrix<Real>(p_.softcap != 0 ? kBlockKeys : 0, kPatchVectors);
  }

  /// Takes rows in panels of `kRows` over `keys`. For each patch in which something is seen it
  /// calls visit(patch, panel's index, where the patch's keys lie in the block), after
  /// load_block(block). A block that no panel sees is never loaded.
  template <int kRows, class Load, class LanesOf, class Visit>
  ANYATTN_INLINE void for_each_patch(const Head<Real>& head, int64_t first, int64_t end,
                                     core::Span keys, Load load_block, LanesOf lanes_of,
                                     Visit visit) const {
    head.for_each_block(keys, [&](core::Span block) {
      bool loaded = false;
      head.template for_each_panel<kRows>(first, end, [&](const Panel& panel, int index) {
        const Patch<Real> seen = patch(head, panel, *lanes_of(index), block);
        if (seen.keys.empty()) return;
        if (!loaded) load_block(block);
        loaded = true;
        visit(seen, index, seen.keys.begin - block.begin);
      });
    });
  }

  /// Takes scaled scores through the softcap, the bias, ALiBi and the masks.
  void add_terms(const Patch<Real>& patch, Matrix<Real> scores) const {
    if (p_.softcap != 0) {
      const Real cap = narrowed<Real>(p_.softcap), inverse = narrowed<Real>(1 / p_.softcap);
      patch.transform(scores, [&](V x, int key, int v) {
        return cap * (capped_[key][v] = tanh<Real>(x * inverse));
      });
    }
    if (p_.bias.present) {
      const V hidden = splat(-kInfinity<Real>);
      load(p_.bias, 0, patch);
      patch.transform(scores, [&](V x, int key, int v) {
        return loaded_[key][v] <= Real{core::kHidingBias} ? hidden : x + loaded_[key][v];
      });
    }
    if (p_.alibi_slopes.present) {
      const int64_t first_query = patch.head.q_offset() + patch.head.query_of(patch.panel.first);
      patch.transform(scores, [&](V x, int key, int v) {
        const V distance =
            static_cast<Real>(first_query - patch.position(key)) + patch.lanes.later[v];
        return x - patch.lanes.slopes[v] * greater(distance, -distance);
      });
    }
    if (patch.mixed) hide(p_.mask, 0, patch, scores);
    if (p_.draft_mask.present) {
      const core::Span drafts = patch.head.draft_keys();
      Patch<Real> part = patch;
      part.keys = patch.keys & patch.head.slots_of(drafts);
      if (!part.keys.empty())
        hide(p_.draft_mask, drafts.begin, part, scores.from(part.keys.begin - patch.keys.begin));
    }
  }

  /// Takes dS back through the softcap of the last `add_terms`.
  void uncap(const Patch<Real>& patch, Matrix<Real> ds) const {
    if (p_.softcap == 0) return;
    patch.transform(
        ds, [&](V x, int key, int v) { return x * (1 - capped_[key][v] * capped_[key][v]); });
  }

  /// Dropout does the same to the weights and to their gradient.
  void drop(const Patch<Real>& patch, Matrix<Real> values) const {
    if (p_.dropout.rate == 0) return;
    const uint32_t threshold = p_.dropout.threshold();
    const auto gain = static_cast<Real>(p_.dropout.gain());
    patch.transform(values, [&](V x, int key, int v) {
      const auto product =
          patch.lanes.query_words[v] * patch.lanes.key_words[v][patch.position(key)];
      return __builtin_convertvector(product > threshold, Vector<IntegerLike<Real>>) ? x * gain
                                                                                     : V{};
    });
  }

 private:
  /// It has no keys if none can be seen.
  [[nodiscard]] Patch<Real> patch(const Head<Real>& head, const Panel& panel,
                                  const Lanes<Real>& lanes, core::Span block) const {
    const core::Span keys = lanes.visibility.any & block;
    Patch<Real> patch{head, panel, lanes, keys, !lanes.visibility.all.covers(keys), false};
    if (!p_.mask.present || keys.empty()) return patch;
    uint8_t most = 0, least = 1;
    for (int i = 0; i < panel.rows && (most == 0 || least != 0); ++i) {
      const auto* row = reinterpret_cast<const uint8_t*>(head.row(p_.mask, panel.first + i));
      const auto scan = [&](auto position) {
        for (int slot = keys.begin; slot < keys.end; ++slot) {
          const uint8_t shows = row[position(slot) * p_.mask.strides.column];
          most = greater(most, shows), least = lesser(least, shows);
        }
      };
      // Apart, so that the second is vectorised.
      head.has_list() ? scan([&](int slot) { return head.key_in(slot); })
                      : scan([](int slot) { return slot; });
    }
    if (most == 0) patch.keys = {};
    patch.mixed = least == 0;
    return patch;
  }

  /// Here and below, `first_key` is the key that the tensor's first column stands for.
  static void load_columns(const core::Operand& tensor, int32_t first_key, const Patch<Real>& patch,
                           int row, V* to) {
    const std::byte* start = patch.head.row(tensor, patch.panel.first + row);
    const auto address = [&](int key) {
      return start +
             (patch.position(key) - first_key) * tensor.strides.column * size_of(tensor.dtype);
    };
    const int keys = patch.keys.size();
    if (patch.position(keys - 1) - patch.position(0) == keys - 1)
      return load_row<Real>(tensor, address(0), keys, to);
    to[(keys - 1) / kLanes<Real>] = V{};
    for (int key = 0; key < keys; ++key)
      to[key / kLanes<Real>][key % kLanes<Real>] = load_number<Real>(tensor, address(key));
  }

  void hide(const core::Operand& mask, int32_t first_key, const Patch<Real>& patch,
            Matrix<Real> scores) const {
    const V hidden = splat(-kInfinity<Real>);
    load(mask, first_key, patch);
    patch.transform(scores, [&](V x, int key, int v) { return loaded_[key][v] != 0 ? x : hidden; });
  }

  void load(const core::Operand& tensor, int32_t first_key, const Patch<Real>& patch) const {
    const Panel& panel = patch.panel;
    const int keys = patch.keys.size();
    for (int i = 0; i < panel.vectors * kLanes<Real>; ++i) {
      if (i < panel.rows) {
        load_columns(tensor, first_key, patch, i, rows_[i]);
      } else {
        std::memcpy(rows_[i], rows_[i - 1], vectors_for<Real>(keys) * sizeof(V));
      }
    }
    rows_to_lanes(rows_, keys, panel, loaded_);
  }

  const core::Problem& p_;
  Matrix<Real> rows_;             // of the bias or the mask, as it lies
  Matrix<Real> loaded_, capped_;  // like the scores
};

}  // namespace anyattn::cpu::ANYATTN_ISA

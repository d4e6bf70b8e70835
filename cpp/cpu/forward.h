// The forward pass on a CPU.
//
// A task is a tile of the rows that share one key head: its group's query heads, query by query.
// Each block of K and V is converted once into scratch memory, and then serves every panel of the
// tile. A panel keeps Q and O transposed, a row to a lane, so both products broadcast numbers from
// K or V as they lie, and no head size needs padding.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernel.h"
#include "cpu/matrix.h"
#include "cpu/rows.h"
#include "cpu/softmax.h"
#include "cpu/thread_pool.h"

namespace anyattn::cpu::ANYATTN_ISA {

/// With `kFewRows`, for decoding, the tile has too few rows to fill a vector. Q and O then stay as
/// they are, and the products run along the head instead.
template <class Real, bool kFewRows>
class Forward {
  using V = Vector<Real>;
  using Softmax = OnlineSoftmax<Real>;
  static constexpr int kWidth = kLanes<Real>;
  static constexpr int kPanelVectors = kFewRows ? 1 : kPatchVectors;
  static constexpr int kPanelRows = kPanelVectors * kWidth;
  static constexpr int kRowsAhead = 8;  // to prefetch

 public:
  static void launch(const core::Launch& launch) {
    Arena sizing(nullptr);
    const Forward sized(launch, sizing);
    const int64_t heads = launch.problem.sequence_heads() / sized.group_;
    run_tasks(launch, {heads * sized.tiles_per_head(), sizing.used(), run_task});
  }

 private:
  struct Panel {
    Matrix<Real> q, out;
    Softmax& softmax;
    int first_row, rows;  // within the tile
    int64_t vectors;
  };

  Forward(const core::Launch& launch, Arena& arena)
      : p_(launch.problem),
        tile_(launch.tile),
        group_(p_.group_size()),
        dim_vectors_(vectors_for<Real>(p_.dim)),
        value_vectors_(vectors_for<Real>(p_.value_dim)) {
    const int64_t panels =
        core::ceil_div<int64_t>(lesser<int64_t>(tile_.queries, head_rows()), kPanelRows);
    const int64_t keys = lesser<int64_t>(tile_.keys, p_.keys);
    q_ = arena.matrix<Real>(panels, kPanelRows * dim_vectors_);
    out_ = arena.matrix<Real>(panels, kPanelRows * value_vectors_);
    softmax_ = arena.matrix<Real>(panels, sizeof(Softmax) / sizeof(V));
    k_ = arena.spread_matrix<Real>(keys, p_.dim);
    v_ = arena.spread_matrix<Real>(keys, p_.value_dim);
    scores_ = arena.matrix<Real>(keys, kPanelVectors);
    untransposed_ = arena.matrix<Real>(kWidth, greater(dim_vectors_, value_vectors_));
  }

  static void run_task(const core::Launch& launch, int64_t index, std::byte* scratch) {
    Arena arena(scratch);
    Forward(launch, arena).run(index);
  }

  [[nodiscard]] int64_t head_rows() const { return p_.queries * group_; }
  [[nodiscard]] int64_t tiles_per_head() const {
    return core::ceil_div<int64_t>(head_rows(), tile_.queries);
  }

  void run(int64_t index) {
    const int64_t head = index / tiles_per_head(), sequence = head / p_.kv_heads;
    batch_ = {sequence / p_.batch.inner, sequence % p_.batch.inner};
    kv_head_ = head % p_.kv_heads;
    first_row_ =
        (tiles_per_head() - 1 - index % tiles_per_head()) * tile_.queries;  // longest first
    rows_ = static_cast<int>(lesser<int64_t>(tile_.queries, head_rows() - first_row_));
    band_ = p_.band(batch_);

    for (int row = 0; row < rows_; row += kPanelRows) start(panel_at(row));
    // Blocks end on multiples of their size, so that a row's sums do not depend on its tile.
    const core::Span keys = band_.seen_by_any(queries_of(0, rows_));
    for (core::Span block{keys.begin, keys.begin}; block.end < keys.end;) {
      block.begin = block.end;
      block.end += lesser(tile_.keys - block.begin % tile_.keys, keys.end - block.begin);
      load_block(p_.k, p_.dim, block, k_);
      load_block(p_.v, p_.value_dim, block, v_);
      for (int row = 0; row < rows_; row += kPanelRows) attend(panel_at(row), block);
    }
    for (int row = 0; row < rows_; row += kPanelRows) finish(panel_at(row));
  }

  [[nodiscard]] Panel panel_at(int row) const {
    const int index = row / kPanelRows, rows = lesser(kPanelRows, rows_ - row);
    return {.q = {q_[index], kFewRows ? dim_vectors_ : kPanelVectors},
            .out = {out_[index], kFewRows ? value_vectors_ : kPanelVectors},
            .softmax = *reinterpret_cast<Softmax*>(softmax_[index]),
            .first_row = row,
            .rows = rows,
            .vectors = vectors_for<Real>(rows)};
  }

  [[nodiscard]] int32_t query_of(int row) const {
    return static_cast<int32_t>((first_row_ + row) / group_);
  }
  [[nodiscard]] core::Span queries_of(int row, int count) const {
    return {query_of(row), query_of(row + count - 1) + 1};
  }
  [[nodiscard]] std::byte* address(const core::Operand& tensor, int row) const {
    return tensor.row(batch_, query_of(row), kv_head_ * group_ + (first_row_ + row) % group_);
  }

  /// Lanes past the last row repeat it.
  void start(const Panel& panel) const {
    panel.softmax.reset();
    std::memset(panel.out.data, 0, out_.pitch * sizeof(V));
    for (int v = 0; v < panel.vectors; ++v) {
      for (int lane = 0; lane < kWidth; ++lane) {
        const int row = lesser(panel.first_row + v * kWidth + lane, rows_ - 1);
        prefetch_row(p_.q, address(p_.q, lesser(row + kRowsAhead, rows_ - 1)), p_.dim);
        load_row<Real>(p_.q, address(p_.q, row), p_.dim,
                       (kFewRows ? panel.q : untransposed_)[lane]);
        panel.softmax.set_visible(v * kWidth + lane, band_.seen_by(query_of(row)));
      }
      for (int64_t d = 0; !kFewRows && d < dim_vectors_; ++d) {
        transpose<Real>(untransposed_[0] + d, untransposed_.pitch, panel.q[d * kWidth] + v,
                        kPanelVectors);
      }
    }
  }

  void load_block(const core::Operand& tensor, int32_t columns, core::Span keys,
                  Matrix<Real> to) const {
    for (int key = keys.begin; key < keys.end; ++key) {
      const int ahead = key + lesser(kRowsAhead, p_.keys - 1 - key);
      prefetch_row(tensor, tensor.row(batch_, ahead, kv_head_), columns);
      load_row<Real>(tensor, tensor.row(batch_, key, kv_head_), columns, to[key - keys.begin]);
    }
  }

  void attend(const Panel& panel, core::Span block) const {
    const core::Span queries = queries_of(panel.first_row, panel.rows);
    const core::Span seen = band_.seen_by_any(queries), plain = band_.seen_by_all(queries);
    const core::Span keys{greater(block.begin, seen.begin), lesser(block.end, seen.end)};
    if (keys.empty()) return;
    const int first = keys.begin - block.begin, count = keys.end - keys.begin;

    score(panel, k_.from(first), count);
    if (keys.begin < plain.begin || keys.end > plain.end)
      panel.softmax.mask(scores_, keys, panel.vectors);
    panel.softmax.advance(scores_, count, panel.vectors);
    accumulate(panel, v_.from(first), count);
  }

  /// scores = scale * K Q^T
  [[gnu::noinline]] void score(const Panel& panel, Matrix<Real> k, int keys) const {
    const auto scale =
        static_cast<Real>(core::clamp<double>(p_.scale, -kLargest<Real>, kLargest<Real>));
    const Matrix<Real> scores{scores_.data, kPanelVectors};
    if constexpr (kFewRows) {
      for (int key = 0; key < keys; ++key) {
        scores[key][0] = V{};
        for (int row = 0; row < panel.rows; ++row) {
          V products{};
          for (int64_t d = 0; d < dim_vectors_; ++d) products += panel.q[row][d] * k[key][d];
          scores[key][0][row] = scale * sum_of_lanes<Real>(products);
        }
      }
    } else {
      multiply(Scalars(k), {panel.q.data, kPanelVectors}, {keys, p_.dim, panel.vectors},
               [=](int64_t key, int64_t v, V sum) { scores[key][v] = scale * sum; });
    }
  }

  /// O = correction * O + weights^T V
  [[gnu::noinline]] void accumulate(const Panel& panel, Matrix<Real> values, int keys) const {
    const Matrix<Real> weights{scores_.data, kPanelVectors}, out = panel.out;
    const V* correction = panel.softmax.correction;
    if constexpr (kFewRows) {
      multiply(Scalars(weights).transposed(), values, {panel.rows, keys, value_vectors_},
               [=](int64_t row, int64_t d, V sum) {
                 out[row][d] = out[row][d] * correction[0][row] + sum;
               });
    } else {
      multiply(Scalars(values).transposed(), weights, {p_.value_dim, keys, panel.vectors},
               [=](int64_t d, int64_t v, V sum) { out[d][v] = out[d][v] * correction[v] + sum; });
    }
  }

  void finish(const Panel& panel) const {
    for (int v = 0; v < panel.vectors; ++v) {
      for (int64_t d = 0; !kFewRows && d < value_vectors_; ++d) {
        transpose<Real>(panel.out[d * kWidth] + v, kPanelVectors, untransposed_[0] + d,
                        untransposed_.pitch);
      }
      const V inverse = panel.softmax.inverse(v);
      for (int lane = 0; lane < lesser(kWidth, panel.rows - v * kWidth); ++lane) {
        const int row = panel.first_row + v * kWidth + lane;
        V* values = (kFewRows ? panel.out : untransposed_)[lane];
        for (int64_t d = 0; d < value_vectors_; ++d) {
          values[d] = inverse[lane] == 0 ? V{} : values[d] * inverse[lane];
        }
        store_row<Real>(p_.out, address(p_.out, row), p_.value_dim, values);
        if (p_.lse.present) {
          *reinterpret_cast<Real*>(address(p_.lse, row)) = panel.softmax.lse(v * kWidth + lane);
        }
      }
    }
  }

  const core::Problem& p_;
  Tile tile_;
  int64_t group_, dim_vectors_, value_vectors_;
  Matrix<Real> q_, out_, softmax_;  // a row for each panel
  Matrix<Real> k_, v_, scores_, untransposed_;

  // The task in hand.
  core::Batch batch_;
  int64_t kv_head_ = 0, first_row_ = 0;
  int rows_ = 0;
  core::Band band_{};
};

}  // namespace anyattn::cpu::ANYATTN_ISA

// The end of a split-KV kernel's work: out and lse, or a partial result in the workspace.
#pragma once

#include <cstdint>

#include "attention/forward.cuh"
#include "attention/packed_rows.cuh"
#include "attention/store.cuh"
#include "core/families/split_kv.h"

namespace anyattn::attention {

/// Joins a row's softmaxes over two sets of keys. `batch_invariant` needs the same arithmetic in a
/// CTA that goes through several segments as in the combine kernel, so both use this.
struct Fold {
  Partial whole;
  float earlier_factor, later_factor;

  ANYATTN_DEVICE Fold(Partial earlier, Partial later, float scale) {
    const float top = fmaxf(earlier.reference, later.reference);
    earlier_factor = earlier.factor_for(top, scale), later_factor = later.factor_for(top, scale);
    whole = {top, (*this)(earlier.sum, later.sum)};
  }

  /// For sums of weighted values.
  ANYATTN_DEVICE float operator()(float earlier, float later) const {
    return fmaf(later, later_factor, earlier * earlier_factor);
  }
};

/// A warp's result: 16 of a work's rows from `first_row` on, and their columns from `first_column`.
template <int kColumns>
struct PackedResult {
  tile::Accumulator<kColumns>& out;
  Partials partials;
  tile::PerRow scales;  ///< The softmax's
  int first_row, first_column = 0;
};

/// Some rounded partial results, as RowsAt takes them.
struct RoundedRows {
  uint32_t first, step;
  int32_t rows;
};

ANYATTN_DEVICE int64_t offset_of_row(const core::Operand& tensor, const RoundedRows& at, int row) {
  return (at.first + row * at.step) * tensor.strides.token;
}

class PartialResults {
 public:
  explicit PartialResults(const core::Launch& launch)
      : PartialResults(launch, launch.own<core::SplitKvSchedule>()) {}

  /// See core::SplitKvSchedule::rounds_partials.
  ANYATTN_INLINE bool are_rounded() const { return outs_.dtype != core::DType::kFloat32; }

  ANYATTN_DEVICE core::PartialRow& row(uint32_t index) const {
    return isa::in_global(rows_)[index];
  }
  template <class Element = float>
  ANYATTN_DEVICE Element* out(uint32_t index) const {
    return isa::in_global(reinterpret_cast<Element*>(outs_.data)) + uint64_t{index} * pitch();
  }

  /// Adds in the sum over earlier keys. All who read a row's must have done so before any `finish`.
  /// With `kLean` it has few loads in flight, for a warp that has few registers to spare.
  template <bool kLean = false, int kColumns>
  ANYATTN_DEVICE void resume(const PackedWork& work, PackedResult<kColumns>& result) const {
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const uint32_t index =
          index_of(work, min(result.first_row + tile::row_of(half), work.packed.rows - 1));
      const core::PartialRow earlier = row(index);
      const Fold fold({earlier.reference, earlier.sum}, result.partials[half], result.scales[half]);
      result.partials[half] = fold.whole;
      for_each_pair<kLean>(index, result, true, [&](float2* pair, int n) {
        const float2 x = *pair;
        result.out.at(half, n) = fold(x.x, result.out.at(half, n));
        result.out.at(half, n + 1) = fold(x.y, result.out.at(half, n + 1));
      });
    }
  }

  /// `write(rows, columns)` stores out, once `result` holds it.
  template <int kColumns, class Write>
  ANYATTN_DEVICE void finish(const PackedWork& work, PackedResult<kColumns>& result,
                             const core::Problem& p, Write write) const {
    if (!isa::uniform(work.completes)) return put(work, result);
    const PackedRows mine = work.packed.from(result.first_row);
    const auto sink_of = [&](int half) {
      return real_of(p.sinks, p.sinks_for(mine.batch), mine.head_of(tile::row_of(half)));
    };
    const tile::PerRow lse = normalise(result.out, RowTotals::of(result.partials, result.scales),
                                       work.descales.values, min(mine.rows, tile::kWarpRows),
                                       work.live_rows - result.first_row, p.sinks.present, sink_of);
    write(RowsAt<PackedRows>{p.out, mine, result.first_column},
          core::clamp(p.value_dim - result.first_column, 0, kColumns));
    if (result.first_column == 0 && p.lse.present) RowsAt<PackedRows>{p.lse, mine}.store(lse);
  }

  /// Where they `are_rounded`, this takes the place of `finish` for a work that does not complete.
  template <int kColumns, class Write>
  ANYATTN_DEVICE void put_rounded(const PackedWork& work, PackedResult<kColumns>& result,
                                  Write write) const {
    result.out.scale_rows(RowTotals::of(result.partials, result.scales).inverse);
    const RoundedRows rows{index_of(work, result.first_row), work.partial_step,
                           work.packed.rows - result.first_row};
    write(RowsAt<RoundedRows>{outs_, rows, result.first_column}, pitch() - result.first_column);
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) put_softmax(work, result, half);
  }

 private:
  PartialResults(const core::Launch& launch, const core::SplitKvSchedule& own)
      : rows_(launch.at(own.partial_rows)),
        outs_{.data = launch.at(own.partial_outs),
              .strides = {.token = own.partial_pitch(launch.problem)},
              .dtype = own.partial_dtype(launch.problem)} {}

  ANYATTN_DEVICE int32_t pitch() const { return static_cast<int32_t>(outs_.strides.token); }

  ANYATTN_DEVICE static uint32_t index_of(const PackedWork& work, int row) {
    return work.partial + row * work.partial_step;
  }

  template <bool kLean = false, int kColumns, class Visit>
  ANYATTN_DEVICE void for_each_pair(uint32_t index, const PackedResult<kColumns>& result,
                                    bool exists, Visit visit) const {
    const int count = exists ? tile::elements_before(max(pitch() - result.first_column, 0)) : 0;
    float* first = out(index) + result.first_column + tile::column_of(0);
#pragma unroll
    for (int n = 0; n < kColumns / 4; n += 2) {
      if (kLean && n % 8 == 0) __syncwarp();
      if (n < count) visit(reinterpret_cast<float2*>(first + tile::across(n)), n);
    }
  }

  template <int kColumns>
  ANYATTN_DEVICE void put(const PackedWork& work, const PackedResult<kColumns>& result) const {
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const int mine = result.first_row + tile::row_of(half);
      const uint32_t index = index_of(work, mine);
      for_each_pair(index, result, mine < work.packed.rows, [&](float2* pair, int n) {
        *pair = {result.out.at(half, n), result.out.at(half, n + 1)};
      });
      put_softmax(work, result, half);
    }
  }

  template <int kColumns>
  ANYATTN_DEVICE void put_softmax(const PackedWork& work, const PackedResult<kColumns>& result,
                                  int half) const {
    const int mine = result.first_row + tile::row_of(half);
    if (mine >= work.packed.rows || result.first_column + tile::quad_lane() != 0) return;
    const auto [reference, sum] = mine < work.live_rows ? result.partials[half] : Partial{};
    row(index_of(work, mine)) = {reference, sum, result.scales[half], work.descales.values};
  }

  core::PartialRow* rows_;
  core::Operand outs_;
};

}  // namespace anyattn::attention

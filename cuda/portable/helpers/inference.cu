#include <algorithm>
#include <cmath>
#include <cstdint>

#include "attention/real.cuh"
#include "core/appending.h"
#include "core/merging.h"
#include "portable/helpers/chunks.cuh"
#include "portable/helpers/inference.h"

namespace anyattn::portable {
namespace {

using attention::with_input_type;
using core::Appending;
using core::Merging;

/// Whether a tensor that has one more axis, of this stride, still fits a tensor map.
bool is_dense(const core::Operand& tensor, int64_t stride, int64_t columns) {
  return tensor.fits_tensor_map(columns) &&
         stride * size_of(tensor.dtype) % core::kRowAlignment == 0;
}

/// A row's first chunks are its key's, and the others its value's.
struct AppendRows {
  Appending a;
  int64_t key_columns = core::round_up<int64_t>(a.k.dim, kChunk);
  bool dense_keys = is_dense(a.k), dense_values = is_dense(a.v);

  static bool is_dense(const Appending::Half& half) {
    return half.from.fits_tensor_map(half.dim) &&
           portable::is_dense(half.cache, half.page_stride, half.dim);
  }

  __device__ void operator()(Chunk at) const {
    const Appending::Place place = a.place_of(at.batch, static_cast<int32_t>(at.token));
    if (!place.exists) return;
    const bool of_keys = at.column < key_columns, dense = of_keys ? dense_keys : dense_values;
    const Appending::Half& half = of_keys ? a.k : a.v;
    const auto column = static_cast<int32_t>(of_keys ? at.column : at.column - key_columns);

    Elements<float> chunk = with_input_type(half.from.dtype, [&]<class T>(T) {
      const T* row = half.from.row_of<const T>(at.batch, at.token, at.head);
      const int64_t stride = half.from.strides.column;
      Elements<float> given = load_chunk(row + column * stride, stride, half.dim - column, dense);
      if (column < 2 * half.pairs) turn(given, column, row, a.angles_of(place));
      return given;
    });
    const auto store = [&]<class T>(T) {
      const int64_t stride = half.cache.strides.column;
      T* row = reinterpret_cast<T*>(half.cache.data) + Appending::offset_of(half, place, at.head);
      store_chunk(chunk.values, row + column * stride, stride, half.dim - column, dense);
    };
    if (half.cache.dtype != core::DType::kFloat8) return with_input_type(half.cache.dtype, store);
    const float descale = half.descales.present
                              ? attention::real_of(half.descales, place.sequence, at.head)
                              : static_cast<float>(half.descale);
#pragma unroll
    for (float& x : chunk.values) x /= descale;
    store(fp8{});
  }

  template <class T>
  __device__ void turn(Elements<float>& chunk, int32_t column, const T* key, int64_t angles) const {
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      if (column + i >= 2 * a.k.pairs) break;
      const Appending::Turn turn = a.turn_of(column + i);
      const auto of = [&](const core::Operand& table) {
        return attention::real_at(table,
                                  angles * table.strides.token + turn.pair * table.strides.column);
      };
      const auto partner = static_cast<float>(key[turn.partner * a.k.from.strides.column]);
      chunk.values[i] = chunk.values[i] * of(a.cos) + turn.sign * partner * of(a.sin);
    }
  }
};

struct MergeRows {
  Merging m;
  bool dense;  // all the parts, and out

  __device__ void operator()(const Chunk& at) const {
    float top = -INFINITY, total = 0, sums[kChunk] = {};
    for (int s = 0; s < m.stack_count; ++s) {
      const Merging::Stack& stack = m.stacks[s];
      const float* lse = stack.lse.row_of<const float>(at.batch, at.token, at.head);
      for (int64_t i = 0; i < stack.count; ++i) top = fmaxf(top, lse[i * stack.lse_step]);
    }
    if (top == -INFINITY) top = 0;
    for (int s = 0; s < m.stack_count; ++s) {
      with_input_type(m.stacks[s].out.dtype, [&]<class T>(T) {
        if (dense && at.column + kChunk <= m.extents.column) {
          add<T, true>(m.stacks[s], at, top, total, sums);
        } else {
          add<T, false>(m.stacks[s], at, top, total, sums);
        }
      });
    }
    const float inverse = total == 0 ? 0 : 1 / total;
#pragma unroll
    for (float& x : sums) x *= inverse;
    with_input_type(m.out.dtype,
                    [&]<class T>(T) { store_chunk<T>(sums, m.out, at, m.extents.column, dense); });
    if (m.lse.present && at.column == 0)
      *m.lse.row_of<float>(at.batch, at.token, at.head) = top + logf(total);
  }

  /// The loop has no branch for whole chunks, so several parts' loads are in flight at once.
  template <class T, bool kWhole>
  __device__ void add(const Merging::Stack& stack, const Chunk& at, float top, float& total,
                      float (&sums)[kChunk]) const {
    const int64_t stride = stack.out.strides.column;
    const float* lse = stack.lse.row_of<const float>(at.batch, at.token, at.head);
    const T* out = stack.out.row_of<const T>(at.batch, at.token, at.head) + at.column * stride;
#pragma unroll(kWhole ? 4 : 1)
    for (int64_t i = 0; i < stack.count; ++i, lse += stack.lse_step, out += stack.out_step) {
      const Elements<float> part =
          load_chunk(out, stride, kWhole ? kChunk : m.extents.column - at.column, kWhole);
      const float weight = __expf(*lse - top);
      total += weight;
#pragma unroll
      for (int j = 0; j < kChunk; ++j)
        sums[j] = weight == 0 ? sums[j] : fmaf(weight, part.values[j], sums[j]);
    }
  }
};

}  // namespace

void append(const Appending& appending, const core::Device& device, const Context& context) {
  const runtime::OnDevice current(device.index);
  const AppendRows rows{appending};
  for_each_chunk(appending.extents(rows.key_columns + appending.v.dim), device.index, context,
                 rows);
}

void merge(const Merging& merging, const core::Device& device, const Context& context) {
  const runtime::OnDevice current(device.index);
  const int64_t columns = merging.extents.column;
  const bool dense =
      merging.out.fits_tensor_map(columns) &&
      std::all_of(merging.stacks, merging.stacks + merging.stack_count,
                  [&](const auto& x) { return is_dense(x.out, x.out_step, columns); });
  for_each_chunk(merging.extents, device.index, context, MergeRows{merging, dense});
}

}  // namespace anyattn::portable

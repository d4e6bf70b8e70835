// GQA packing: a KV head's rows are its queries, each with all its query heads.
#pragma once

#include <cstdint>

#include "attention/descales.cuh"
#include "core/families/split_kv.h"

namespace anyattn::attention {

/// Some of those rows, as RowsAt takes them.
struct PackedRows {
  core::Batch batch;
  int32_t first_token, first_head;  ///< Of the sequence, and of the KV head's group
  core::Divisor group;
  int32_t first, rows;

  ANYATTN_DEVICE int32_t query_of(int row) const { return (first + row) / group; }
  ANYATTN_DEVICE int32_t head_of(int row) const { return first_head + (first + row) % group; }

  /// Those from `row` on.
  ANYATTN_DEVICE PackedRows from(int row) const {
    return {batch, first_token, first_head, group, first + row, rows - row};
  }
};

ANYATTN_DEVICE int64_t offset_of_row(const core::Operand& tensor, const PackedRows& at, int row) {
  return tensor.offset(at.batch, at.first_token + at.query_of(row), at.head_of(row));
}

ANYATTN_DEVICE core::Chunks chunks_of(const core::Band& band, int64_t shift,
                                      const core::Problem& p) {
  return {p.chunk, shift, band.columns().begin};
}

/// The keys that some of a sequence's queries may see.
ANYATTN_DEVICE Span keys_of(const core::Band& band, int64_t shift, Span queries,
                            const core::Problem& p) {
  Span keys = band.seen_by_any(queries);
  if (p.chunk != 0 && !keys.empty())
    keys = keys & chunks_of(band, shift, p).seen_by_any(queries & band.rows());
  return keys.empty() ? Span{} : keys;
}

/// Problem::sequence waits for each of a sequence's lengths in turn. This brings them into L1
/// together.
ANYATTN_DEVICE void prefetch_lengths(const core::Problem& p, core::Batch batch) {
  const auto word = [](const core::Operand& array, core::Batch at, int64_t token, bool exists) {
    return array.present && exists
               ? *isa::in_global(reinterpret_cast<const uint32_t*>(array.row(at, token, 0)))
               : 0;
  };
  const bool real = p.has(batch);
  const uint32_t words[] = {word(p.cu_seqlens_q, {}, real ? batch.inner : 0, true),
                            word(p.cu_seqlens_k, {}, batch.inner, real),
                            word(p.kv_lengths, batch, 0, real), word(p.q_lengths, batch, 0, real)};
  isa::pretend_to_use(words[0] | words[1] | words[2] | words[3]);
}

/// All but its place in the schedule.
template <bool kPrefetches = true>
ANYATTN_DEVICE core::SplitSequence read_sequence(const core::Problem& p, core::Batch batch) {
  if (kPrefetches) prefetch_lengths(p, batch);
  const core::Sequence sequence = p.sequence(core::Side::kQueries, batch);
  return {static_cast<int32_t>(batch.outer),
          static_cast<int32_t>(batch.inner),
          sequence.rows.first,
          sequence.rows.size,
          sequence.band,
          sequence.shift,
          sequence.columns.first};
}

/// From `begin` to `end` out of `whole`.
struct Portion {
  uint32_t begin, end, whole;

  /// As much of `count` things. Portions that adjoin get runs that do.
  ANYATTN_DEVICE Span of(int count) const {
    const float each = __fdividef(count, whole);
    const auto before = [&](uint32_t part) {
      return part >= whole ? count : min(static_cast<int>(fmaf(part, each, 0.5F)), count);
    };
    return {before(begin), before(end)};
  }
};

/// Which of a sequence's works one is.
struct SplitPlace {
  uint32_t kv_head;
  int32_t first_row;
  uint32_t split;
  Portion portion;  ///< Of the tile's blocks of keys
};

/// A split-KV kernel's work: a tile of packed rows, and some of the keys that they see.
struct PackedWork {
  PackedRows packed;  ///< Padding included. It has none after the last work.
  int32_t live_rows;  ///< Those that are not padding
  int32_t kv_head;
  int32_t first_key;  ///< The sequence's, in k's tokens
  Span columns;       ///< The keys, as they are cut into blocks
  Span seen;          ///< Those that may be read. They end alike.
  Span unmasked;      ///< The blocks of which all the rows see everything
  core::Band band;
  int64_t shift;
  Descales descales;
  /// Where the first row's partial result lies, and the step to the next row's.
  uint32_t partial, partial_step;
  bool is_only_tile;  ///< Of its KV head, so that no other work reads its keys
  bool resumes;       ///< Whether that holds the sum over earlier keys
  bool completes;     ///< Whether this work makes out and lse. Otherwise it writes there.
  bool continues;     ///< Whether the tile index has another work

  ANYATTN_DEVICE core::Batch batch() const { return packed.batch; }

  /// One of the tile's rows. Those that are padding copy the last that is not.
  ANYATTN_DEVICE int live(int row) const { return min(row, live_rows - 1); }
};

ANYATTN_DEVICE void narrow_to_ranges(Span& keys, Span& clear, const PackedRows& packed,
                                     Span queries, const core::Problem& p) {
  Span any, all = clear;
  queries = uniform(queries);
#pragma unroll 1
  for (int first = queries.begin; first < queries.end; first += isa::kLanes) {
    const int query = min(first + isa::lane_index(), queries.end - 1);
    const Span range = p.key_range(packed.batch, packed.first_token + query);
    any = any | range, all = all & range;
  }
#pragma unroll 1
  for (int step = 1; step < isa::kLanes; step *= 2) {
    const auto theirs = [&](Span mine) {
      return Span{isa::shuffle_xor(mine.begin, step), isa::shuffle_xor(mine.end, step)};
    };
    any = any | theirs(any), all = all & theirs(all);
  }
  keys = keys & uniform(any), clear = uniform(all);
}

/// The keys that any of a work's rows sees, and those that all do, whatever `mask` says.
struct VisibleKeys {
  Span any, all;
};

/// A whole warp asks, for a work that has live rows.
ANYATTN_DEVICE VisibleKeys visible_keys(const PackedWork& work, const core::Problem& p) {
  const Span queries{work.packed.query_of(0), work.packed.query_of(work.live_rows - 1) + 1};
  Span keys = work.band.seen_by_any(queries), clear = work.band.seen_by_all(queries);
  if (p.chunk != 0) {
    const core::Chunks chunks = chunks_of(work.band, work.shift, p);
    keys = keys & chunks.seen_by_any(queries), clear = clear & chunks.seen_by_all(queries);
  }
  if (p.draft_mask.present) clear.end = min(clear.end, work.band.columns().end - p.draft_keys);
  if (p.has_key_range()) narrow_to_ranges(keys, clear, work.packed, queries, p);
  return {keys, clear};
}

}  // namespace anyattn::attention

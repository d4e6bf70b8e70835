// A validated call, as plain data that a kernel can take by value.
#pragma once

#include <array>
#include <cstdint>

#include "core/problem/arithmetic.h"
#include "core/problem/band.h"
#include "core/problem/dropout.h"
#include "core/problem/operand.h"

namespace anyattn::core {

enum class Pass : uint8_t { kForward, kBackward, kJvp };

/// Whose tokens are a kernel's rows: what it holds, and writes a result for, while the other
/// side's tokens, its columns, stream past. out and dq belong to the queries, dk and dv to the
/// keys.
enum class Side : uint8_t { kQueries, kKeys };

/// The tokens of a tensor that belong to a sequence, its padding included.
struct TokenRange {
  int32_t first = 0;
  int32_t size = 0;
};

/// One sequence, seen from one side. The band counts from the start of each token range.
struct Sequence {
  TokenRange rows, columns;
  Band band;
  Chunks chunks;
  int64_t shift = 0;  ///< Row i and column i + shift are at the same position
};

/// A paged tensor has a page for each place along its inner batch axis.
struct Pages {
  int64_t count = 0;
  int32_t size = 0;  ///< In tokens
  Divisor by_size{size};

  bool operator==(const Pages&) const = default;
};

/// The shape of `indices`. Each block of queries has a list of the blocks of keys that it sees.
struct KeyLists {
  int32_t length = 0;  ///< The entries in each
  Divisor heads;       ///< The adjacent query heads that share one
  Divisor query_block, key_block;

  bool operator==(const KeyLists&) const = default;
};

/// A bias at or below this counts as -inf, since models write masks as -1e9 or the type's minimum.
inline constexpr float kHidingBias = -0x1p29F;

struct Problem {
  /// A varlen side also has the tokens before its first offset and those after its last. They are
  /// two more sequences, numbered after the others, that are all padding.
  static constexpr int64_t kGaps = 2;

  /// `dq_accum` and `dbias_accum` are padded to whole fragments of this size.
  static constexpr int kAccumRows = 16, kAccumColumns = 8;

  /// A GPU summarises `mask` and `key_range` in mask blocks of this many queries or keys.
  /// `packed_bias` is padded to whole ones.
  static constexpr int kMaskBlock = 64;
  /// The keys of a row of `mask_bits` are padded to a multiple of this.
  static constexpr int kMaskKeys = 128;

  Pass pass = Pass::kForward;
  Batch batch;  ///< With a varlen side, only the inner axis is used
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int32_t queries = 0;  ///< The size of the token axis: on a varlen side, all sequences' together
  int32_t keys = 0;
  int32_t dim = 0;
  int32_t value_dim = 0;

  Operand q, k, v, out, lse;
  Operand row_max;  ///< Like lse
  Operand dout, dlse, dq, dk, dv;
  Operand tq, tk, tv, tout, tlse;  ///< Tangents
  Operand lse_delta;  ///< Workspace, for a kernel that asks for it: four floats for each query
  Operand dq_accum;   ///< Likewise: dq in float32, while many CTAs add to it
  Operand dq_states;  ///< Likewise: a word for each block of it, 0 until that is written
  Operand q_offsets;  ///< Replaces `q_offset` when present
  Operand q_lengths, kv_lengths, kv_starts;
  Operand cu_seqlens_q, cu_seqlens_k;  ///< Indexed as tokens
  Operand page_table;                  ///< Likewise
  Pages pages;

  Operand bias, dbias, mask;
  Operand range_starts, range_ends;  ///< Indexed by q's tokens, as is `draft_mask`
  Operand draft_mask;
  /// Its tokens are blocks of queries, its heads count lists, and its columns are their entries.
  Operand indices;
  KeyLists lists;
  Operand alibi_slopes, sinks, dsinks;
  Operand q_descales, k_descales, v_descales;  ///< Their heads are the keys'
  Operand seeds, dropout_offsets;  ///< Replace `dropout`'s own when present. Indexed as tokens.
  Operand numbering;               ///< Has no memory: a sequence's offset in it is its number

  // Workspace of a GPU: `mask` and `key_range` as its kernels read them. See
  // attention/prepared_mask.cuh.
  Operand mask_bits, query_mask_blocks, key_mask_blocks;
  Operand ranges, key_bounds, query_bounds;
  // Workspace of a shared-bias kernel. See attention/packed_bias.cuh.
  Operand packed_bias, dbias_accum;

  double scale = 0;  ///< Times q's and k's descales, if those are numbers
  double v_descale = 1;
  bool has_q_offset = false;  ///< Otherwise each sequence's last query lines up with its last key
  int64_t q_offset = 0;
  WindowBounds window;
  bool has_v_dim = false;  ///< v is the start of each row of k, and dv is added into dk
  bool deterministic = false;
  bool batch_invariant = false;
  int32_t draft_keys = 0;  ///< The columns of `draft_mask`, which stand for a sequence's last keys
  bool tf32 = false;       ///< Whether a GPU may round float32 factors to TF32
  int64_t chunk = 0;       ///< 0 for none
  int64_t num_splits = 0;  ///< Likewise
  double softcap = 0;      ///< Likewise
  Dropout dropout;
  int64_t first_number = 0;  ///< Of this launch's sequences
  /// The caller's bias is the same for all keys. A copy then repeats it for kRowAlignment bytes.
  bool flat_bias = false;

  [[nodiscard]] ANYATTN_INLINE bool has_key_range() const {
    return range_starts.present || range_ends.present;
  }

  /// Whether anything but the band hides keys.
  [[nodiscard]] ANYATTN_INLINE bool has_masks() const {
    return mask.present || draft_mask.present || has_key_range() || chunk != 0;
  }

  /// Whether there is a descale that `scale` does not include.
  [[nodiscard]] ANYATTN_INLINE bool has_descales() const {
    return q_descales.present || k_descales.present || v_descales.present || v_descale != 1;
  }

  /// Whether a scale is positive, and far from float32's limits.
  [[nodiscard]] ANYATTN_INLINE static bool is_usual(double scale) {
    return scale >= 0x1p-60 && scale <= 0x1p60;
  }

  /// The query heads that share a key head.
  [[nodiscard]] ANYATTN_INLINE int64_t group_size() const {
    return heads == 0 ? 1 : heads / kv_heads;
  }

  [[nodiscard]] ANYATTN_INLINE bool varlen(Side side) const {
    return side == Side::kQueries ? cu_seqlens_q.present : cu_seqlens_k.present;
  }

  /// Whether sequences may differ in length.
  [[nodiscard]] ANYATTN_INLINE bool ragged() const {
    return q_lengths.present || kv_lengths.present || kv_starts.present || cu_seqlens_q.present ||
           cu_seqlens_k.present;
  }

  /// Whether every query sees every key, so that all tiles are alike.
  [[nodiscard]] bool sees_everything() const {
    return window == WindowBounds{} && !ragged() && !has_masks();
  }

  /// Along each of the scores' axes, the terms that one element of a broadcast gradient sums.
  [[nodiscard]] ANYATTN_INLINE Extents terms_of(const Operand& gradient) const {
    const Strides& s = gradient.strides;
    return {{s.batch.outer == 0 ? batch.outer : 1, s.batch.inner == 0 ? batch.inner : 1},
            s.token == 0 ? queries : 1,
            s.head == 0 ? heads : 1,
            s.column == 0 ? keys : 1};
  }

  /// The elements that such a gradient has of its own.
  [[nodiscard]] ANYATTN_INLINE Extents extents_of(const Operand& tensor) const {
    const Strides& s = tensor.strides;
    return {{s.batch.outer == 0 ? 1 : batch.outer, s.batch.inner == 0 ? 1 : batch.inner},
            s.token == 0 ? 1 : queries,
            s.head == 0 ? 1 : heads,
            s.column == 0 ? 1 : keys};
  }

  /// Along each batch axis, the sequences whose parts of dk or dv are summed.
  [[nodiscard]] ANYATTN_INLINE Batch sharers(const Operand& gradient) const {
    return !gradient.present || varlen(Side::kKeys) ? Batch{1, 1} : terms_of(gradient).batch;
  }

  /// The same for a side's results. A launch that has both dk and dv shares them alike.
  [[nodiscard]] ANYATTN_INLINE Batch sharers(Side side) const {
    return side == Side::kQueries ? Batch{1, 1} : sharers(dk.present ? dk : dv);
  }

  /// The sequences that have results of their own on a side, its gaps included.
  [[nodiscard]] ANYATTN_INLINE Batch owners(Side side) const {
    if (varlen(side)) return {1, batch.inner + kGaps};
    const Batch shared = sharers(side);
    return {shared.outer == 1 ? batch.outer : 1, shared.inner == 1 ? batch.inner : 1};
  }

  [[nodiscard]] ANYATTN_INLINE bool has(Batch at) const {
    return at.outer < batch.outer && at.inner < batch.inner;
  }

  /// Whatever the offsets hold, it lies within the tensors.
  [[nodiscard]] ANYATTN_INLINE TokenRange token_range(Side side, Batch at) const {
    const Operand& offsets = side == Side::kQueries ? cu_seqlens_q : cu_seqlens_k;
    const int32_t tokens = side == Side::kQueries ? queries : keys;
    if (!offsets.present) return {0, tokens};
    const int64_t i = at.inner, n = batch.inner;
    const int64_t begin = i == n ? 0 : offsets.integer({}, i < n ? i : n, 0);
    const int64_t end = i > n ? tokens : offsets.integer({}, i < n ? i + 1 : 0, 0);
    const int32_t first = held_to(begin, tokens);
    return {first, clamp(held_to(end, tokens), first, tokens) - first};
  }

  [[nodiscard]] ANYATTN_INLINE Sequence sequence(Side side, Batch at) const {
    const TokenRange q_tokens = token_range(Side::kQueries, at),
                     kv_tokens = token_range(Side::kKeys, at);
    Band band;
    Chunks chunks;
    int64_t shift = 0;
    if (has(at) && heads > 0) {
      const int32_t length = held_to(q_lengths.integer(at, 0, q_tokens.size), q_tokens.size);
      const int32_t end = held_to(kv_lengths.integer(at, 0, kv_tokens.size), kv_tokens.size);
      const int32_t start = held_to(kv_starts.integer(at, 0, 0), end);
      const int64_t offset = q_offsets.integer(at, 0, has_q_offset ? q_offset : end - length);
      band = {length, {start, end}, offset, window};
      chunks = {chunk, offset, start};
      shift = clamp(offset, -Chunks::kFarthest, Chunks::kFarthest);
    }
    if (side == Side::kQueries) return {q_tokens, kv_tokens, band, chunks, shift};
    return {kv_tokens, q_tokens, band.transposed(), chunks.transposed(), -shift};
  }

  /// Whether v is the start of each row of k, as in MLA. A view is known only by its address.
  [[nodiscard]] bool has_values_in_keys() const {
    return has_v_dim ||
           (v.data != nullptr && v.data == k.data && v.strides == k.strides && value_dim <= dim);
  }

  /// The page that holds a key. It exists, whatever the table holds.
  [[nodiscard]] ANYATTN_INLINE int64_t page_of(Batch at, uint32_t key) const {
    const int64_t page = page_table.integer(at, key / pages.by_size, 0);
    return clamp<int64_t>(page, 0, pages.count - 1);
  }

  /// Where a key lies in k or v, as an offset from its head in the first page.
  [[nodiscard]] ANYATTN_INLINE int64_t paged_offset(const Operand& tensor, Batch at,
                                                    uint32_t key) const {
    return offset_in_page(tensor, page_table.integer(at, key / pages.by_size, 0), key);
  }

  /// The same, from the page table's entry for that key.
  [[nodiscard]] ANYATTN_INLINE int64_t offset_in_page(const Operand& tensor, int64_t entry,
                                                      uint32_t key) const {
    return clamp<int64_t>(entry, 0, pages.count - 1) * tensor.strides.batch.inner +
           key % pages.by_size * tensor.strides.token;
  }

  /// The keys that `key_range` leaves one of q's tokens, counted within its sequence. It is never
  /// reversed.
  [[nodiscard]] ANYATTN_INLINE Span key_range(Batch at, int32_t query) const {
    const int32_t end = held_to(range_ends.integer(at, query, keys), keys);
    return {held_to(range_starts.integer(at, query, 0), end), end};
  }

  /// The sequence whose sinks and descales a sequence, or a gap, has.
  [[nodiscard]] ANYATTN_INLINE Batch sinks_for(Batch at) const { return has(at) ? at : Batch{}; }

  [[nodiscard]] ANYATTN_INLINE DropoutHead dropout_of(Batch at, int64_t head) const {
    const uint64_t high = seeds.integer(at, 0, 0), low = seeds.integer(at, 1, 0) & UINT32_MAX;
    const Operand& given = dropout_offsets;
    const DropoutOffset& first = dropout.offset;
    return DropoutHead::of(seeds.present ? high << 32 | low : dropout.seed,
                           {given.integer(at, 0, first.batch), given.integer(at, 1, first.head),
                            given.integer(at, 2, first.query), given.integer(at, 3, first.key)},
                           first_number + numbering.offset(at, 0, 0), head);
  }

  [[nodiscard]] Extents q_extents() const { return {batch, queries, heads, dim}; }
  [[nodiscard]] Extents k_extents() const { return {batch, keys, kv_heads, dim}; }
  [[nodiscard]] Extents v_extents() const { return {batch, keys, kv_heads, value_dim}; }
  [[nodiscard]] Extents out_extents() const { return {batch, queries, heads, value_dim}; }
  [[nodiscard]] Extents score_extents() const { return {batch, queries, heads, keys}; }

  /// A row for each query of each head. Unlike the above, it counts a varlen q's rows once.
  [[nodiscard]] Extents each_query(int64_t columns) const {
    return {varlen(Side::kQueries) ? Batch{1, 1} : batch, queries, heads, columns};
  }

  [[nodiscard]] static Extents in_whole_fragments(const Extents& sums) {
    return {sums.batch, round_up<int64_t>(sums.token, kAccumRows), sums.head,
            round_up<int64_t>(sums.column, kAccumColumns)};
  }

  /// Whether each sequence of a varlen q starts a fragment of `dq_accum`, and shares none.
  [[nodiscard]] ANYATTN_INLINE bool spaces_dq_accum() const {
    return varlen(Side::kQueries) && !indices.present;
  }

  /// The row of `dq_accum` at which a sequence starts. The gap before them all is number -1.
  [[nodiscard]] ANYATTN_INLINE uint32_t first_accum_row(int64_t sequence,
                                                        uint32_t first_token) const {
    return spaces_dq_accum() ? (first_token / kAccumRows + sequence + 1) * kAccumRows : first_token;
  }

  [[nodiscard]] Extents dq_accum_extents() const {
    Extents sums = each_query(dim);
    if (spaces_dq_accum()) sums.token += (batch.inner + kGaps) * kAccumRows;
    return in_whole_fragments(sums);
  }

  /// The narrowest type in which a GPU's kernel can read the bias.
  [[nodiscard]] DType readable_bias_dtype() const {
    return bias.dtype == computed_as(q.dtype) ? bias.dtype : DType::kFloat32;
  }

  bool operator==(const Problem&) const = default;

 private:
  ANYATTN_INLINE static int32_t held_to(int64_t value, int32_t most) {
    return static_cast<int32_t>(clamp<int64_t>(value, 0, most));
  }
};

using Member = Operand Problem::*;

/// Every operand, for code that treats them alike.
// clang-format off
inline constexpr std::array kOperands = {
    &Problem::q, &Problem::k, &Problem::v, &Problem::out, &Problem::lse, &Problem::row_max,
    &Problem::dout, &Problem::dlse, &Problem::dq, &Problem::dk, &Problem::dv,
    &Problem::tq, &Problem::tk, &Problem::tv, &Problem::tout, &Problem::tlse,
    &Problem::lse_delta, &Problem::dq_accum, &Problem::dq_states,
    &Problem::q_offsets, &Problem::q_lengths, &Problem::kv_lengths, &Problem::kv_starts,
    &Problem::cu_seqlens_q, &Problem::cu_seqlens_k, &Problem::page_table,
    &Problem::bias, &Problem::dbias, &Problem::mask, &Problem::range_starts, &Problem::range_ends,
    &Problem::draft_mask, &Problem::indices,
    &Problem::alibi_slopes, &Problem::sinks, &Problem::dsinks,
    &Problem::q_descales, &Problem::k_descales, &Problem::v_descales,
    &Problem::seeds, &Problem::dropout_offsets, &Problem::numbering,
    &Problem::mask_bits, &Problem::query_mask_blocks, &Problem::key_mask_blocks,
    &Problem::ranges, &Problem::key_bounds, &Problem::query_bounds,
    &Problem::packed_bias, &Problem::dbias_accum};
// clang-format on

}  // namespace anyattn::core

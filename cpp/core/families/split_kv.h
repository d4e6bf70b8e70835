// The split-KV family, for calls on a KV cache: decoding, drafts and chunked prefill, in any mix.
//
// A tile's rows run over all the query heads of a KV head (GQA packing), so k and v are read once
// for the group. A long sequence's keys are split between CTAs (flash-decoding), and a last kernel
// combines their partial results. There are three schedules:
//
//   even       The host splits each tile as often, since they are alike or the call is brief.
//   stream-K   The sequences have about as many rows, or the call is short. Each CTA reads the
//              lengths and takes an equal share of the keys.
//   listed     Any mix. A first kernel reads the lengths and fills two queues.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "core/plan/family.h"

namespace anyattn::core {

extern const Family kSplitKv;

/// Its kernels read k and v in place, so a row is either for float8 or not.
constexpr Features split_kv_offers(bool float8) {
  return kCausal | kWindow | kQOffset | kQLengths | kKvLengths | kKvStarts | kVarlenQ | kVarlenK |
         kPaged | kChunk | kKeyRange | kMask | kDraftMask | kBias | kSoftcap | kAlibi | kSinks |
         kDeterministic | kNumSplits | kBatchInvariant | kReturnMax |
         (float8 ? kFloat8Q | kFloat8Kv | kDescales : 0);
}

struct SplitKvTraits {
  int saturating_ctas = 1;  ///< As few on each multiprocessor as keep the memory busy
  /// In percent of the time that a full tile takes over a key: the time that all the GPU's CTAs
  /// need to read one each from memory, and that of a tile with at most half its rows.
  int memory_cost = 200, light_cost = 100;
  bool mla = false;  ///< Whether v must be the start of each row of k
};

/// With `batch_invariant`, a row's keys are summed in segments of about this many, counted from
/// `kv_starts`. Whether one CTA takes them all or each has its own, they are folded in one order.
inline constexpr int32_t kSegmentKeys = 4096;

/// Hopper's kernel loads pages through TMA if their size is a multiple of this.
inline constexpr int32_t kShortestTmaRun = 16;

/// Up to this head size, a plan does not depend on whether v lies in k.
inline constexpr int32_t kWidestPlainHead = 256;
/// More would only add partial results that no GPU needs.
inline constexpr int64_t kMostSplits = 1024;

/// The query heads in a tile's rows. They share a KV head, and any list of `indices`.
inline int64_t packed_heads(const Problem& p) {
  return p.indices.present ? std::min<int64_t>(p.group_size(), p.lists.heads.value())
                           : p.group_size();
}

/// Whether TMA can load k and v. It needs long runs of keys in a page, and blocks that start on
/// those. Otherwise a warp's lanes copy them, and can leave out any key.
ANYATTN_INLINE bool suits_tma(const Problem& p) {
  const bool from_the_start = p.window.left == WindowBounds::kUnlimited && p.chunk == 0 &&
                              !p.kv_starts.present && !p.has_key_range();
  if (p.indices.present && (!from_the_start || p.lists.key_block.value() % kShortestTmaRun != 0))
    return false;
  if (!p.page_table.present) return from_the_start || !p.batch_invariant;
  return from_the_start && p.pages.size % kShortestTmaRun == 0;
}

/// Starting and ending a work takes as long as a full tile does over this many keys.
inline constexpr int32_t kStartKeys = 320;
/// A split should have at least this many keys, to be worth its partial result.
inline constexpr int32_t kLeastKeysInSplit = 64;

/// See attention/stream_k.cuh.
struct StreamKShape {
  uint32_t shares = 0;  ///< 0 in the other schedules
  uint32_t unit_rows = 1;
};

/// The listed schedule. Its tile indices form two queues, each longest first.
struct alignas(16) SplitHeader {
  enum Queue : uint8_t { kComputeBound, kMemoryBound };

  uint32_t ends[2];      ///< The second queue starts where the first ends
  uint32_t memory_ctas;  ///< So many start on the second, and the others on the first
  uint32_t combined;     ///< The entries of `combine_list`
  uint32_t next[2];
};

/// A sequence, with its lengths read. `tile_list` has a copy for each split of each of its tiles,
/// and each copy stands for a tile index for each KV head.
struct alignas(16) SplitSequence {
  int32_t batch_outer, batch_inner;
  int32_t first_token, tokens;  ///< In q, padding included
  Band band;
  int64_t shift;  ///< Query i and key i + shift are at the same position
  int32_t first_key;
  uint32_t first;  ///< Its first entry in `tile_list`
  uint32_t splits;
  uint32_t partials;  ///< Its first partial result. They go by row, KV head and split.
};

/// `combine_list` has one for each part of a sequence that is split.
struct alignas(16) CombineEntry {
  uint32_t owner;  ///< The sequence, counting through Problem::owners
  uint32_t part;
  uint32_t splits;
  uint32_t partials;
};

/// Stream-K has one for each share instead: the unit that starts in it and goes on in the next.
struct alignas(16) SplitUnit {
  CombineEntry first;
  uint32_t parts;  ///< 0 if there is none
  TokenRange tokens;
};

/// How the combine kernel cuts up a sequence. A part is a few rows. Where there are many splits,
/// adjacent lanes share them, and so each part has only a slice of the columns.
struct CombineShape {
  static constexpr uint32_t kWarps = 4;
  static constexpr uint32_t kSplitsInFlight = 4;  ///< That a lane reads at once

  uint32_t row_bits = 2;   ///< A part has 2 to this many rows
  uint32_t most_bits = 5;  ///< The limit of `lane_bits`

  [[nodiscard]] ANYATTN_INLINE uint32_t lane_bits(uint32_t splits) const {
    uint32_t bits = 0;
    for (uint32_t i = 0; i < 5; ++i) bits += splits > kSplitsInFlight << i ? 1 : 0;
    return bits < most_bits ? bits : most_bits;
  }

  [[nodiscard]] ANYATTN_INLINE uint32_t parts(uint32_t rows, uint32_t splits) const {
    return (rows + (1U << row_bits) - 1) >> row_bits << lane_bits(splits);
  }
};

/// In elements: what the steps between a cache's tokens, and between its pages, are multiples of.
inline int64_t row_unit(const Problem& p, const Operand& cache) {
  return std::max<int64_t>(
      std::gcd(cache.strides.token, p.page_table.present ? cache.strides.batch.inner : 0), 1);
}

/// A row's softmax over some of its keys, and what else it takes to finish that row.
struct alignas(16) PartialRow {
  float reference, sum;
  float scale;  ///< From scores to exponents of 2
  float gain;   ///< v's descale
};

struct SplitKvSchedule {
  SplitKvTraits traits;
  StreamKShape stream_k;
  CombineShape combine;
  int32_t splits = 1;  ///< Of each tile's keys. 0 if the device chooses them.
  /// In the even schedule, the tiles of a sequence that have workers. Those of a varlen sequence
  /// that is longer than its hint go to the same workers in turn.
  int32_t tiles_each = 1;
  int32_t cached_keys = 0;  ///< That L2 can hold, of all KV heads together
  int32_t processors = 1;
  bool lists_units_early =
      false;                     ///< Whether `split_units` is whole when the combine kernel starts
  bool is_memory_bound = false;  ///< Whether no sequence is expected to have more than one tile
  /// Whether partial results are divided by their sums and rounded to out's type. Storing and
  /// combining a large tile's would otherwise take as long as a few hundred keys do.
  bool rounds_partials = false;
  /// The sizes of the two lists, and the partial results that splits may use. After those, with
  /// `batch_invariant`, each CTA has a tile of its own. With no lists, the second sizes a grid.
  uint32_t tile_entries = 0, combine_entries = 0, partials = 0;
  Buffer<SplitHeader> header;  ///< Only the listed schedule has this and the two lists
  Buffer<SplitSequence> tile_list;
  Buffer<CombineEntry> combine_list;
  Buffer<SplitUnit> split_units;
  Buffer<PartialRow> partial_rows;
  Buffer<std::byte> partial_outs;  ///< Sums of weighted values

  [[nodiscard]] DType partial_dtype(const Problem& p) const {
    return rounds_partials ? p.out.dtype : DType::kFloat32;
  }
  /// Rows are padded to whole vectors.
  [[nodiscard]] int64_t partial_pitch(const Problem& p) const {
    return round_up<int64_t>(p.value_dim, kRowAlignment / size_of(partial_dtype(p)));
  }
};

// The sparse forward family shares the rest.

/// The limits of these kernels, whatever their schedule.
Refusal refuse_packed(const Workload& workload, const Kernel& kernel);
void check_cache_addresses(const Problem& p, const Kernel& kernel);

/// Sizes the partial results and the combine kernel for `own.splits` of every tile.
void plan_even_splits(const Problem& p, SplitKvSchedule& own);
void add_partials(const Problem& p, const Kernel& kernel, int64_t count, SplitKvSchedule& own,
                  Workspace& workspace);

}  // namespace anyattn::core

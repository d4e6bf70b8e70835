// The backward pass of a call with `indices`. A tile of keys must know the queries that chose it,
// so the lists are first transposed on the device. See attention/transposed_lists.cuh.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/plan/family.h"

namespace anyattn::core {

extern const Family kSparseBackward;

/// With `adds_dq`. It multiplies whole tiles of keys, so none may start with padding.
inline constexpr Features kFusedSparseBackwardOffers = kIndices | kCausal | kWindow | kQOffset |
                                                       kQLengths | kKvLengths | kVarlenQ |
                                                       kVarlenK | kMask | kSinks | kNumSplits;
inline constexpr Features kSparseBackwardOffers = kFusedSparseBackwardOffers | kKvStarts | kChunk |
                                                  kKeyRange | kBias | kSoftcap | kAlibi |
                                                  kDeterministic;

struct SparseBackwardTraits {
  int granule = 1;  ///< The keys that one bit of an item stands for. A tile has at most 64 bits.
  /// Whether the key side's kernel also adds dq up in `dq_accum`. It then takes the query side's
  /// rows in whole fragments.
  bool adds_dq = false;
};

/// The query heads that share both a list and a KV head.
inline int64_t heads_with_one_list(const Problem& p) {
  return std::min<int64_t>(p.lists.heads.value(), p.group_size());
}

/// The tokens of a block that can exist.
inline int32_t block_tokens(const Problem& p, Side side) {
  const bool of_queries = side == Side::kQueries;
  const Divisor& block = of_queries ? p.lists.query_block : p.lists.key_block;
  return clamp<int32_t>(of_queries ? p.queries : p.keys, 1, static_cast<int32_t>(block.value()));
}

/// With `adds_dq`: whether a fragment is 16 heads of one query, and not 16 queries of one head.
/// `lse_delta` and `dq_accum` then have their token and head axes swapped.
inline bool has_heads_as_rows(const Problem& p) {
  return p.lists.query_block.value() % Problem::kAccumRows != 0;
}

/// Whether `mask` is the same for all of a sequence's queries and heads.
ANYATTN_INLINE bool masks_only_keys(const Problem& p) {
  return p.mask.present && p.mask.strides.token == 0 && p.mask.strides.head == 0;
}

struct SparseBackwardSchedule {
  struct Counters {
    uint32_t items, tiles, steps;  ///< Those that have been taken
  };
  /// What one chunk of the lists has for one tile of keys.
  struct alignas(8) Cell {
    uint32_t next;   ///< Its count of items, and then the place for its next one
    uint32_t lists;  ///< The last list that named the tile, plus 1
  };
  /// The items that one segment of the lists has for one tile of keys.
  struct alignas(16) Run {
    uint32_t begin, end;
    uint32_t named;  ///< With `adds_dq`, the union of their bits
  };

  // They adjoin, and are zeroed together.
  Buffer<Counters> counters;
  Buffer<Cell> cells;
  Buffer<Run> runs;
  Buffer<uint32_t> items;
  size_t bytes = 0;

  uint32_t capacity = 0;  ///< In items
  uint32_t slots = 0;     ///< For the tiles of keys of one head, in all sequences
  int32_t tile = 1, item_words = 2;
  int32_t tiles_per_entry = 1;  ///< The most that a block of keys touches
  /// A sequence's lists are cut into segments whose queries fit in L2. If there are several, each
  /// adds to float32 sums of dk and dv.
  int32_t segments = 1;
  int32_t chunks = 1;  ///< Of a segment. One warp transposes each.
  SparseBackwardTraits traits;
};

}  // namespace anyattn::core

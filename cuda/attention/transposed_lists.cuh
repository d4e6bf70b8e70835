// `indices` seen from the keys. support::transpose_lists writes it.
//
// For each sequence, head of lists, tile of keys and segment of the queries there is a run of
// items, in the order of the queries. An item is a block of queries, with a bit for each granule of
// the tile that its list names. Offsets that overlap make runs and items wrong, so a reader checks
// the queries that it finds.
//
// Tiles are numbered by slots. With varlen keys the i-th stretch of tokens, gaps included, starts
// at slot i + first / tile, where `first` is its first token. That leaves each room for a partial
// tile.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/work.cuh"
#include "core/families/sparse_backward.h"

namespace anyattn::attention {

/// The last i in (0, count) for which holds(i), or else 0. It must hold up to there.
template <class Holds>
ANYATTN_DEVICE uint32_t last_where(uint32_t count, Holds holds) {
  uint32_t low = 0;
#pragma unroll 1
  for (uint32_t high = count; low + 1 < high;) {
    const uint32_t middle = (low + high) / 2;
    holds(middle) ? low = middle : high = middle;
  }
  return low;
}

struct TransposedLists {
  using Schedule = core::SparseBackwardSchedule;
  using Run = Schedule::Run;

  /// A tile of keys, and the segment of the queries that it is to sum over.
  struct Tile {
    core::Batch owner;
    Span keys;  ///< Padding included. A slot that is not in use has none.
    int32_t kv_head, segment;
  };

  /// A tile sums over its sources: each list that reads its KV head, in each sequence that shares
  /// it.
  struct Source {
    core::Batch batch;
    int32_t first_head;
    Run run;
  };

  Schedule::Counters* counters;
  Run* runs;
  uint32_t* items;
  uint32_t capacity, item_words, slots, segments;
  uint32_t most_lists;  ///< Of a sequence's head
  core::Divisor tile, tiles_per_sequence;
  core::Divisor share;  ///< The query heads of a source
  core::Divisor owner_slots, owners_inner, sharers_inner, kv_heads, lists_per_kv_head;
  uint32_t sources;  ///< At least 1
  uint32_t tiles_per_segment;

  explicit TransposedLists(const core::Launch& launch) {
    const core::Problem& p = launch.problem;
    const auto own = launch.own<Schedule>();
    const core::Batch owners = p.owners(core::Side::kKeys), sharers = p.sharers(core::Side::kKeys);
    const int32_t tiles = core::ceil_div(p.keys, std::max(own.tile, 1));
    counters = launch.at(own.counters), runs = launch.at(own.runs), items = launch.at(own.items);
    capacity = own.capacity, item_words = own.item_words;
    slots = own.slots, segments = own.segments;
    most_lists = core::ceil_div<uint32_t>(p.queries, p.lists.query_block.value());
    tile = core::Divisor(own.tile), tiles_per_sequence = core::Divisor(tiles);
    share = core::Divisor(core::heads_with_one_list(p));
    const int64_t owned = p.varlen(core::Side::kKeys) ? slots : owners.product() * tiles;
    owner_slots = core::Divisor(owned);
    owners_inner = core::Divisor(owners.inner), sharers_inner = core::Divisor(sharers.inner);
    kv_heads = core::Divisor(p.kv_heads);
    lists_per_kv_head = core::Divisor(p.group_size() / share.value());
    sources = std::max<int64_t>(sharers.product() * lists_per_kv_head.value(), 1);
    tiles_per_segment = owned * p.kv_heads;
  }

  /// Tile indices count through the slots, then the KV heads, then the segments from last to first.
  ANYATTN_DEVICE Tile locate(uint32_t tile_index, const core::Problem& p) const {
    const uint32_t slot = tile_index % owner_slots, head = tile_index / owner_slots;
    const uint32_t owner = slot / tiles_per_sequence;
    core::Batch batch{owner / owners_inner, owner % owners_inner};
    uint32_t index = slot % tiles_per_sequence;
    if (p.varlen(core::Side::kKeys)) {
      const uint32_t n = p.batch.inner;
      const auto stretch = [&](uint32_t i) {
        return core::Batch{0, i == 0 ? n : i > n ? i : i - 1};
      };
      const auto start = [&](uint32_t i) {
        return i + p.token_range(core::Side::kKeys, stretch(i)).first / tile;
      };
      const uint32_t i = last_where(n + p.kGaps, [&](uint32_t i) { return start(i) <= slot; });
      batch = stretch(i), index = slot - start(i);
    }
    const int32_t size = p.token_range(core::Side::kKeys, batch).size;
    const int32_t first = min(int64_t{index} * tile.value(), int64_t{size});
    return {batch,
            {first, first + min(size - first, static_cast<int32_t>(tile.value()))},
            static_cast<int32_t>(head % kv_heads),
            static_cast<int32_t>(segments - 1 - head / kv_heads)};
  }

  /// The tile must have keys.
  ANYATTN_DEVICE Source source(const Tile& of, uint32_t index, const core::Problem& p) const {
    const uint32_t sharer = index / lists_per_kv_head;
    const core::Batch batch =
        of.owner + core::Batch{sharer / sharers_inner, sharer % sharers_inner};
    const int32_t head =
        (of.kv_head * lists_per_kv_head.value() + index % lists_per_kv_head) * share.value();
    if (!p.has(batch) || p.heads == 0) return {batch, head, {}};
    const uint32_t first = first_run(batch, head / p.lists.heads, p);
    Run run = runs[first + of.keys.begin / tile * segments + of.segment];
    run.end = min(run.end, capacity), run.begin = min(run.begin, run.end);
    run.end = run.begin + min(run.end - run.begin, most_lists);
    return {batch, head, run};
  }

  /// That of a sequence's first tile and segment.
  ANYATTN_DEVICE uint32_t first_run(core::Batch batch, uint32_t list_head,
                                    const core::Problem& p) const {
    const uint32_t sequence = batch.outer * p.batch.inner + batch.inner;
    const uint32_t slot = p.varlen(core::Side::kKeys)
                              ? sequence + 1 + p.token_range(core::Side::kKeys, batch).first / tile
                              : sequence * tiles_per_sequence.value();
    return (list_head * slots + slot) * segments;
  }

  /// Its block of queries, and then its words of bits.
  ANYATTN_DEVICE uint32_t* item(uint32_t index) const {
    return isa::in_global(items) + uint64_t{index} * item_words;
  }
};

/// The bits of these places, as far as they lie from 0 to 64.
ANYATTN_DEVICE uint64_t bits_of(Span places) {
  const auto before = [](int place) {
    return place >= 64 ? UINT64_MAX : (uint64_t{1} << max(place, 0)) - 1;
  };
  return before(places.end) & ~before(places.begin);
}

}  // namespace anyattn::attention

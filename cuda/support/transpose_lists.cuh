// A counting sort: count, place, fill. One warp goes through a chunk of the lists in order, and has
// a cell of its own for each tile of keys. So a run's items have the order of their queries, and
// the entries of one list that fall in one tile make one item.
//
// Only support/kernels.cu includes this.
#pragma once

#include "attention/key_list.cuh"
#include "attention/transposed_lists.cuh"
#include "runtime/launch.cuh"
#include "runtime/memory.h"
#include "support/transpose_lists.h"

namespace anyattn::support {
namespace {

using attention::TransposedLists;
using core::Span;
using Cell = TransposedLists::Schedule::Cell;

constexpr int kSortWarps = 4, kSortThreads = kSortWarps * isa::kLanes;

struct Sort {
  core::Problem problem;
  TransposedLists lists;
  Cell* cells;  // each run has one for each of its chunks
  uint32_t chunks, list_heads;
  core::Divisor tiles_per_entry, granule;
  bool unites_bits;
};

/// Calls visit(index) in one warp for each index under `count`.
template <class Visit>
__device__ void for_each_in_warps(uint64_t count, Visit visit) {
  for (uint64_t i = blockIdx.x * kSortWarps + isa::warp_index(); i < count;
       i += gridDim.x * kSortWarps)
    visit(i);
}

/// The keys of an entry that lie in one tile.
struct Piece {
  uint32_t tile;
  uint64_t bits;  // none if it is empty
};

/// Only the keys in `seen` count.
__device__ Piece piece_of(attention::KeyList list, uint32_t index, Span seen, const Sort& p) {
  const int first = list.first_key(index / p.tiles_per_entry, p.problem);
  if (first < 0 || first >= seen.end) return {};
  const int size = min(p.problem.lists.key_block.value(), seen.end - first);
  const uint32_t tile = first / p.lists.tile + index % p.tiles_per_entry;
  if (tile > (first + size - 1) / p.lists.tile) return {};
  const int start = tile * p.lists.tile.value();
  const Span keys = Span{max(first, seen.begin) - start, first + size - start} &
                    Span{0, static_cast<int>(p.lists.tile.value())};
  if (keys.empty()) return {};
  return {tile, attention::bits_of({static_cast<int>(keys.begin / p.granule),
                                    static_cast<int>((keys.end - 1) / p.granule + 1)})};
}

__device__ void add_to_item(uint32_t index, uint32_t block, uint64_t bits, const Sort& p) {
  if (index >= p.lists.capacity) return;
  uint32_t* item = p.lists.item(index);
  const uint32_t low = bits, high = bits >> 32;
  item[0] = block;
  if (low != 0) atomicOr(item + 1, low);
  if (high != 0) atomicOr(item + 2, high);
}

/// Counts each cell's items, or if it `fills` also writes them.
__global__ void __launch_bounds__(kSortThreads)
    visit_lists(const __grid_constant__ Sort p, bool fills) {
  const core::Problem& problem = p.problem;
  const uint32_t parts = p.lists.segments * p.chunks;
  for_each_in_warps(problem.batch.product() * p.list_heads * parts, [&](uint64_t index) {
    const uint32_t part = index % parts, list_head = index / parts % p.list_heads;
    const core::Batch batch = problem.batch.at(index / parts / p.list_heads);
    const core::Sequence sequence = problem.sequence(core::Side::kQueries, batch);
    const uint32_t size = problem.lists.query_block.value(), queries = sequence.band.rows().end;
    const uint64_t blocks = core::ceil_div(queries, size);
    const uint32_t first_run = p.lists.first_run(batch, list_head, problem) + part / p.chunks;
    const uint32_t pieces = problem.lists.length * p.tiles_per_entry.value();
    const uint32_t end = blocks * (part + 1) / parts;
    for (uint32_t block = blocks * part / parts; block < end; ++block) {
      const int query = block * size;
      const Span seen =
          sequence.band.seen_by_any({query, static_cast<int>(query + min(size, queries - query))});
      const auto list = attention::KeyList::of(problem, batch, sequence.rows.first + block,
                                               list_head * problem.lists.heads.value());
      for (uint32_t first = 0; first < pieces; first += isa::kLanes) {
        const Piece piece = piece_of(list, first + isa::lane_index(), seen, p);
        const uint32_t run = first_run + piece.tile * p.lists.segments;
        Cell* cell = p.cells + uint64_t{run} * p.chunks + part % p.chunks;
        Cell now = piece.bits != 0 ? *cell : Cell{};
        now = {now.next + (now.lists != block + 1), block + 1};
        __syncwarp();  // lanes that have the same tile read the same, and so write the same
        if (piece.bits != 0) {
          *cell = now;
          if (fills) add_to_item(now.next - 1, block, piece.bits, p);
          uint32_t& named = p.lists.runs[run].named;
          if (fills && p.unites_bits && (piece.bits & ~named) != 0) atomicOr(&named, piece.bits);
        }
        __syncwarp();
      }
    }
  });
}

/// Gives each run its place among the items, and each cell its place in that. Where a run lies
/// varies, which no result depends on.
__global__ void __launch_bounds__(kSortThreads) place_runs(const __grid_constant__ Sort p) {
  for_each_in_warps(p.list_heads * p.lists.slots * p.lists.segments, [&](uint64_t run) {
    Cell* cells = p.cells + run * p.chunks;
    uint32_t total = 0, next = 0;
    for (uint32_t i = isa::lane_index(); i < p.chunks; i += isa::kLanes) total += cells[i].next;
    total = isa::sum_over_warp(total);
    if (total == 0) return;
    if (isa::lane_index() == 0) {
      next = atomicAdd(&p.lists.counters->items, total);
      p.lists.runs[run] = {next, next + total, 0};
    }
    next = isa::shuffle(next, 0);
    for (uint32_t first = 0; first < p.chunks; first += isa::kLanes) {
      const uint32_t i = first + isa::lane_index(), count = i < p.chunks ? cells[i].next : 0;
      const uint32_t end = next + isa::sum_up_to_lane(count);
      if (i < p.chunks) cells[i] = {end - count, 0};
      next = isa::shuffle(end, isa::kLanes - 1);
    }
  });
}

}  // namespace

void transpose_lists(const core::Launch& launch) {
  const core::Problem& problem = launch.problem;
  const auto own = launch.own<TransposedLists::Schedule>();
  runtime::zero(launch.at(own.counters), own.bytes, launch.device, launch.context);
  if (own.capacity == 0) return;
  const Sort p{.problem = problem,
               .lists = TransposedLists(launch),
               .cells = launch.at(own.cells),
               .chunks = static_cast<uint32_t>(own.chunks),
               .list_heads = static_cast<uint32_t>(problem.heads / problem.lists.heads.value()),
               .tiles_per_entry = core::Divisor(own.tiles_per_entry),
               .granule = core::Divisor(own.traits.granule),
               .unites_bits = own.traits.adds_dq};
  const auto grid_of = [&](int64_t warps) {
    const int64_t ctas =
        core::clamp<int64_t>(core::ceil_div<int64_t>(warps, kSortWarps), 1, 1 << 20);
    return runtime::Grid{launch.device, launch.context.stream, static_cast<int>(ctas),
                         kSortThreads};
  };
  const int64_t segments = int64_t{p.list_heads} * own.segments;
  const runtime::Grid chunks = grid_of(problem.batch.product() * segments * own.chunks);
  runtime::launch<visit_lists>(chunks, p, false);
  runtime::launch<place_runs>(grid_of(segments * own.slots), p);
  runtime::launch<visit_lists>(chunks, p, true);
}

}  // namespace anyattn::support

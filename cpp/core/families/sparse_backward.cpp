#include "core/families/sparse_backward.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/families/scratch.h"
#include "core/families/tiling.h"

namespace anyattn::core {
namespace {

using Own = SparseBackwardSchedule;

/// The kernels count in 32 bits, and round up to whole blocks.
constexpr double kMostPlaces = INT32_MAX - 1024;
/// The warps that transpose, for each multiprocessor: enough to hide their waits for memory.
constexpr int64_t kTransposingWarps = 16;
/// A tile's part of a segment should have this many columns for each of its keys, to be worth
/// adding its results to memory.
constexpr double kColumnsPerKey = 8;
/// Tiles times segments, which any card's grid can count.
constexpr double kMostSegmentedTiles = 1 << 21;

const SparseBackwardTraits& traits_of(const Kernel& kernel) {
  return kernel.traits_as<SparseBackwardTraits>();
}

int64_t list_heads(const Problem& p) { return p.heads / p.lists.heads.value(); }

/// Of one head, in all sequences.
int64_t list_count(const Problem& p) {
  return p.each_query(1).batch.product() *
         ceil_div<int64_t>(p.queries, p.lists.query_block.value());
}

/// The packed rows that share a list.
int64_t rows_per_list(const Problem& p) {
  return block_tokens(p, Side::kQueries) * heads_with_one_list(p);
}

int64_t tiles_per_entry(const Problem& p, int64_t tile) {
  const int64_t block = p.lists.key_block.value();
  return std::min(ceil_div(block + tile - std::gcd(block, tile), tile),
                  ceil_div<int64_t>(p.keys, tile));
}

/// A list has at most one item for each tile.
double most_items(const Problem& p, int64_t tile) {
  const int64_t each =
      std::min(p.lists.length * tiles_per_entry(p, tile), ceil_div<int64_t>(p.keys, tile));
  return static_cast<double>(list_count(p) * list_heads(p)) * static_cast<double>(each);
}

int64_t key_slots(const Problem& p, int64_t tile) {
  if (p.varlen(Side::kKeys)) return p.batch.inner + Problem::kGaps + p.keys / tile;
  return std::max<int64_t>(p.batch.outer, 1) * std::max<int64_t>(p.batch.inner, 1) *
         ceil_div<int64_t>(p.keys, tile);
}

Refusal refuse_to_add_dq(const Problem& p, const Kernel& kernel) {
  if (!p.dq.present || !p.dk.present || !p.dv.present)
    return {"it computes dq, dk and dv together, and not all are asked for"};
  if (p.sharers(p.dk) != p.sharers(p.dv)) return {"k and v broadcast differently"};
  if (const int granule = traits_of(kernel).granule; p.lists.key_block.value() % granule != 0) {
    return {"a block has {} keys, and it takes multiples of {}",
            {p.lists.key_block.value(), granule}};
  }
  if (has_heads_as_rows(p) && heads_with_one_list(p) % Problem::kAccumRows != 0) {
    return {"neither a block's queries nor the heads that share a list are a multiple of {}",
            {Problem::kAccumRows}};
  }
  if (p.mask.present && !masks_only_keys(p)) return {"the mask depends on the query or the head"};
  // Such a query's dout may hold NaN, and would be multiplied with its neighbours'.
  const bool aligned =
      p.queries <= p.keys && !p.has_q_offset && !p.q_offsets.present && !p.ragged();
  const int64_t block = p.lists.query_block.value();
  const bool cuts_evenly =
      aligned && p.window.left == WindowBounds::kUnlimited && p.window.right == 0 &&
      std::gcd<int64_t>(p.lists.key_block.value(), p.keys - p.queries) % block == 0;
  if (block > 1 && p.window != WindowBounds{} && !cuts_evenly)
    return {"the causal mask or the window may leave some of a block's queries no key"};
  return {};
}

Refusal refuse(const Workload& workload, const Kernel& kernel, const Device& /*device*/) {
  const Problem& p = workload.problem;
  if (p.deterministic && p.dbias.present && p.terms_of(p.dbias) != kOnce)
    return {"with indices the gradient of a bias that is broadcast is not deterministic"};
  const double rows = (static_cast<double>(p.queries) + block_tokens(p, Side::kQueries)) *
                      static_cast<double>(heads_with_one_list(p));
  const double places = static_cast<double>(p.lists.length) * block_tokens(p, Side::kKeys);
  if (std::max({rows, places, most_items(p, kernel.key_tile.keys)}) > kMostPlaces)
    return {"the lists are too large to count in 31 bits. Split the batch"};
  return traits_of(kernel).adds_dq ? refuse_to_add_dq(p, kernel) : Refusal{};
}

/// Peers differ in the query side's tile, which the rows of one list must fill.
double cost(const Problem& p, const Kernel& kernel, const Device& /*device*/) {
  return static_cast<double>(round_up<int64_t>(rows_per_list(p), kernel.tile.queries)) /
         kernel.speed;
}

/// Tiles of keys drift apart as they go through the queries, and then each reads them from memory.
/// So they all take one segment of the queries before any takes the next.
int32_t choose_segments(const Problem& p, const Kernel& kernel, const Own& own,
                        const Device& device) {
  const auto sequences = static_cast<double>(p.varlen(Side::kQueries) ? p.batch.inner : 1);
  const double rows = p.queries * static_cast<double>(p.group_size()) / std::max(sequences, 1.0);
  const double keys =
      p.keys / (p.varlen(Side::kKeys) ? std::max(static_cast<double>(p.batch.inner), 1.0) : 1);
  if (rows < 4 * keys) return 1;  // the sums would be large beside q and dout
  const int64_t row_bytes = size_of(kernel.dtype) * (p.dim + p.value_dim) +
                            (own.traits.adds_dq ? size_of(DType::kFloat32) * p.dim : 0);
  const double cached = static_cast<double>(device.cache_bytes) / 3;
  const double to_fit = rows * static_cast<double>(row_bytes) / std::max(cached, 1.0) + 1;
  const double chosen = static_cast<double>(p.lists.length) * own.tiles_per_entry * own.tile;
  const double columns = rows * std::min(chosen / std::max(keys, 1.0), 1.0);  // of a tile
  const double worthwhile = columns / (kColumnsPerKey * own.tile);
  const int64_t tiles = own.slots * std::max(p.kv_heads, list_heads(p));
  const double countable = kMostSegmentedTiles / std::max(static_cast<double>(tiles), 1.0);
  return static_cast<int32_t>(std::max(std::min({to_fit, worthwhile, countable}), 1.0));
}

Own plan_transposition(const Problem& p, const Kernel& kernel, const Device& device,
                       Workspace& workspace) {
  Own own{.tile = kernel.key_tile.keys, .traits = traits_of(kernel)};
  const int64_t slots = key_slots(p, own.tile);
  check_tile_count(slots * std::max(p.kv_heads, list_heads(p)), kernel, Side::kKeys, device);
  own.slots = static_cast<uint32_t>(slots);
  own.capacity = static_cast<uint32_t>(most_items(p, own.tile));
  own.item_words = 1 + ceil_div(own.tile / own.traits.granule, 32);
  own.tiles_per_entry = static_cast<int32_t>(tiles_per_entry(p, own.tile));
  own.segments = choose_segments(p, kernel, own, device);

  // There are no more cells than items, unless there are more runs.
  const int64_t runs = slots * list_heads(p) * own.segments;
  const int64_t segments = p.batch.product() * list_heads(p) * own.segments;
  const int64_t to_fill = kTransposingWarps * device.processors / std::max<int64_t>(segments, 1);
  const int64_t wanted = p.varlen(Side::kQueries) ? to_fill * p.batch.inner : to_fill;
  own.chunks = static_cast<int32_t>(
      std::max<int64_t>(std::min(wanted, own.capacity / std::max<int64_t>(runs, 1)), 1));

  own.counters = workspace.add<Own::Counters>(1);
  own.cells = workspace.add<Own::Cell>(runs * own.chunks);
  own.runs = workspace.add<Own::Run>(runs);
  own.items = workspace.add<uint32_t>(size_t{own.capacity} * own.item_words);
  own.bytes = workspace.bytes - own.counters.offset;
  return own;
}

void stage_for_adding_dq(const Workload& workload, Workspace& workspace) {
  const Problem& p = workload.problem;
  const auto rows_of = [&](int64_t columns) {
    Extents rows = p.each_query(columns);
    if (has_heads_as_rows(p)) std::swap(rows.token, rows.head);
    return rows;
  };
  stage_query_rows(workload, "lse_delta", &Problem::lse_delta, rows_of(4), workspace);
  stage_query_rows(workload, "dq_accum", &Problem::dq_accum,
                   Problem::in_whole_fragments(rows_of(p.dim)), workspace);
  stage_masks(workload, false, workspace);
}

Schedule plan(const Workload& workload, const Kernel& kernel, const Device& device,
              Workspace& workspace) {
  const Problem& p = workload.problem;
  Schedule schedule{.queries = {.tile = kernel.tile}};
  if (traits_of(kernel).adds_dq) {
    stage_for_adding_dq(workload, workspace);
  } else {
    stage_lse_delta(workload, workspace);
    workspace.stage_sum(workload, &Problem::dbias, kOnce);
    const int64_t tiles = list_count(p) * (p.heads / heads_with_one_list(p)) *
                          ceil_div<int64_t>(rows_per_list(p), kernel.tile.queries);
    schedule.queries = grid_for(tiles, kernel, Side::kQueries, device);
  }
  if (!p.dk.present && !p.dv.present) return schedule;

  const Own own = plan_transposition(p, kernel, device, workspace);
  schedule.own = Opaque(own);
  schedule.keys = grid_for(own.slots * p.kv_heads * own.segments, kernel, Side::kKeys, device);
  schedule.keys.dynamic = false;  // the counter is among `Own::counters`
  if (own.segments > 1) {
    for (const Member gradient : {&Problem::dk, &Problem::dv})
      workspace.stage_sum(workload, gradient, kOnce);
  }
  return schedule;
}

}  // namespace

constinit const Family kSparseBackward{.refuse = refuse, .cost = cost, .plan = plan};

}  // namespace anyattn::core

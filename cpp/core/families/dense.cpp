#include "core/families/dense.h"

#include <algorithm>

#include "core/families/scratch.h"
#include "core/families/tiling.h"
#include "core/problem/require.h"

namespace anyattn::core {
namespace {

/// A split of the key side should stream at least this many queries, to be worth its sum.
constexpr int64_t kQueriesPerSplit = 512;
/// The queries, of all heads, that a typical tile of keys streams: from which tiles drift out of
/// L2's reach, and in each part of one that is split for that.
constexpr double kQueriesToDrift = 5000, kQueriesInCachedSplit = 3000;
/// Without `deterministic`, tiles take turns from so many waves and so many queries of one head,
/// and up to so many columns in a KV head's query heads.
constexpr int64_t kWavesToTakeTurns = 6, kWidestGroupInTurns = 512;
constexpr double kQueriesToTakeTurns = 2048;
/// However large a bias is, its gradient may have this many float32 sums.
constexpr double kLeastDbiasParts = 4;
/// In rows: the period of a shared tile's swizzle.
constexpr int32_t kShortestRun = 8;

bool adds_dq(const Kernel& kernel) { return kernel.traits_as<DenseTraits>().adds_dq; }

bool has_writer(const Kernel& kernel) { return kernel.traits_as<DenseTraits>().has_writer; }

bool maps_pages(const Problem& p, const Kernel& kernel) {
  return p.page_table.present && kernel.loading == Loading::kTensorMaps;
}

bool pages_are_aligned(const Problem& p) {
  return p.k.fits_tensor_map(p.dim) && p.v.fits_tensor_map(p.value_dim);
}

/// For TMA, a block of keys must be cut into equal runs that each lie in one page. The masked
/// policy starts its blocks on multiples of their size, and the plain one at the first key that is
/// seen.
Refusal refuse(const Workload& workload, const Kernel& kernel, const Device& /*device*/) {
  const Problem& p = workload.problem;
  if (!maps_pages(p, kernel)) return {};
  if (p.pages.size % kShortestRun != 0)
    return {"the page size is {}, and it takes multiples of {}", {p.pages.size, kShortestRun}};
  if (p.v.dtype != kernel.dtype) return {"it does not take float8 pages"};
  if (!pages_are_aligned(p))
    return {"it takes only pages whose rows are dense and aligned to {} bytes", {kRowAlignment}};
  const bool from_the_start = p.window.left == WindowBounds::kUnlimited && !p.kv_starts.present;
  if (!from_the_start && !kernel.traits_as<DenseTraits>().masked)
    return {"with page_table it takes neither a window's left bound nor kv_starts"};
  return {};
}

void check_addresses(const Problem& p, const Kernel& kernel) {
  require(!maps_pages(p, kernel) || pages_are_aligned(p), "k or v is not aligned to ",
          kRowAlignment, " bytes, as it was when planned. Plan again with these addresses.");
}

/// Whether splits may add into the same sums, in an order that varies.
bool splits_share_sums(const Kernel& kernel, const Problem& p) {
  return adds_dq(kernel) && !p.deterministic && p.group_size() > 1;
}

/// The float32 copies of dk and dv that fit beside the rest of the workspace.
int64_t affordable_splits(const Workload& workload, const Kernel& kernel) {
  const double two = dense_workspace_bytes(workload, kernel, 2, 2);
  const double each = dense_workspace_bytes(workload, kernel, 3, 3) - two;
  const double spare = 0.99 * workspace_allowance(workload.problem) - two;  // less, for padding
  return static_cast<int64_t>(clamp(2 + spare / std::max(each, 1.0), 1.0, 1e9));
}

/// A tile of keys sums over every query head that reads it, its sources. With few key heads that
/// leaves too few tiles to fill the GPU, so the sources are split, at the price of float32 sums
/// for dk and dv.
int64_t splits_to_fill(const Workload& workload, const Kernel& kernel, int64_t tiles,
                       const Device& device) {
  const Problem& p = workload.problem;
  const int64_t wanted_tiles = int64_t{3} * device.processors / kernel.cluster;
  const int64_t sharers = std::min(p.sharers(p.dk.present ? p.dk : p.dv).product(),
                                   p.sharers(p.dv.present ? p.dv : p.dk).product());
  const int64_t sources = sharers * p.group_size();
  const bool shared = splits_share_sums(kernel, p);
  if (tiles == 0 || tiles >= wanted_tiles || sources <= 1) return 1;
  const int64_t most = std::min({sources, shared ? sources : affordable_splits(workload, kernel),
                                 sources * p.queries / kQueriesPerSplit});
  const int64_t enough = ceil_div(wanted_tiles, tiles);
  for (int64_t even = enough; even <= std::min(most, 2 * enough); ++even) {
    if (sources % even == 0) return even;
  }
  return clamp<int64_t>(most, 1, enough);
}

/// Those of one head that a typical tile of keys streams.
double typical_queries(const Workload& workload) {
  return std::min<double>(keys_of_a_query(workload), workload.problem.queries);
}

/// Unequal tiles drift apart, the further the more queries each streams, and then their queries and
/// dq do not fit in L2 together. `key_range` most often holds documents, which keep tiles short.
bool tiles_drift(const Workload& workload, const Kernel& kernel) {
  const Problem& p = workload.problem;
  return splits_share_sums(kernel, p) && !p.sees_everything() && !p.has_key_range() &&
         typical_queries(workload) * static_cast<double>(p.group_size()) >= kQueriesToDrift;
}

/// Tiles that take turns to add to dq give the same bits every time, and also cannot drift. But
/// each starts only after the one before it, which pays where they are many and long, with few
/// heads.
bool takes_turns(const Workload& workload, const Kernel& kernel, const Device& device) {
  const Problem& p = workload.problem;
  if (!has_writer(kernel) || kernel.traits_as<DenseTraits>().masked) return false;
  if (p.deterministic) return true;
  const int64_t tiles = tiles_per_head(p, Side::kKeys, p.owners(Side::kKeys), kernel.key_tile.keys);
  const bool is_causal = !p.ragged() && p.window.left == WindowBounds::kUnlimited;
  return is_causal && tiles_drift(workload, kernel) &&
         typical_queries(workload) >= kQueriesToTakeTurns &&
         tiles * p.kv_heads >= kWavesToTakeTurns * device.processors &&
         p.group_size() * std::max(kernel.max_dim, 64) <= kWidestGroupInTurns;
}

/// Otherwise tiles that would drift have their heads split, which shortens them.
int64_t choose_splits(const Workload& workload, const Kernel& kernel, int64_t tiles, bool in_turns,
                      const Device& device) {
  const int64_t filling = splits_to_fill(workload, kernel, tiles, device);
  if (in_turns || !tiles_drift(workload, kernel)) return filling;
  const double heads = std::max(kQueriesInCachedSplit / typical_queries(workload), 1.0);
  return std::max(filling,
                  ceil_div<int64_t>(workload.problem.group_size(), static_cast<int64_t>(heads)));
}

/// Where few keys meet many queries, and the splits of the heads leave the GPU idle, each of those
/// is split along its tokens.
int64_t choose_token_splits(const Workload& workload, const Kernel& kernel, int64_t tiles,
                            int64_t splits, const Device& device) {
  const Problem& p = workload.problem;
  const int64_t at_once = resident_workers(device, kernel), workers = tiles * splits;
  const int64_t queries = mean_tokens(p, Side::kQueries);
  const bool has_few_keys = queries >= 4 * mean_tokens(p, Side::kKeys);
  const bool is_seen_by_most = p.window.left == WindowBounds::kUnlimited && p.chunk == 0;
  if (workers == 0 || workers >= 2 * at_once || !has_few_keys || !is_seen_by_most) return 1;
  const int64_t most = std::min(
      {queries / kQueriesPerSplit, ceil_div(3 * at_once, workers),
       splits_share_sums(kernel, p) ? queries : affordable_splits(workload, kernel) / splits});
  // Each wave also has a start and an end.
  const auto time_with = [&](int64_t count) {
    return ceil_div(workers * count, at_once) * (queries / count + kQueriesPerSplit / 2);
  };
  int64_t best = 1;
  for (int64_t count = 2; count <= most; ++count) {
    if (time_with(count) < time_with(best)) best = count;
  }
  return best;
}

/// Tiles add to a broadcast dbias in any order, unless the call is deterministic. Then all those
/// that add to the same rows go to one CTA. If that leaves too few chains of tiles to fill the GPU
/// they are cut up, at the price of a float32 sum for each part. Returns the number of chains.
int64_t order_for_dbias(const Problem& p, Tile tile, const Device& device, DenseSchedule& own) {
  const Extents dbias = p.extents_of(p.dbias), &terms = own.dbias_terms;
  const int64_t heads = dbias.batch.product() * dbias.head;
  const int64_t chains = heads * ceil_div<int64_t>(dbias.token, tile.queries);
  const int64_t length =
      terms.batch.product() * terms.head * ceil_div<int64_t>(terms.token, tile.queries);
  const double part_bytes = sizeof(float) * static_cast<double>(heads) *
                            static_cast<double>(dbias.token == 1 ? tile.queries : dbias.token) *
                            static_cast<double>(dbias.column == 1 ? tile.keys : dbias.column);
  const double affordable = clamp(workspace_allowance(p) / 2 / part_bytes, kLeastDbiasParts, 1e9);
  const auto wanted = ceil_div<int64_t>(int64_t{3} * device.processors, chains);
  own.ordered = true;
  own.queries.parts = std::min({length, wanted, static_cast<int64_t>(affordable)});
  return chains * own.queries.parts;
}

/// If k and v broadcast differently, dk and dv each have a launch. These are the larger one's.
Batch most_key_owners(const Problem& p) {
  const Batch owners = p.owners(Side::kKeys);
  if (!p.dv.present || p.sharers(p.dk) == p.sharers(p.dv)) return owners;
  Problem dv_alone = p;
  dv_alone.dk = {};
  return std::ranges::max(owners, dv_alone.owners(Side::kKeys), {}, &Batch::product);
}

/// Fills in the order of a side's tiles, and returns its grid.
Grid order_tiles(const Workload& workload, const Kernel& kernel, Side side, const Device& device,
                 DenseSchedule& own) {
  const Problem& p = workload.problem;
  const bool of_queries = side == Side::kQueries;
  DenseSchedule::Order& order = of_queries ? own.queries : own.keys;
  const Batch owners = of_queries ? p.owners(side) : most_key_owners(p);
  const int64_t per_head = tiles_per_head(p, side, owners, tile_rows(kernel, side));
  int64_t tiles = per_head * (of_queries ? p.heads : p.kv_heads);
  int64_t head_splits = 1;
  if (!of_queries) {
    head_splits = choose_splits(workload, kernel, tiles, own.takes_turns, device);
    order.token_splits = choose_token_splits(workload, kernel, tiles, head_splits, device);
    order.splits = head_splits * order.token_splits;
  }
  order.parts = splits_share_sums(kernel, p) ? 1 : order.splits;
  tiles *= order.splits;
  if (of_queries && p.dbias.present) {
    check_tile_count(tiles, kernel, side, device);  // chains count their tiles in 32 bits too
    own.dbias_terms = p.terms_of(p.dbias);
    if (p.deterministic && tiles > 0 && own.dbias_terms != kOnce)
      tiles = order_for_dbias(p, kernel.tile, device, own);
  }
  Grid grid = grid_for(tiles, kernel, side, device);
  if (p.varlen(side)) grid.dynamic = true, grid.table_entries = per_head;

  if (own.takes_turns) grid.dynamic = true;

  // The longest go first, unless a tile waits for the one before it.
  const bool limited_left = p.window.left != WindowBounds::kUnlimited,
             limited_right = p.window.right != WindowBounds::kUnlimited;
  order.reversed = of_queries ? limited_right : limited_left && !limited_right && !own.takes_turns;

  // Tiles that wait for each other's dq must not be neighbours.
  if (!p.sees_everything() || has_writer(kernel)) {
    // Each half of the L2 keeps its own copy of what its multiprocessors read, and the rows pass
    // through as well, so the columns get a third of it.
    const int64_t column_bytes = size_of(kernel.dtype_of(&Problem::k)) * p.dim +
                                 size_of(kernel.dtype) * p.value_dim +
                                 (adds_dq(kernel) ? size_of(DType::kFloat32) * p.dim : 0);
    const int64_t heads_read = of_queries ? 1 : ceil_div(p.group_size(), head_splits);
    int64_t columns = device.cache_bytes / 3 / column_bytes;
    // Tiles that take turns stay together, so their heads need less of L2. Where a tile's queries
    // are few, more heads between neighbours shorten their waits.
    if (!own.takes_turns) columns /= heads_read;
    if (own.takes_turns && heads_read == 1 && !p.sees_everything()) columns *= 3;
    order.cached_columns = std::max<int64_t>(columns, 1);
  }
  return grid;
}

/// Adds all that the kernels need but dbias's sums.
void stage_scratch(const Workload& workload, const Kernel& kernel, DenseSchedule::Order keys,
                   Workspace& workspace) {
  stage_lse_delta(workload, workspace);
  if (adds_dq(kernel)) {
    Extents sums = workload.problem.dq_accum_extents();
    stage_query_rows(workload, "dq_accum", &Problem::dq_accum, sums, workspace);
    if (has_writer(kernel)) {
      sums.token /= Problem::kAccumRows, sums.column = 1;
      stage_query_rows(workload, "dq_states", &Problem::dq_states, sums, workspace);
      workspace.stagings.back().role = Staging::Role::kZeroed;
    }
  }
  stage_masks(workload, true, workspace);
  if (keys.splits == 1) return;
  for (const Member gradient : {&Problem::dk, &Problem::dv})
    workspace.stage_sum(workload, gradient, {{1, 1}, 1, keys.parts, 1});
}

void stage_dbias(const Workload& workload, Tile tile, const DenseSchedule& own,
                 Workspace& workspace) {
  const Problem& p = workload.problem;
  const Extents& terms = own.dbias_terms;
  const bool storable = p.dbias.dtype == p.q.dtype || p.dbias.dtype == DType::kFloat32;
  if (terms == kOnce && storable) return;
  workspace.stage_sum(workload, &Problem::dbias,
                      {{1, 1},
                       clamp<int64_t>(terms.token, 1, tile.queries),
                       own.queries.parts,
                       clamp<int64_t>(terms.column, 1, tile.keys)});
}

}  // namespace

constinit const Family kDense{
    .refuse = refuse, .cost = dense_cost, .plan = plan_dense, .check_addresses = check_addresses};

double dense_cost(const Problem& p, const Kernel& kernel, const Device& device) {
  // Tiles differ in their rounding, which `num_splits` must pin. In a tie the first row wins.
  return p.num_splits > 0 ? 0 : estimate_time(p, kernel, device, device.processors, false);
}

Schedule plan_dense(const Workload& workload, const Kernel& kernel, const Device& device,
                    Workspace& workspace) {
  const Problem& p = workload.problem;
  DenseSchedule own{.takes_turns = takes_turns(workload, kernel, device)};
  const Grid queries = order_tiles(workload, kernel, Side::kQueries, device, own);
  const Grid keys = p.dk.present || p.dv.present
                        ? order_tiles(workload, kernel, Side::kKeys, device, own)
                        : Grid{};
  stage_scratch(workload, kernel, own.keys, workspace);
  if (p.dbias.present) stage_dbias(workload, kernel.tile, own, workspace);
  return {queries, keys, Opaque(own)};
}

double workspace_allowance(const Problem& p) {
  const auto elements = [&](Side side, const Operand& gradient, int64_t per_token) {
    const bool of_queries = side == Side::kQueries;
    const int64_t sequences =
        p.varlen(side) ? 1
                       : p.batch.product() / std::max<int64_t>(p.sharers(gradient).product(), 1);
    return static_cast<double>(sequences * (of_queries ? p.queries : p.keys)) *
           static_cast<double>(per_token);
  };
  return 2 * sizeof(float) *
         (elements(Side::kQueries, {}, p.heads * p.dim) +
          elements(Side::kKeys, p.dk, p.kv_heads * p.dim) +
          elements(Side::kKeys, p.dv, p.kv_heads * p.value_dim));
}

double dense_workspace_bytes(const Workload& workload, const Kernel& kernel, int64_t splits,
                             int64_t parts) {
  Workspace workspace;
  workspace.stage_copies(workload, kernel);
  stage_scratch(workload, kernel, {.splits = splits, .parts = parts}, workspace);
  workspace.stage_remaining_sums(workload);
  for (const Staging& staging : workspace.stagings) {
    if (staging.operand == &Problem::dbias)
      workspace.bytes -= round_up(staging.bytes, Workspace::kGranule);
  }
  return static_cast<double>(workspace.bytes);
}

}  // namespace anyattn::core

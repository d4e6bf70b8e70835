#include "core/families/sparse_forward.h"

#include <algorithm>

#include "core/families/tiling.h"
#include "core/plan/workspace.h"

namespace anyattn::core {
namespace {

/// Places are counted in 32 bits, and rounded up to whole blocks.
constexpr int64_t kMostPlaces = int64_t{1} << 30;
/// Up to this many rows, the portable kernel's tile does as well as Hopper's.
constexpr int64_t kFewRows = 16;

int64_t places(const Problem& p) { return int64_t{p.lists.length} * p.lists.key_block.value(); }

/// The rows that share a list. With `batch_invariant` no choice may depend on them.
int64_t sharing_rows(const Problem& p) {
  return p.batch_invariant ? INT32_MAX : p.lists.query_block.value() * packed_heads(p);
}

Refusal refuse(const Workload& workload, const Kernel& kernel, const Device& /*device*/) {
  const Problem& p = workload.problem;
  if (kernel.target == kHopper && kernel.ctas_per_sm == 0 && kernel.max_dim <= kWidestPlainHead &&
      sharing_rows(p) <= kFewRows)
    return {"the portable kernel is faster for so few rows"};
  return refuse_sparse(workload, kernel);
}

double cost(const Problem& p, const Kernel& kernel, const Device& /*device*/) {
  return static_cast<double>(ceil_div<int64_t>(sharing_rows(p), kernel.tile.queries)) /
         kernel.speed;
}

/// Lists are split only if their tiles would leave workers idle, as in decoding.
int64_t splits_for(const Problem& p, int64_t tiles, int64_t workers) {
  // Varlen tokens are combined with no regard to their sequences.
  if (p.batch_invariant || (p.varlen(Side::kQueries) && p.sinks.strides.batch != Batch{})) return 1;
  if (p.num_splits > 0) return std::min(p.num_splits, kMostSplits);
  return clamp<int64_t>(
      std::min(workers / std::max<int64_t>(tiles, 1), places(p) / kLeastKeysInSplit / 2), 1,
      kMostSplits);
}

Schedule plan(const Workload& workload, const Kernel& kernel, const Device& device,
              Workspace& workspace) {
  const Problem& p = workload.problem;
  const int64_t tiles = SparseTiles(p, kernel.tile.queries).all;
  check_tile_count(tiles, kernel, Side::kQueries, device);
  SplitKvSchedule own{
      .traits = kernel.traits_as<SplitKvTraits>(),
      .splits = static_cast<int32_t>(splits_for(p, tiles, resident_workers(device, kernel))),
      .processors = device.processors};
  Grid grid = grid_for(tiles * own.splits, kernel, Side::kQueries, device);
  grid.dynamic = false;
  plan_even_splits(p, own);
  add_partials(p, kernel, own.partials, own, workspace);
  return {.queries = grid, .own = Opaque(own)};
}

}  // namespace

constinit const Family kSparseForward{
    .refuse = refuse, .cost = cost, .plan = plan, .check_addresses = check_cache_addresses};

Refusal refuse_sparse(const Workload& workload, const Kernel& kernel) {
  if (places(workload.problem) > kMostPlaces)
    return {"it takes lists of up to {} keys", {kMostPlaces}};
  return refuse_packed(workload, kernel);
}

}  // namespace anyattn::core

#include "core/families/tiling.h"

#include <algorithm>
#include <cmath>

#include "core/problem/require.h"
#include "core/validate/workload.h"

namespace anyattn::core {
namespace {

/// As powers of 2. HIP counts a grid's threads in 32 bits, and a CTA has up to 512.
constexpr int kCudaTileBits = 31, kRocmTileBits = 23;
/// CUDA keeps this much of a multiprocessor's shared memory for each CTA.
constexpr int64_t kReservedSharedBytes = 1024;

/// The rows that a kernel cuts into tiles: one head's queries, or those of a key head's group.
/// Varlen queries count as one long sequence, unless there is no more than one in each.
int64_t rows_per_head(const Problem& p, bool pack_gqa) {
  const bool decoding = p.varlen(Side::kQueries) && p.queries <= p.batch.inner;
  return (decoding ? 1 : p.queries) * (pack_gqa ? p.group_size() : 1);
}

}  // namespace

int64_t mean_tokens(const Problem& p, Side side) {
  const int64_t sequences = p.varlen(side) ? std::max<int64_t>(p.batch.inner, 1) : 1;
  return ceil_div<int64_t>(side == Side::kQueries ? p.queries : p.keys, sequences);
}

double typical_keys(const Problem& p) {
  const double keys = p.keys, side = std::max(keys - p.queries / 2.0, keys / 2);
  const auto visible = [&](int64_t limit, double unlimited) {
    return limit == WindowBounds::kUnlimited ? unlimited : static_cast<double>(limit);
  };
  const double most = p.chunk == 0 ? keys : std::min(keys, static_cast<double>(p.chunk));
  return p.window == WindowBounds{}
             ? most
             : std::min(most, visible(p.window.left, side) + visible(p.window.right, side));
}

double keys_of_a_query(const Workload& workload) {
  Problem one = workload.problem;
  if (!one.varlen(Side::kQueries)) return typical_keys(one);
  const auto typical = [&](Side side) {
    return static_cast<int32_t>(
        std::min(2 * mean_tokens(workload.problem, side), workload.longest(side)));
  };
  one.queries = typical(Side::kQueries), one.keys = typical(Side::kKeys);
  return typical_keys(one);
}

int64_t tiles_per_head(const Problem& p, Side side, Batch owners, int64_t rows) {
  const int64_t tokens = side == Side::kQueries ? p.queries : p.keys;
  if (p.varlen(side)) return std::min(tokens, tokens / rows + owners.inner);
  return owners.product() * ceil_div(tokens, rows);
}

int64_t tile_count(const Problem& p, const Kernel& kernel, bool pack_gqa) {
  const Batch owners = p.owners(Side::kQueries);
  if (pack_gqa && !p.varlen(Side::kQueries)) {
    return owners.product() * p.kv_heads *
           ceil_div<int64_t>(rows_per_head(p, pack_gqa), kernel.tile.queries);
  }
  return p.heads * tiles_per_head(p, Side::kQueries, owners, kernel.tile.queries);
}

double estimate_time(const Problem& p, const Kernel& kernel, const Device& device, int workers,
                     bool pack_gqa) {
  const int64_t rows = rows_per_head(p, pack_gqa), step = kernel.row_step;
  const auto padded_rows =
      static_cast<double>(std::min<int64_t>(round_up(rows, step), kernel.tile.queries));
  double waves = static_cast<double>(tile_count(p, kernel, pack_gqa)) / workers;
  double keys = typical_keys(p);
  if (p.sees_everything()) {
    waves = std::ceil(waves);
  } else {
    waves = std::max(waves, 1.0);
    keys += static_cast<double>(step + kernel.tile.keys) / 2;
  }
  // With fewer warps than it was made for, a kernel hides less of its latency.
  const double filled =
      static_cast<double>(resident_ctas(device, kernel)) / std::max(kernel.ctas_per_sm, 1);
  return waves * padded_rows * keys / (kernel.speed * std::sqrt(filled));
}

int64_t resident_ctas(const Device& device, const Kernel& kernel) {
  const int64_t reserved = device.target.platform == Platform::kRocm ? 0 : kReservedSharedBytes;
  const int64_t fitting =
      (device.shared_bytes + reserved) / std::max<int64_t>(kernel.shared_bytes + reserved, 1);
  return clamp<int64_t>(kernel.ctas_per_sm, 1, fitting);
}

int tile_bits(const Device& device) {
  return device.target.platform == Platform::kRocm ? kRocmTileBits : kCudaTileBits;
}

void check_tile_count(int64_t tiles, const Kernel& kernel, Side side, const Device& device) {
  const int bits = tile_bits(device);
  require(tiles >> bits == 0, "the call has ", tiles, " tiles of ", tile_rows(kernel, side),
          " tokens; on this GPU the limit is 2^", bits, " - 1. Split the batch.");
}

Grid grid_for(int64_t tiles, const Kernel& kernel, Side side, const Device& device) {
  check_tile_count(tiles, kernel, side, device);
  const auto at_once = static_cast<int>(clamp<int64_t>(tiles, 1, resident_workers(device, kernel)));
  const int workers = kernel.ctas_per_sm == 0 ? at_once : std::max(static_cast<int>(tiles), 1);
  return {.tile = side == Side::kQueries ? kernel.tile : kernel.key_tile,
          .workers = workers,
          .cluster = kernel.cluster,
          .at_once = at_once,
          .dynamic = tiles > workers};
}

}  // namespace anyattn::core

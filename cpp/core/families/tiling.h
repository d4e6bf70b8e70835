// Counting tiles and estimating their time, for any family.
#pragma once

#include <cstdint>

#include "core/plan/device.h"
#include "core/plan/kernel.h"

namespace anyattn::core {

struct Workload;

/// Of one side of a sequence, rounded up.
int64_t mean_tokens(const Problem& p, Side side);

/// About how many keys a query sees.
double typical_keys(const Problem& p);

/// The same within a varlen batch's sequences. Most scores belong to those longer than the mean.
double keys_of_a_query(const Workload& workload);

/// The most tiles of `rows` that one head has, over all the sequences of a side.
int64_t tiles_per_head(const Problem& p, Side side, Batch owners, int64_t rows);

/// The query side's tiles. With `pack_gqa` a tile's rows run over the query heads of one KV head.
int64_t tile_count(const Problem& p, const Kernel& kernel, bool pack_gqa);

/// In arbitrary units. It counts what a tile's size wastes: rows and keys that only pad a tile,
/// scores beside a mask's diagonals, and workers that idle in the last wave.
double estimate_time(const Problem& p, const Kernel& kernel, const Device& device, int workers,
                     bool pack_gqa);

/// The CTAs of a kernel that a multiprocessor holds at once.
int64_t resident_ctas(const Device& device, const Kernel& kernel);

/// The CTAs, or clusters, that the whole GPU runs at once.
inline int64_t resident_workers(const Device& device, const Kernel& kernel) {
  return device.processors * resident_ctas(device, kernel) / kernel.cluster;
}

/// The rows of one of a side's tiles.
inline int tile_rows(const Kernel& kernel, Side side) {
  return side == Side::kQueries ? kernel.tile.queries : kernel.key_tile.keys;
}

/// A grid has fewer than 2 to this power of tiles.
int tile_bits(const Device& device);

/// Throws unless a GPU's grid can count that many.
void check_tile_count(int64_t tiles, const Kernel& kernel, Side side, const Device& device);

/// A GPU's grid for that many tiles: a CTA for each, or for a persistent kernel as many as run at
/// once. It checks their number.
Grid grid_for(int64_t tiles, const Kernel& kernel, Side side, const Device& device);

}  // namespace anyattn::core

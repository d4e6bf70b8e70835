// Dealing a problem's tiles of queries out to the blocks of a persistent grid.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/kernel.h"
#include "ptx/warp.cuh"

namespace anyattn::attention {

ANYATTN_DEVICE core::Span uniform(core::Span span) {
  return {ptx::uniform(span.begin), ptx::uniform(span.end)};
}

/// A span cut into blocks of `kSize` from its start. The arguments must lie within it.
template <int kSize>
struct Blocks {
  core::Span whole;

  ANYATTN_DEVICE int count() const { return up_to(whole.end); }
  ANYATTN_DEVICE core::Span touching(core::Span part) const {
    return {before(part.begin), up_to(part.end)};
  }
  ANYATTN_DEVICE core::Span inside(core::Span part) const {
    return {up_to(part.begin), before(part.end)};
  }

 private:
  ANYATTN_DEVICE int before(int i) const { return static_cast<uint32_t>(i - whole.begin) / kSize; }
  ANYATTN_DEVICE int up_to(int i) const {
    return (static_cast<uint32_t>(i - whole.begin) + kSize - 1) / kSize;
  }
};

/// One tile of one head's queries.
struct Work {
  int32_t batch_outer, batch_inner, head;
  core::Span queries;  ///< Empty at the end of the queue
  core::Span keys;     ///< Those that any of the queries sees
  core::Band band;

  ANYATTN_DEVICE core::Batch batch() const { return {batch_outer, batch_inner}; }

  /// The `index`-th run of `count` queries, as far as the tile goes.
  ANYATTN_DEVICE core::Span share(int index, int count) const {
    const int total = queries.end - queries.begin;
    return {queries.begin + min(index * count, total),
            queries.begin + min((index + 1) * count, total)};
  }
};

/// Heads go in groups whose keys and values fit in L2. Within a group the longest tiles go first,
/// so the grid ends on short ones. The planner keeps the number of tiles under 2^31.
template <int kTileQueries>
class WorkQueue {
 public:
  /// `counter()`, unless it is null, must be zero when the grid starts.
  explicit WorkQueue(const core::Launch& launch)
      : counter_(launch.schedule.queued ? static_cast<uint32_t*>(launch.context.workspace)
                                        : nullptr),
        heads_(launch.problem.sequence_heads()),
        tiles_per_head_(core::ceil_div(launch.problem.queries, kTileQueries)),
        group_heads_(std::min<int64_t>(launch.schedule.heads_per_group, heads_)),
        last_is_longest_(launch.problem.reach.right != core::Reach::kUnlimited) {}

  uint32_t* counter() const { return counter_; }

  ANYATTN_DEVICE uint32_t first() const { return blockIdx.x; }
  ANYATTN_DEVICE bool has(uint32_t ticket) const { return ticket < heads_ * tiles_per_head_; }
  ANYATTN_DEVICE uint32_t draw() const {
    return counter_ != nullptr ? gridDim.x + atomicAdd(counter_, 1) : UINT32_MAX;
  }

  ANYATTN_DEVICE Work at(uint32_t ticket, const core::Problem& problem) const {
    // Groups are counted from the end, so that a short one comes first and not last.
    const uint32_t remaining = heads_ * tiles_per_head_ - 1 - ticket;
    const uint32_t later_heads = remaining / (group_heads_ * tiles_per_head_) * group_heads_;
    const uint32_t group = min(group_heads_, heads_ - later_heads);
    const uint32_t within = remaining - later_heads * tiles_per_head_;
    const uint32_t head = heads_ - 1 - later_heads - within % group;
    const uint32_t tile = last_is_longest_ ? within / group : tiles_per_head_ - 1 - within / group;

    const uint32_t heads = problem.heads, inner = problem.batch.inner;
    Work work;
    work.head = head % heads;
    work.batch_inner = head / heads % inner;
    work.batch_outer = head / heads / inner;
    work.queries.begin = tile * kTileQueries;
    work.queries.end = work.queries.begin + min(kTileQueries, problem.queries - work.queries.begin);
    work.band = problem.band(work.batch());
    work.keys = work.band.seen_by_any(work.queries);
    return work;
  }

 private:
  uint32_t* counter_;
  uint32_t heads_;  // of all sequences
  uint32_t tiles_per_head_;
  uint32_t group_heads_;
  bool last_is_longest_;
};

}  // namespace anyattn::attention

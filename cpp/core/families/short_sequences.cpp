#include "core/families/short_sequences.h"

#include <algorithm>

#include "core/families/fused_backward.h"
#include "core/families/tiling.h"
#include "core/validate/workload.h"

namespace anyattn::core {
namespace {

/// From here on, larger tiles gain more by sharing what they load than they lose to padding.
constexpr int64_t kLongest = 48;
/// The same on Hopper, for the heads whose tiles there have most rows.
constexpr int64_t kLongestOnHopper = 64, kNarrowHead = 64;

Refusal refuse(const Workload& workload, const Kernel& kernel, const Device& device) {
  const Problem& p = workload.problem;
  const bool beside_tall_tiles = kernel.target == kHopper && kernel.max_dim <= kNarrowHead;
  const int64_t mean = beside_tall_tiles ? kLongestOnHopper : kLongest;
  if (workload.longest() > 2 * mean ||
      std::max(mean_tokens(p, Side::kQueries), mean_tokens(p, Side::kKeys)) > mean)
    return {"it is for sequences of up to {} tokens on average, and {} at most", {mean, 2 * mean}};
  if (p.group_size() > 1 && 2 * workload.longest(Side::kQueries) <= kernel.tile.queries)
    return {"GQA packing fills a tile better"};
  if (tile_count(p, kernel, false) < device.processors)
    return {"it is for at least {} tiles", {device.processors}};
  const auto tiles_of = [&](Side side) {
    return p.heads * tiles_per_head(p, side, p.batch, kernel.tile.queries);
  };
  if (std::max(tiles_of(Side::kQueries), tiles_of(Side::kKeys)) >> tile_bits(device) != 0)
    return {"its tiles would be more than a grid can have"};
  return {};
}

/// Sequences that fill no more than half a tile are faster on the smaller one.
Refusal refuse_whole(const Workload& workload, const Kernel& kernel, const Device& /*device*/) {
  const Problem& p = workload.problem;
  const int64_t rows = kernel.tile.keys;
  if (workload.longest() > rows || 2 * int64_t{p.keys} <= rows)
    return {"it is for over {} keys, and up to {} tokens", {rows / 2, rows}};
  return refuse_to_fuse(p);
}

}  // namespace

constinit const Family kShortSequences{
    .refuse = refuse, .cost = dense_cost, .plan = plan_dense, .rival_up_to = 2 * kLongestOnHopper};
constinit const Family kWholeSequences{.refuse = refuse_whole,
                                       .cost = dense_cost,
                                       .plan = plan_dense,
                                       .rival_up_to = 2 * kLongestOnHopper};

}  // namespace anyattn::core

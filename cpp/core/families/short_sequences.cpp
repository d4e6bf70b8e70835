#include "core/families/short_sequences.h"

#include <algorithm>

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
  const int64_t longest = beside_tall_tiles ? kLongestOnHopper : kLongest;
  const int64_t queries = workload.longest(Side::kQueries);
  const int64_t tokens = std::max(queries, workload.longest(Side::kKeys));
  if (tokens > 2 * longest) return {""};  // no rival, so `explain` leaves it out
  if (tokens > longest) return {"it is for sequences of up to {} tokens", {longest}};
  if (p.group_size() > 1 && 2 * queries <= kernel.tile.queries)
    return {"GQA packing fills a tile better"};
  if (tile_count(p, kernel, false) < device.processors)
    return {"it is for at least {} tiles", {device.processors}};
  return {};
}

}  // namespace

constinit const Family kShortSequences{.refuse = refuse, .cost = dense_cost, .plan = plan_dense};

}  // namespace anyattn::core

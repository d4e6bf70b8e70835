#include "core/families/fused_backward.h"

#include <algorithm>

#include "core/families/tiling.h"
#include "core/validate/workload.h"

namespace anyattn::core {
namespace {

/// Until a query sees this many keys for each of its columns, recomputing the scores costs less
/// than adding dq up in memory. Scores that are not plain cost more to recompute.
constexpr double kKeysToAddDq = 7, kKeysToAddDqWithOptions = 2;
/// The portable kernels multiply more slowly, and gain from this many keys in all.
constexpr double kKeysToAddDqByVectors = 64;
/// The same for a pair of CTAs, whose heads are wide.
constexpr double kKeysToAddDqInPairs = 256;
/// Up to this D + Dv, the split method's seven products beat a pair's five.
constexpr int32_t kNarrowHeads = 320;

Refusal refuse(const Workload& workload, const Kernel& kernel, const Device& /*device*/) {
  const Problem& p = workload.problem;
  if (const Refusal refusal = refuse_to_fuse(p)) return refusal;
  const bool in_pairs = kernel.cluster > 1;
  if (in_pairs && p.dim + p.value_dim <= kNarrowHeads)
    return {"it pays where the two head sizes add up to over {}", {kNarrowHeads}};
  const bool by_vectors = kernel.loading == Loading::kVectors;
  const double keys = keys_of_a_query(workload);
  const double per_column =
      kernel.traits_as<DenseTraits>().masked ? kKeysToAddDqWithOptions : kKeysToAddDq;
  const double by_tma = in_pairs ? kKeysToAddDqInPairs : per_column * kernel.max_dim;
  const double least_keys = by_vectors ? kKeysToAddDqByVectors : by_tma;
  if (keys < least_keys) {
    return {"a query sees about {} keys, and it pays from {}",
            {static_cast<int64_t>(keys), static_cast<int64_t>(least_keys)}};
  }
  // A KV head's splits share their sums, so more than two take no more room.
  const int64_t splits = p.group_size() > 1 ? 2 : 1;
  if (dense_workspace_bytes(workload, kernel, splits, 1) > workspace_allowance(p))
    return {"its workspace would be over twice the gradients' size in float32"};
  return {};
}

/// Hopper's rows differ in how many queries a step takes, padding included.
double cost(const Problem& p, const Kernel& kernel, const Device& device) {
  if (kernel.loading == Loading::kVectors) return dense_cost(p, kernel, device);
  const int64_t queries = mean_tokens(p, Side::kQueries);
  return static_cast<double>(round_up<int64_t>(queries, kernel.tile.queries)) / kernel.speed;
}

}  // namespace

Refusal refuse_to_fuse(const Problem& p) {
  if (!p.dq.present || !p.dk.present || !p.dv.present)
    return {"it computes dq, dk and dv together, and not all are asked for"};
  if (p.dbias.present) return {"it does not compute dbias"};
  if (p.sharers(p.dk) != p.sharers(p.dv)) return {"k and v broadcast differently"};
  return {};
}

constinit const Family kFusedBackward{.refuse = refuse, .cost = cost, .plan = plan_dense};

}  // namespace anyattn::core

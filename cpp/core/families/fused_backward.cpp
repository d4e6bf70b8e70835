#include "core/families/fused_backward.h"

#include "core/families/tiling.h"
#include "core/validate/workload.h"

namespace anyattn::core {
namespace {

/// Until a query sees this many keys for each of its columns, recomputing the scores costs less
/// than adding dq up in memory.
constexpr double kKeysToAddDq = 8;
/// The portable kernels multiply more slowly, and gain from this many keys in all.
constexpr double kKeysToAddDqByVectors = 64;
/// The same for a pair of CTAs, whose heads are wide.
constexpr double kKeysToAddDqInPairs = 256;
/// Up to this D + Dv, the split method's seven products beat a pair's five.
constexpr int32_t kNarrowHeads = 320;

/// Whether the first query that sees a key is sure to be at a multiple of kAccumRows in q.
bool queries_start_aligned(const Problem& p) {
  if (p.window.right == WindowBounds::kUnlimited) return true;
  if (p.q_offsets.present || (!p.has_q_offset && p.ragged())) return false;
  const Span seeing =
      Band(p.queries, {0, p.keys}, p.has_q_offset ? p.q_offset : p.keys - p.queries, p.window)
          .transposed()
          .seen_by_any({0, p.keys});
  return seeing.begin % Problem::kAccumRows == 0;
}

Refusal refuse(const Workload& workload, const Kernel& kernel, const Device& /*device*/) {
  const Problem& p = workload.problem;
  if (!p.dq.present || !p.dk.present || !p.dv.present)
    return {"it computes dq, dk and dv together, and not all are asked for"};
  if (p.sharers(p.dk) != p.sharers(p.dv)) return {"k and v broadcast differently"};
  const bool in_pairs = kernel.cluster > 1;
  if (in_pairs && p.dim + p.value_dim <= kNarrowHeads)
    return {"it pays where the two head sizes add up to over {}", {kNarrowHeads}};
  const bool by_vectors = kernel.loading == Loading::kVectors;
  if (!by_vectors && !queries_start_aligned(p))
    return {"the first query that sees a key may not be at a multiple of {}",
            {Problem::kAccumRows}};
  const double keys = typical_keys(p);
  const double by_tma = in_pairs ? kKeysToAddDqInPairs : kKeysToAddDq * kernel.max_dim;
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

}  // namespace

constinit const Family kFusedBackward{.refuse = refuse, .cost = dense_cost, .plan = plan_dense};

}  // namespace anyattn::core

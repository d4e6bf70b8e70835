#include "core/families/shared_bias.h"

#include <algorithm>

#include "core/families/dense.h"
#include "core/families/scratch.h"
#include "core/families/tiling.h"

namespace anyattn::core {
namespace {

/// Under this many queries or keys, the packed bias would be mostly padding.
constexpr int32_t kLeastTokens = 16;
/// With this many sharers, the time to pack a bias no longer counts.
constexpr int64_t kSharersToWiden = 128;
/// However few sequences there are, an ordered dbias may have this many float32 sums.
constexpr int64_t kLeastParts = 2;

/// The wider the heads, the less a bias costs beside the products. Its gradient always costs much.
int64_t least_sharers(const Problem& p) {
  if (p.dbias.present) return 2;
  return std::max(p.dim, p.value_dim) <= 64 ? 4 : 8;
}

/// Each tile of dk and dv must have one source, and dbias be summed only over the sequences that
/// share the bias.
Refusal refuse_gradients(const Workload& workload) {
  const Problem& p = workload.problem;
  if (p.has_v_dim && p.dk.present) return {"it does not add dv into dk"};
  for (const Member gradient : {&Problem::dk, &Problem::dv, &Problem::dbias}) {
    if (!(p.*gradient).present) continue;
    const bool of_bias = gradient == &Problem::dbias;
    if (workload.sums_across_launches(gradient))
      return {"a gradient is summed over several launches"};
    if (of_bias && p.terms_of(p.dbias) != Extents{p.terms_of(p.bias).batch, 1, 1, 1})
      return {"it sums dbias only over the sequences that share the bias"};
    if (!of_bias && p.sharers(p.*gradient).product() * p.group_size() != 1)
      return {"it does not sum dk or dv over query heads or sequences"};
  }
  return {};
}

Refusal refuse(const Workload& workload, const Kernel& kernel, const Device& /*device*/) {
  const Problem& p = workload.problem;
  if (kernel.dtype == DType::kFloat32 && !p.tf32) return {"it multiplies float32 only as TF32"};
  if (p.batch.product() == 0 || p.heads == 0) return {"the call is empty"};
  const int64_t sharers = p.terms_of(p.bias).batch.product();
  if (sharers < least_sharers(p))
    return {"the sequences that share a bias number {}, and it pays from {}",
            {sharers, least_sharers(p)}};
  const Extents bias = p.extents_of(p.bias);
  if (std::min(bias.token, bias.column) < kLeastTokens)
    return {"the bias varies over fewer than {} queries or keys", {kLeastTokens}};
  if (p.mask.strides.token != 0) return {"it takes only a mask that is the same for all queries"};
  if (!Problem::is_usual(p.scale)) return {"it takes only a scale from 2^-60 to 2^60"};
  return refuse_gradients(workload);
}

/// q's type, or float32.
DType packed_bias_dtype(const Problem& p, const Kernel& kernel) {
  // With small heads, unpacking 16 bits costs Hopper's forward pass more than reading 32.
  const bool widens = kernel.loading == Loading::kTensorMaps && p.pass == Pass::kForward &&
                      std::max(p.dim, p.value_dim) <= 32 &&
                      p.terms_of(p.bias).batch.product() >= kSharersToWiden;
  return widens ? DType::kFloat32 : p.readable_bias_dtype();
}

/// Fills in the order of a side's bias groups, and returns its grid.
Grid order_bias_groups(const Problem& p, const Kernel& kernel, Side side, const Device& device,
                       SharedBiasSchedule::Order& order) {
  const bool of_queries = side == Side::kQueries, adds = of_queries && p.dbias.present;
  const int64_t rows = tile_rows(kernel, side);
  const int64_t sharers = p.terms_of(p.bias).batch.product();
  const auto& traits = kernel.traits_as<SharedBiasTraits>();
  const auto bias_groups =
      ceil_div<int64_t>(sharers, of_queries ? traits.query_sequences : traits.key_sequences);
  const int64_t tiles = p.extents_of(p.bias).batch.product() * p.heads *
                        ceil_div<int64_t>(of_queries ? p.queries : p.keys, rows);

  if (adds && p.deterministic) {
    // A CTA takes a run of one tile's bias groups, and adds to a sum of that run's own. Those sums
    // take no more room than dq would in float32.
    const auto wanted = ceil_div<int64_t>(int64_t{4} * device.processors, tiles);
    order.ordered = true;
    order.parts = std::min({bias_groups, wanted, std::max(sharers * p.dim / p.keys, kLeastParts)});
    return grid_for(tiles * order.parts, kernel, side, device);
  }
  // Each half of the L2 keeps its own copy of what it reads, and q, k and v pass through as well.
  const int64_t score_bytes =
      size_of(packed_bias_dtype(p, kernel)) + (adds ? size_of(DType::kFloat32) : 0);
  const int64_t tile_bytes = rows * (of_queries ? p.keys : p.queries) * score_bytes;
  const int64_t most = std::max<int64_t>(device.cache_bytes / 4 / tile_bytes, 1);
  order.cached_tiles = ceil_div(tiles, ceil_div(tiles, most));
  return grid_for(tiles * bias_groups, kernel, side, device);
}

/// The bias, and the sums of its gradient, as attention/packed_bias.cuh describes them.
void stage_bias(const Workload& workload, const Kernel& kernel, int64_t parts,
                Workspace& workspace) {
  using Role = Staging::Role;
  const Problem& p = workload.problem;
  const Extents padded{p.batch, round_up<int64_t>(p.queries, Problem::kMaskBlock), p.heads,
                       round_up<int64_t>(p.keys, Problem::kMaskBlock)};
  workspace.stage(
      {Role::kPacked, "bias", &Problem::packed_bias, packed_bias_dtype(p, kernel), padded},
      p.bias.strides, workload);
  if (!p.dbias.present) return;
  const Extents sums = Problem::in_whole_fragments(p.score_extents()), terms{{1, 1}, 1, parts, 1};
  workspace.stage({Role::kZeroed, "dbias", &Problem::dbias_accum, DType::kFloat32, sums, terms},
                  p.dbias.strides, workload);
}

Schedule plan(const Workload& workload, const Kernel& kernel, const Device& device,
              Workspace& workspace) {
  const Problem& p = workload.problem;
  SharedBiasSchedule own;
  const Grid queries = order_bias_groups(p, kernel, Side::kQueries, device, own.queries);
  const Grid keys = p.dk.present || p.dv.present
                        ? order_bias_groups(p, kernel, Side::kKeys, device, own.keys)
                        : Grid{};
  stage_lse_delta(workload, workspace);
  stage_masks(workload, false, workspace);
  stage_bias(workload, kernel, own.queries.parts, workspace);
  return {queries, keys, Opaque(own)};
}

}  // namespace

constinit const Family kSharedBias{
    .refuse = refuse, .cost = dense_cost, .plan = plan, .packs_bias = true};

}  // namespace anyattn::core

#include "core/planner.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/require.h"
#include "core/tensor.h"

namespace anyattn::core {
namespace {

constexpr size_t kWorkspaceGranule = 256;
constexpr int64_t kMostGpuTiles = std::numeric_limits<int32_t>::max();
/// Less than this takes about as long as waking a thread.
constexpr double kFlopsPerThread = 2e6;

/// Why a kernel cannot serve, from the farthest miss to the nearest.
enum class Obstacle : uint8_t { kTarget, kDType, kHeadSize, kSharedMemory, kNone };

Obstacle find_obstacle(const Kernel& kernel, const Problem& p, const Device& device) {
  if (!runs_on(kernel.target, device.target)) return Obstacle::kTarget;
  if (kernel.dtype != p.q.dtype) return Obstacle::kDType;
  if (p.dim > kernel.max_dim || p.value_dim > kernel.max_value_dim) return Obstacle::kHeadSize;
  return kernel.shared_bytes > device.shared_bytes ? Obstacle::kSharedMemory : Obstacle::kNone;
}

[[noreturn]] void refuse(const Problem& p, const Device& device, std::span<const Kernel> table) {
  Obstacle nearest = Obstacle::kTarget;
  int32_t widest = 0;
  for (const Kernel& kernel : table) {
    const Obstacle obstacle = find_obstacle(kernel, p, device);
    nearest = std::max(nearest, obstacle);
    if (obstacle == Obstacle::kHeadSize) {
      widest = std::max(widest, std::min(kernel.max_dim, kernel.max_value_dim));
    }
  }
  const std::string where = join(device.name, " (", name_of(device.target), ")");
  if (nearest == Obstacle::kDType) {
    fail<UnsupportedError>("q is ", TypeName{to_dlpack(p.q.dtype)},
                           ", and this build has no kernel for that on ", where,
                           ". Cast q, k and v to bfloat16 or float16, or move them to the CPU.");
  }
  if (nearest == Obstacle::kHeadSize) {
    fail<UnsupportedError>("the head sizes are ", p.dim, " (q and k) and ", p.value_dim,
                           " (v), and this build's kernels for ", where, " take up to ", widest,
                           ". The CPU takes any head size.");
  }
  if (nearest == Obstacle::kSharedMemory) {
    fail<UnsupportedError>("no kernel for head size ", p.dim, " fits the ", device.shared_bytes,
                           " bytes of shared memory of ", where, ".");
  }
  fail<UnsupportedError>("this build has no kernel for ", where, ". ",
                         device.target.platform == Platform::kCpu
                             ? "Build anyattn on an x86-64 machine."
                             : "The GPU kernels need Hopper (sm90), and a build made with nvcc and "
                               "ANYATTN_CUDA_ARCHS=90a.");
}

/// The rows that a kernel cuts into tiles: one head's queries, or those of a key head's group.
int64_t rows_per_head(const Kernel& kernel, const Problem& p) {
  return p.queries * (kernel.packs_heads ? p.group_size() : 1);
}

int64_t tile_count(const Kernel& kernel, const Problem& p) {
  const int64_t heads = p.sequence_heads() / (kernel.packs_heads ? p.group_size() : 1);
  return heads * ceil_div<int64_t>(rows_per_head(kernel, p), kernel.tile.queries);
}

/// About how many keys a query sees.
double typical_keys(const Problem& p) {
  const double keys = p.keys, side = std::max(keys - p.queries / 2.0, keys / 2);
  const auto reach = [&](int64_t limit, double unlimited) {
    return limit == Reach::kUnlimited ? unlimited : static_cast<double>(limit);
  };
  return p.reach == Reach{}
             ? keys
             : std::min(keys, reach(p.reach.left, side) + reach(p.reach.right, side));
}

/// In arbitrary units. It counts what a tile's size wastes: rows and keys that only pad a tile,
/// scores beside a mask's diagonals, and workers that idle in the last wave.
double estimate_time(const Kernel& kernel, const Problem& p, const Device& device) {
  const int64_t rows = rows_per_head(kernel, p), step = kernel.row_step;
  const auto tile_rows =
      static_cast<double>(std::min<int64_t>(round_up(rows, step), kernel.tile.queries));
  double waves = static_cast<double>(tile_count(kernel, p)) / device.processors;
  double keys = typical_keys(p);
  if (p.reach == Reach{}) {
    waves = std::ceil(waves);
  } else {
    waves = std::max(waves, 1.0);
    keys += static_cast<double>(step + kernel.tile.keys) / 2;
  }
  return waves * tile_rows * keys / kernel.speed;
}

/// The first kernel that fits sets the target and the head sizes. Its peers differ in their tiles.
const Kernel& choose_kernel(const Problem& p, const Device& device, std::span<const Kernel> table) {
  const Kernel* best = nullptr;
  for (const Kernel& kernel : table) {
    if (find_obstacle(kernel, p, device) != Obstacle::kNone) continue;
    if (best == nullptr || (kernel.target == best->target && kernel.max_dim == best->max_dim &&
                            kernel.max_value_dim == best->max_value_dim &&
                            estimate_time(kernel, p, device) < estimate_time(*best, p, device))) {
      best = &kernel;
    }
  }
  if (best == nullptr) refuse(p, device, table);
  return *best;
}

Schedule schedule_threads(const Kernel& kernel, const Problem& p, const Device& device) {
  // A few rows cost as much as a vector of them: the time goes into reading k and v.
  const double rows = static_cast<double>(p.sequence_heads()) * std::max(p.queries, 8);
  const double flops =
      2 * rows * (typical_keys(p) + 1) * (static_cast<double>(p.dim) + p.value_dim);
  const auto most =
      static_cast<double>(std::min<int64_t>(tile_count(kernel, p), device.processors));
  return {.workers = static_cast<int>(std::max(1.0, std::min(most, flops / kFlopsPerThread)))};
}

Schedule schedule_blocks(const Kernel& kernel, const Problem& p, const Device& device) {
  const int64_t tiles = tile_count(kernel, p);
  require(tiles <= kMostGpuTiles, "the call has ", tiles, " tiles of ", kernel.tile.queries,
          " queries; on a GPU the limit is 2^31 - 1. Split the batch.");
  Schedule schedule{.workers = static_cast<int>(clamp<int64_t>(tiles, 1, device.processors))};
  schedule.queued = tiles > device.processors;
  if (p.reach == Reach{}) return schedule;  // tiles of one length need no sorting

  // Each half of the L2 keeps its own copy of what its multiprocessors read, and q and out pass
  // through as well, so keys and values get a third of it.
  const int64_t head_bytes = size_of(p.k.dtype) * std::max(p.keys, 1) * (p.dim + p.value_dim);
  schedule.heads_per_group =
      std::max<int64_t>(device.cache_bytes / 3 / head_bytes, 1) * p.group_size();
  return schedule;
}

/// Lays an input out with each head's rows together, and reserves room for it.
Staging stage(const Problem& p, const RowInput& input, size_t& workspace_bytes) {
  const Operand& from = p.*input.operand;
  Staging staging{
      .offset = workspace_bytes, .strides = {.column = 1}, .extents = (p.*input.extents)()};
  int64_t elements = round_up(staging.extents.column, kRowAlignment / size_of(from.dtype));
  const auto lay_out = [&](int64_t source_stride, int64_t& extent, int64_t& stride) {
    extent = source_stride == 0 ? 1 : extent;
    stride = source_stride == 0 ? 0 : elements;
    elements *= extent;
  };
  lay_out(from.strides.token, staging.extents.token, staging.strides.token);
  lay_out(from.strides.head, staging.extents.head, staging.strides.head);
  lay_out(from.strides.batch.inner, staging.extents.batch.inner, staging.strides.batch.inner);
  lay_out(from.strides.batch.outer, staging.extents.batch.outer, staging.strides.batch.outer);
  workspace_bytes += round_up<size_t>(elements * size_of(from.dtype), kWorkspaceGranule);
  return staging;
}

}  // namespace

bool reads_in_place(const Kernel& kernel, const Workload& workload, const RowInput& input) {
  const Operand& operand = workload.problem.*input.operand;
  const Extents extents = (workload.problem.*input.extents)();
  if (kernel.copy == nullptr || extents.token == 0) return true;
  return operand.fits_tensor_map(extents.column) &&
         std::ranges::all_of(workload.loops, [&](const BatchAxis& loop) {
           return loop.strides[index_of(input.operand)] * size_of(operand.dtype) % kRowAlignment ==
                  0;
         });
}

Decision decide(const Workload& workload, const Device& device, std::span<const Kernel> table) {
  const Problem& p = workload.problem;
  const Kernel& kernel = choose_kernel(p, device, table);
  Decision decision{.kernel = &kernel};
  if (workload.launches() == 0) return decision;

  decision.schedule = device.target.platform == Platform::kCpu ? schedule_threads(kernel, p, device)
                                                               : schedule_blocks(kernel, p, device);
  if (decision.schedule.queued) decision.workspace_bytes = kWorkspaceGranule;
  for (size_t i = 0; i < kRowInputs.size(); ++i) {
    if (reads_in_place(kernel, workload, kRowInputs[i])) continue;
    decision.staging[i] = stage(p, kRowInputs[i], decision.workspace_bytes);
  }
  return decision;
}

}  // namespace anyattn::core

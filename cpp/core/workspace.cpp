#include "core/workspace.h"

#include <algorithm>
#include <utility>

namespace anyattn::core {
namespace {

constexpr size_t kGranule = 256;
using Role = Staging::Role;

/// Dense, padded rows, with each head's together. Axes along which `like` is broadcast take no
/// room. Each head has `parts` heads, and only a sum outlasts a launch.
Staging stage(Staging staging, const Operand& like, const Workload& workload, int64_t parts = 1) {
  Extents& extents = staging.extents;
  int64_t elements = round_up(extents.column, kRowAlignment / size_of(staging.dtype));
  const auto next_stride = [&](int64_t like_stride, int64_t& extent) -> int64_t {
    if (like_stride != 0) return std::exchange(elements, elements * extent);
    extent = 1;
    return 0;
  };
  staging.strides.column = 1;
  staging.strides.token = next_stride(like.strides.token, extents.token);
  int64_t heads = extents.head * parts;
  staging.strides.head = next_stride(parts > 1 ? 1 : like.strides.head, heads);
  extents.head = heads / parts;
  staging.strides.batch.inner = next_stride(like.strides.batch.inner, extents.batch.inner);
  staging.strides.batch.outer = next_stride(like.strides.batch.outer, extents.batch.outer);
  for (BatchAxis loop : workload.loops) {
    const int64_t like_stride =
        staging.role == Role::kSum ? loop.strides[index_of(staging.operand)] : 0;
    staging.loop_strides.push_back(next_stride(like_stride, loop.size));
  }
  staging.bytes = elements * size_of(staging.dtype);
  return staging;
}

bool reads_in_place(const Workload& workload, Member member, int64_t columns) {
  const Operand& operand = workload.problem.*member;
  return operand.dtype == workload.problem.q.dtype && operand.fits_tensor_map(columns) &&
         std::ranges::all_of(workload.loops, [&](const BatchAxis& loop) {
           return loop.strides[index_of(member)] * size_of(operand.dtype) % kRowAlignment == 0;
         });
}

size_t queue_bytes(const Schedule& schedule) {
  return schedule.queued ? sizeof(QueueHeader) + schedule.table_entries * sizeof(QueueEntry) : 0;
}

}  // namespace

std::vector<Staging> copies_needed(const Workload& workload, const Kernel& kernel) {
  const Problem& p = workload.problem;
  std::vector<Staging> copies;
  const auto consider = [&](const char* name, Member member, const Extents& extents) {
    const bool has_rows =
        (p.*member).present && extents.token > 0 && extents.head > 0 && p.batch.product() > 0;
    if (!kernel.needs_tensor_maps || !has_rows || reads_in_place(workload, member, extents.column))
      return;
    copies.push_back(stage({Role::kCopy, name, member, p.q.dtype, extents}, p.*member, workload));
  };
  consider("q", &Problem::q, p.q_extents());
  consider("k", &Problem::k, p.k_extents());
  consider("v", &Problem::v, p.v_extents());
  consider("dout", &Problem::dout, p.out_extents());
  return copies;
}

Workspace lay_out_workspace(const Workload& workload, const Kernel& kernel, const Schedule& queries,
                            const Schedule& keys) {
  const Problem& p = workload.problem;
  Workspace workspace{.stagings = copies_needed(workload, kernel)};

  const auto add_scratch = [&](const char* name, Member member, const Extents& extents) {
    const int64_t per_sequence = p.packed(Side::kQueries) ? 0 : 1;
    const Operand like{.strides = {{per_sequence, per_sequence}, 1, 1}};
    workspace.stagings.push_back(
        stage({Role::kScratch, name, member, DType::kFloat32, extents}, like, workload));
  };
  if (kernel.needs_statistics) add_scratch("statistics", &Problem::statistics, p.each_query(4));
  if (kernel.adds_dq) add_scratch("dq_sums", &Problem::dq_sums, p.dq_sums_extents());

  const auto consider_sum = [&](const char* name, Member member, const Extents& extents) {
    const bool across_launches = std::ranges::any_of(
        workload.loops, [&](const BatchAxis& loop) { return loop.strides[index_of(member)] == 0; });
    if (!(p.*member).present || (keys.splits == 1 && !across_launches)) return;
    workspace.stagings.push_back(
        stage({Role::kSum, name, member, p.lse.dtype, extents}, p.*member, workload, keys.parts));
  };
  consider_sum("dk", &Problem::dk, p.k_extents());
  consider_sum("dv", &Problem::dv, p.v_extents());

  workspace.bytes = round_up(std::max(queue_bytes(queries), queue_bytes(keys)), kGranule);
  for (Staging& staging : workspace.stagings) {
    staging.offset = workspace.bytes;
    workspace.bytes += round_up(staging.bytes, kGranule);
  }
  return workspace;
}

}  // namespace anyattn::core

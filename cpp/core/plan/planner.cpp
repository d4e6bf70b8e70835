#include "core/plan/planner.h"

#include <algorithm>

#include "core/plan/family.h"
#include "core/plan/obstacle.h"

namespace anyattn::core {
namespace {

/// Whether two rows differ only in their tiles, so that their costs can be compared.
bool are_peers(const Kernel& a, const Kernel& b) {
  return a.family == b.family && a.max_dim == b.max_dim && a.max_value_dim == b.max_value_dim &&
         a.dtype == b.dtype && a.pass == b.pass && a.target == b.target && a.loading == b.loading &&
         a.offers == b.offers && a.needs == b.needs;
}

/// The first row that fits fixes the family, the target and the head sizes. The family's cost then
/// picks among that row's peers.
const Kernel& choose_kernel(const Request& request, KernelList table) {
  const Problem& p = request.workload.problem;
  const DType dtype = computed_as(p.q.dtype);
  const auto fits = [&](const Kernel& kernel) {
    // The quick test comes first: a small call would otherwise spend much of its time here.
    return kernel.dtype == dtype && request.obstacle_to(kernel) == Obstacle::kNone;
  };
  const auto cost = [&](const Kernel& kernel) {
    return kernel.family->cost(p, kernel, request.device);
  };
  const auto first = std::ranges::find_if(table, fits);
  if (first == table.end()) fail_for_lack_of_kernel(request, table);
  const Kernel* best = &*first;
  for (const Kernel& kernel : KernelList(first + 1, table.end())) {
    if (are_peers(kernel, *first) && cost(kernel) < cost(*best) && fits(kernel)) best = &kernel;
  }
  return *best;
}

/// The two sides run one after the other, and so share it.
void add_scheduler(Schedule& schedule, Workspace& workspace) {
  const auto bytes_for = [](const Grid& grid) {
    return grid.dynamic ? sizeof(SchedulerHeader) + grid.table_entries * sizeof(TileListEntry) : 0;
  };
  const size_t bytes = std::max(bytes_for(schedule.queries), bytes_for(schedule.keys));
  if (bytes > 0)
    schedule.scheduler = workspace.add<SchedulerHeader>(ceil_div(bytes, sizeof(SchedulerHeader)));
}

}  // namespace

Decision decide(const Workload& workload, const Device& device, std::span<const Kernel> table) {
  const Kernel& kernel = choose_kernel({workload, device}, table);
  Decision decision{&kernel};
  if (workload.launches() == 0) return decision;
  Workspace& workspace = decision.workspace;
  workspace.stage_copies(workload, kernel);
  decision.schedule = kernel.family->plan(workload, kernel, device, workspace);
  workspace.stage_remaining_sums(workload);
  add_scheduler(decision.schedule, workspace);
  return decision;
}

}  // namespace anyattn::core

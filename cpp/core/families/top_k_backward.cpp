#include "core/families/top_k_backward.h"

#include "core/families/scratch.h"
#include "core/families/tiling.h"

namespace anyattn::core {
namespace {

Refusal refuse(const Workload& workload, const Kernel& kernel, const Device& /*device*/) {
  const Problem& p = workload.problem;
  if (!p.has_v_dim || !p.dq.present || !p.dk.present)
    return {"it computes dq and dk together, for a call with v_dim"};
  if (p.dim % 4 != 0) return {"it adds dk up in vectors of four"};
  return refuse_sparse(workload, kernel);
}

double cost(const Problem& /*p*/, const Kernel& /*kernel*/, const Device& /*device*/) { return 0; }

Schedule plan(const Workload& workload, const Kernel& kernel, const Device& device,
              Workspace& workspace) {
  Grid grid = grid_for(SparseTiles(workload.problem, kernel.tile.queries).all, kernel,
                       Side::kQueries, device);
  grid.dynamic = false;
  stage_lse_delta(workload, workspace);
  return {.queries = grid, .own = Opaque(SplitKvSchedule{})};
}

}  // namespace

constinit const Family kTopKBackward{.refuse = refuse, .cost = cost, .plan = plan};

}  // namespace anyattn::core

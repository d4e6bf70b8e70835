#include "core/plan/execute.h"

#include <utility>

#include "core/plan/backends.h"
#include "core/plan/family.h"
#include "core/problem/require.h"
#include "core/validate/index_values.h"
#include "core/validate/tensor_rules.h"

namespace anyattn::core {
namespace {

using Role = Staging::Role;

void check_addresses(const Workload& workload, const Decision& decision, const Context& context) {
  const Workspace& workspace = decision.workspace;
  check_workspace(context, workspace.bytes);
  const Kernel& kernel = *decision.kernel;
  if (const auto check = kernel.family->check_addresses) check(workload.problem, kernel);
  Workspace needed;
  needed.stage_copies(workload, kernel);
  for (const Staging& copy : needed.stagings) {
    require(workspace.has(copy.operand), copy.name, " is not aligned to ", kRowAlignment,
            " bytes, as it was when planned. Plan again with this address.");
  }
}

/// The workload as the kernel sees it.
Workload staged(Workload workload, const Workspace& workspace, void* memory) {
  const auto replace = [&](Member operand, const Staging& staging) {
    workload.problem.*operand = {.data = static_cast<std::byte*>(memory) + staging.offset,
                                 .strides = staging.strides,
                                 .dtype = staging.dtype,
                                 .present = true,
                                 .accumulates = staging.role == Role::kSum};
    for (size_t i = 0; i < workload.loops.size(); ++i) {
      workload.loops[i].strides[index_of(operand)] = staging.loop_strides[i];
    }
  };
  for (const Staging& staging : workspace.stagings) replace(staging.operand, staging);
  if (!workload.problem.has_v_dim) return workload;
  for (const Member operand : {&Problem::v, &Problem::dv}) {
    if (const Staging* staging = workspace.stand_in_for(operand, workload.problem))
      replace(operand, *staging);
  }
  return workload;
}

/// A kernel sums dk and dv over the same sequences, so if k and v broadcast differently it runs
/// once for each.
void launch(Problem problem, const Decision& decision, int device, const Context& context) {
  const Launch each{problem, decision.schedule, device, context};
  if (problem.dk.present && problem.dv.present &&
      problem.sharers(problem.dk) != problem.sharers(problem.dv)) {
    const Operand dv = std::exchange(problem.dv, {});
    decision.kernel->launch(each);
    problem.dq = problem.dk = problem.dbias = problem.dsinks = {};
    problem.dv = dv;
  }
  decision.kernel->launch(each);
}

}  // namespace

void execute(const Workload& workload, const Decision& decision, const Device& device,
             const Context& context) {
  const int64_t launches = workload.launches();
  if (launches == 0) return;
  const BackendOps& ops = backend_ops(device.target.platform);
  const std::vector<Staging>& stagings = decision.workspace.stagings;
  check_addresses(workload, decision, context);
  for (int64_t i = 0;
       device.checks_indices && has_values_to_check(workload.problem) && i < launches; ++i) {
    check_indices(workload.problem_of(i), ops, device.index, context);
  }

  const Workload inner = staged(workload, decision.workspace, context.workspace);
  for (const Staging& staging : stagings) {
    if (staging.role != Role::kSum) continue;
    ops.zero((inner.problem.*staging.operand).data, staging.bytes, device.index, context);
  }
  for (int64_t i = 0; i < launches; ++i) {
    const Problem callers = workload.problem_of(i), kernels = inner.problem_of(i);
    for (const Staging& staging : stagings) {
      if (staging.role == Role::kZeroed)
        ops.zero((kernels.*staging.operand).data, staging.bytes, device.index, context);
      if (staging.role != Role::kCopy) continue;
      ops.gather({callers.*staging.operand, kernels.*staging.operand, staging.extents},
                 device.index, context);
    }
    launch(kernels, decision, device.index, context);
    for (const Staging& staging : stagings) {  // a later launch's sum replaces this one
      if (staging.role != Role::kSum) continue;
      ops.sum({kernels.*staging.operand, callers.*staging.operand, staging.extents, staging.terms},
              device.index, context);
    }
  }
}

}  // namespace anyattn::core

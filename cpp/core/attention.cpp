#include "anyattn/attention.h"

#include <algorithm>
#include <utility>

#include "core/backends.h"
#include "core/planner.h"
#include "core/require.h"
#include "core/tensor.h"
#include "core/validate.h"

namespace anyattn {

struct Plan::State {
  core::Workload workload;
  core::Device device;
  core::Decision decision;
  bool runnable;
};

OutputLayouts output_layouts(const Forward& call) { return core::output_layouts(call); }

Plan plan(const Forward& call, std::string_view target) {
  core::Workload workload = core::validate(call);
  core::Device device =
      target.empty() ? core::find_device(workload.device) : core::typical_device(target, "target");
  const core::Decision decision = core::decide(workload, device, core::kernel_table());
  return Plan(std::make_shared<const Plan::State>(
      Plan::State{std::move(workload), std::move(device), decision, target.empty()}));
}

void run(const Plan& plan, const Forward& call, const Context& context) {
  using core::require;
  const auto& [planned, device, decision, runnable] = *plan.state_;
  const core::Kernel& kernel = *decision.kernel;
  const core::Workload workload = core::validate(call);
  core::require_memory(call);
  require(runnable, "this plan was made for the target \"", name_of(device.target),
          "\" and can only be inspected. Plan without a target to run.");
  require(
      workload.same_but_for_addresses(planned),
      "the call's shapes, strides, types, options or device differ from the plan's. Plan again.");
  require(context.threads >= 0, "threads is ", context.threads, "; it must not be negative.");
  if (workload.launches() == 0) return;
  require(
      decision.workspace_bytes == 0 || (context.workspace != nullptr &&
                                        reinterpret_cast<uintptr_t>(context.workspace) % 16 == 0),
      "the workspace is ", context.workspace, "; this plan needs ", decision.workspace_bytes,
      " bytes, aligned to 16.");
  for (size_t input = 0; input < decision.staging.size(); ++input) {
    require(
        decision.staging[input] || core::reads_in_place(kernel, workload, core::kRowInputs[input]),
        core::kRowInputs[input].name, " is not aligned to ", core::kRowAlignment,
        " bytes, as it was when planned. Plan again with this address.");
  }

  for (int64_t launch = 0; launch < workload.launches(); ++launch) {
    core::Problem problem = workload.problem_of(launch);
    for (size_t input = 0; input < decision.staging.size(); ++input) {
      const std::optional<core::Staging>& staging = decision.staging[input];
      if (!staging) continue;
      core::Operand& operand = problem.*core::kRowInputs[input].operand;
      const core::Operand source = operand;
      operand.data = static_cast<std::byte*>(context.workspace) + staging->offset;
      operand.strides = staging->strides;
      kernel.copy({source, operand, staging->extents}, device.index, context);
    }
    kernel.launch({problem, kernel.tile, decision.schedule, device.index, context});
  }
}

Plan::Plan(std::shared_ptr<const State> state) : state_(std::move(state)) {}

std::string Plan::kernel() const {
  const core::Kernel& kernel = *state_->decision.kernel;
  std::string name = core::join(kernel.family, '_', core::TypeName{to_dlpack(kernel.dtype)});
  if (kernel.max_dim != core::Kernel::kAnyDim) name += core::join("_d", kernel.max_dim);
  if (kernel.max_dim != kernel.max_value_dim) name += core::join("_v", kernel.max_value_dim);
  return name;
}

std::string Plan::target() const { return name_of(state_->device.target); }
Tile Plan::tile() const { return state_->decision.kernel->tile; }
size_t Plan::shared_bytes() const { return state_->decision.kernel->shared_bytes; }
size_t Plan::workspace_bytes() const { return state_->decision.workspace_bytes; }
int64_t Plan::launches() const { return state_->workload.launches(); }

std::vector<std::string> Plan::copies() const {
  std::vector<std::string> names;
  for (size_t input = 0; input < core::kRowInputs.size(); ++input) {
    if (state_->decision.staging[input]) names.emplace_back(core::kRowInputs[input].name);
  }
  return names;
}

std::string Plan::to_string() const {
  const core::Decision& decision = state_->decision;
  std::string copied;
  for (const std::string& name : copies()) copied += (copied.empty() ? "" : ", ") + name;
  if (!copied.empty()) {
    copied += core::join(" (the kernel reads dense rows at multiples of ", core::kRowAlignment,
                         " bytes)");
  }
  const bool on_cpu = state_->device.target.platform == core::Platform::kCpu;
  std::ostringstream text;
  text << "kernel     " << kernel() << '\n'
       << "target     " << target() << ", " << state_->device.name << '\n'
       << "tile       " << tile().queries << " queries x " << tile().keys << " keys\n"
       << "launches   " << launches() << ", of " << decision.schedule.workers
       << (on_cpu ? " thread" : " block") << (decision.schedule.workers == 1 ? "\n" : "s\n")
       << "shared     " << shared_bytes() << " bytes\n"
       << "workspace  " << workspace_bytes() << " bytes\n"
       << "copies     " << (copied.empty() ? "none" : copied);
  return text.str();
}

}  // namespace anyattn

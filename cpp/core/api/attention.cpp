#include "anyattn/attention.h"

#include <utility>

#include "core/plan/backends.h"
#include "core/plan/execute.h"
#include "core/plan/obstacle.h"
#include "core/problem/require.h"
#include "core/validate/build_problem.h"
#include "core/validate/tensor.h"

namespace anyattn {

struct Plan::State {
  core::Workload workload;
  core::Device device;
  core::Decision decision;
  bool runnable;

  static Plan make(core::Workload workload, std::string_view target) {
    core::Device device = target.empty() ? core::find_device(workload.device)
                                         : core::typical_device(target, "target");
    core::leave_margin(device, workload.sm_margin);
    core::Decision decision = core::decide(workload, device, core::kernel_table());
    return Plan(std::make_shared<const State>(
        State{std::move(workload), std::move(device), std::move(decision), target.empty()}));
  }

  void run(const core::Workload& call, const Context& context) const {
    using core::require;
    require(call.lacks_memory == nullptr, call.lacks_memory, "'s data pointer is null.");
    require(runnable,
            "this plan was made for a target, and can only be inspected. Plan without one to run.");
    require(
        call.same_but_for_addresses(workload),
        "the call's shapes, strides, types, options or device differ from the plan's. Plan again.");
    require(context.threads >= 0, "threads is ", context.threads, "; it must not be negative.");
    core::execute(call, decision, device, context);
  }
};

OutputLayouts output_layouts(const Forward& call) { return core::output_layouts(call); }
GradientLayouts output_layouts(const Backward& call) { return core::output_layouts(call); }
OutputLayouts output_layouts(const Jvp& call) { return core::output_layouts(call); }

Plan plan(const Forward& call, std::string_view target) {
  return Plan::State::make(core::validate(call), target);
}
Plan plan(const Backward& call, std::string_view target) {
  return Plan::State::make(core::validate(call), target);
}
Plan plan(const Jvp& call, std::string_view target) {
  return Plan::State::make(core::validate(call), target);
}

void run(const Plan& plan, const Forward& call, const Context& context) {
  plan.state_->run(core::validate(call), context);
}
void run(const Plan& plan, const Backward& call, const Context& context) {
  plan.state_->run(core::validate(call), context);
}
void run(const Plan& plan, const Jvp& call, const Context& context) {
  plan.state_->run(core::validate(call), context);
}

Plan::Plan(std::shared_ptr<const State> state) : state_(std::move(state)) {}

std::string Plan::kernel() const {
  const core::Kernel& kernel = *state_->decision.kernel;
  std::string name = core::join(kernel.name, '_', core::TypeName{to_dlpack(kernel.dtype)});
  if (kernel.max_dim != core::Kernel::kAnyDim) name += core::join("_d", kernel.max_dim);
  if (kernel.max_dim != kernel.max_value_dim) name += core::join("_v", kernel.max_value_dim);
  return name;
}

std::string Plan::target() const { return name_of(state_->device.target); }
Tile Plan::tile() const { return state_->decision.kernel->tile; }
size_t Plan::shared_bytes() const { return state_->decision.kernel->shared_bytes; }
size_t Plan::workspace_bytes() const { return state_->decision.workspace.bytes; }
int64_t Plan::launches() const { return state_->workload.launches(); }

std::vector<std::string> Plan::copies() const {
  std::vector<std::string> names;
  for (const core::Staging& staging : state_->decision.workspace.stagings) {
    using enum core::Staging::Role;
    if (staging.role == kCopy || staging.role == kPacked) names.emplace_back(staging.name);
  }
  return names;
}

std::string Plan::to_string() const {
  const core::Decision& decision = state_->decision;
  std::string copied;
  for (const std::string& name : copies()) copied += (copied.empty() ? "" : ", ") + name;
  if (!copied.empty()) {
    copied += core::join(
        " (the kernel reads dense rows of q's type at multiples of ", core::kRowAlignment, " bytes",
        decision.kernel->family->packs_bias ? ", and a bias in its own order)" : ")");
  }
  const bool on_cpu = state_->device.target.platform == core::Platform::kCpu;
  const int workers = decision.schedule.queries.workers;
  std::ostringstream text;
  text << "kernel     " << kernel() << '\n'
       << "target     " << target() << ", " << state_->device.name << '\n'
       << "tile       " << tile().queries << " queries x " << tile().keys << " keys\n"
       << "launches   " << launches() << ", of " << workers << (on_cpu ? " thread" : " block")
       << (workers == 1 ? "\n" : "s\n") << "shared     " << shared_bytes() << " bytes\n"
       << "workspace  " << workspace_bytes() << " bytes\n"
       << "copies     " << (copied.empty() ? "none" : copied);
  const core::Request request{state_->workload, state_->device};
  for (const std::string& line : passed_over(request, core::kernel_table(), *decision.kernel))
    text << "\nnot        " << line;
  return text.str();
}

}  // namespace anyattn

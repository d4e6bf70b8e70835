// Causal attention, checked against the plain formula.
#include "arrays.h"

namespace example {
namespace {

bool forward(const Device& device) {
  const std::vector<int64_t> shape = {kTokens, kHeads, kDim};
  const Array q(device, shape, random_values()), k(device, shape, random_values());
  const Array v(device, shape, random_values()), out(device, shape);

  const anyattn::Forward call{.q = q.tensor(),
                              .k = k.tensor(),
                              .v = v.tensor(),
                              .out = out.tensor(),
                              .options = {.causal = true}};
  const anyattn::Plan plan = anyattn::plan(call);
  const std::shared_ptr<void> workspace = device.allocate(plan.workspace_bytes());
  anyattn::run(plan, call, {.stream = device.stream(), .workspace = workspace.get()});

  std::cout << plan.to_string() << '\n';
  return matches(out.values(), plain_formula(q.values(), k.values(), v.values()));
}

}  // namespace
}  // namespace example

int main() { return example::on_each_device(example::forward); }

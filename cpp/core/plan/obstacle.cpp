#include "core/plan/obstacle.h"

#include <algorithm>
#include <string_view>

#include "core/problem/require.h"
#include "core/validate/tensor.h"

namespace anyattn::core {
namespace {

/// Of some rows, the first that comes nearest to serving a call.
struct NearestMiss {
  Obstacle obstacle = Obstacle::kTarget;
  const Kernel* kernel = nullptr;
  int32_t widest = 0, widest_value = 0;  // of the rows whose heads are too small
};

/// Among the rows of this name, or without one among all.
NearestMiss nearest_miss(const Request& request, KernelList table, std::string_view name = {}) {
  NearestMiss miss;
  for (const Kernel& kernel : table) {
    if (!name.empty() && kernel.name != name) continue;
    const Obstacle obstacle = request.obstacle_to(kernel);
    if (obstacle > miss.obstacle) miss.obstacle = obstacle, miss.kernel = &kernel;
    if (obstacle != Obstacle::kHeadSize) continue;
    miss.widest = std::max(miss.widest, kernel.max_dim);
    miss.widest_value = std::max(miss.widest_value, kernel.max_value_dim);
  }
  return miss;
}

std::string text_of(const Refusal& refusal) {
  std::string text = refusal.text;
  for (const int64_t number : refusal.numbers) {
    if (const size_t at = text.find("{}"); at != std::string::npos)
      text.replace(at, 2, std::to_string(number));
  }
  return text;
}

/// Empty if the rows serve, or are for another kind of call.
std::string reason_for(const NearestMiss& miss, const Request& request) {
  switch (miss.obstacle) {
    case Obstacle::kOffers:
      return "it does not offer " + names_of(request.features & ~miss.kernel->offers);
    case Obstacle::kHeadSize:
      return join("it takes head sizes up to ", miss.widest, " (q and k) and ", miss.widest_value,
                  " (v)");
    case Obstacle::kSharedMemory:
      return join("it needs ", miss.kernel->shared_bytes,
                  " bytes of shared memory, and a CTA may have ", request.device.shared_bytes);
    case Obstacle::kFamily:
      return text_of(miss.kernel->family->refuse(request.workload, *miss.kernel, request.device));
    default:
      return {};
  }
}

}  // namespace

void fail_for_lack_of_kernel(const Request& request, KernelList table) {
  const Problem& p = request.workload.problem;
  const Device& device = request.device;
  const NearestMiss miss = nearest_miss(request, table);
  if (miss.obstacle == Obstacle::kTarget) refuse_device(device);
  const std::string where = join(device.name, " (", name_of(device.target), ")");
  if (miss.obstacle <= Obstacle::kNeeds) {
    fail<UnsupportedError>("q is ", TypeName{to_dlpack(p.q.dtype)},
                           ", and this build has no kernel for that on ", where,
                           ". Cast q, k and v to float32, or move them to the CPU.");
  }
  if (miss.obstacle == Obstacle::kHeadSize) {
    fail<UnsupportedError>("the head sizes are ", p.dim, " (q and k) and ", p.value_dim,
                           " (v), and this build's kernels for ", where, " take up to ",
                           miss.widest, " and ", miss.widest_value,
                           ". The CPU takes any head size.");
  }
  if (miss.obstacle == Obstacle::kSharedMemory) {
    fail<UnsupportedError>("no kernel for head size ", p.dim, " fits the ", device.shared_bytes,
                           " bytes of shared memory of ", where, ".");
  }
  fail<UnsupportedError>("this build has no kernel for these options on ", where,
                         ". The nearest is ", miss.kernel->name, ", but ",
                         reason_for(miss, request), ".");
}

std::vector<std::string> passed_over(const Request& request, KernelList table,
                                     const Kernel& chosen) {
  std::vector<std::string> lines;
  std::vector<std::string_view> seen;
  std::string names, last_reason;
  const Family* last_family = nullptr;
  for (const Kernel& kernel : table.first(&chosen - table.data())) {
    if (request.obstacle_to(kernel) <= Obstacle::kNeeds ||
        std::ranges::count(seen, kernel.name) > 0)
      continue;
    seen.push_back(kernel.name);
    // One that starts at wide heads is no rival for a narrow one.
    if (kernel.max_dim / 2 >= std::max(chosen.max_dim, 128)) continue;
    if (request.workload.longest() > kernel.family->rival_up_to) continue;
    const std::string reason = reason_for(nearest_miss(request, table, kernel.name), request);
    if (reason.empty()) continue;
    const bool shares_line = kernel.family == last_family && reason == last_reason;
    if (shares_line) lines.pop_back();
    names = shares_line ? join(names, ", ", kernel.name) : std::string(kernel.name);
    lines.push_back(join(names, ": ", reason));
    last_family = kernel.family, last_reason = reason;
  }
  return lines;
}

}  // namespace anyattn::core

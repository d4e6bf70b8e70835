#include "core/families/cpu.h"

#include <algorithm>
#include <limits>

#include "core/families/tiling.h"
#include "core/validate/workload.h"

namespace anyattn::core {
namespace {

/// Less than this takes about as long as waking a thread.
constexpr double kFlopsPerThread = 2e6;

double keys_of_a_query(const Problem& p) {
  const double listed = static_cast<double>(p.lists.length) * p.lists.key_block.value();
  return p.indices.present ? std::min(typical_keys(p), listed) : typical_keys(p);
}

/// The rows that share a list of `indices`, as a dense call of their own.
Problem one_list(const Problem& whole) {
  Problem p;
  p.batch = {1, 1}, p.kv_heads = 1;
  p.heads = std::min<int64_t>(whole.lists.heads.value(), whole.group_size());
  p.queries = std::min(whole.queries, static_cast<int32_t>(whole.lists.query_block.value()));
  p.keys = static_cast<int32_t>(keys_of_a_query(whole));
  p.batch_invariant = whole.batch_invariant;
  return p;
}

double cost_on(int threads, const Problem& p, const Kernel& kernel, const Device& device) {
  const Kernel* rival = kernel.traits_as<CpuTraits>().rival;
  if (rival == nullptr) return estimate_time(p, kernel, device, threads, true);
  // The bits must not depend on the threads, so it wins outright if it would on a single one.
  constexpr double kNever = std::numeric_limits<double>::infinity();
  if (p.batch_invariant) return kNever;
  const bool wins =
      estimate_time(p, kernel, device, 1, true) < estimate_time(p, *rival, device, 1, true);
  return wins ? -kNever : kNever;
}

double cost(const Problem& p, const Kernel& kernel, const Device& device) {
  // Rows differ in their rounding, which `num_splits` must pin. In a tie the first row wins.
  if (p.num_splits > 0) return 0;
  // A tile's end cuts a list's rows, which can change AMX's bits, so the threads have no say in it.
  if (p.indices.present) return cost_on(1, one_list(p), kernel, device);
  return cost_on(device.processors, p, kernel, device);
}

int thread_count(const Kernel& kernel, const Problem& p, const Device& device) {
  // A few rows cost as much as a vector of them: the time goes into reading k and v.
  const int64_t heads = p.heads * (p.varlen(Side::kQueries) ? 1 : p.batch.product());
  const double rows = static_cast<double>(heads) * std::max(p.queries, 8);
  const double flops =
      2 * rows * (keys_of_a_query(p) + 1) * (static_cast<double>(p.dim) + p.value_dim);
  const int64_t tiles = p.pass != Pass::kBackward ? tile_count(p, kernel, true) : device.processors;
  const auto most = static_cast<double>(std::min<int64_t>(tiles, device.processors));
  return static_cast<int>(std::max(1.0, std::min(most, flops / kFlopsPerThread)));
}

Schedule plan(const Workload& workload, const Kernel& kernel, const Device& device,
              Workspace& /*workspace*/) {
  const int threads = thread_count(kernel, workload.problem, device);
  return {.queries = {kernel.tile, threads}, .keys = {kernel.key_tile, threads}};
}

}  // namespace

constinit const Family kCpu{.cost = cost, .plan = plan};

}  // namespace anyattn::core

// The planner against a made-up family, which it has never heard of.
#include <array>
#include <string>

#include "core/plan/obstacle.h"
#include "core/plan/planner.h"
#include "core/validate/build_problem.h"
#include "testing.h"

namespace anyattn::testing {
namespace {

using core::Features, core::Kernel, core::Problem, core::Workload;

constexpr Features kEverything = ~Features{0};
constexpr DLDataType kInt32{kDLInt, 32, 1}, kBool{kDLBool, 8, 1}, kFloat8{10, 8, 1};

struct OwnSchedule {
  core::Buffer<float> sums;
  core::Buffer<int32_t> counts, unused;
};

double cost(const Problem& /*p*/, const Kernel& kernel, const core::Device& /*device*/) {
  return 1 / kernel.speed;
}

core::Schedule plan(const Workload& workload, const Kernel& /*kernel*/,
                    const core::Device& /*device*/, core::Workspace& workspace) {
  const OwnSchedule own{workspace.add<float>(workload.problem.queries), workspace.add<int32_t>(1)};
  return {.queries = {.dynamic = true}, .own = core::Opaque(own)};
}

core::Refusal refuse_long_calls(const Workload& workload, const Kernel& /*kernel*/,
                                const core::Device& /*device*/) {
  if (workload.problem.queries <= 16) return {};
  return {"it has {} queries, not up to {}", {workload.problem.queries, 16}};
}

constexpr core::Family kAny{.cost = cost, .plan = plan};
constexpr core::Family kShort{.refuse = refuse_long_calls, .cost = cost, .plan = plan};

/// Serves any forward call in bfloat16.
constexpr Kernel row(std::string_view name) {
  return {.family = &kAny,
          .name = name,
          .offers = kEverything,
          .target = core::kHopper,
          .dtype = core::DType::kBFloat16};
}

template <class Value>
constexpr Kernel with(Kernel kernel, Value Kernel::* field, std::type_identity_t<Value> value) {
  kernel.*field = value;
  return kernel;
}

core::Device hopper() { return core::typical_device("sm90", "target"); }

/// The workload holds no pointer into the arrays.
Workload call(const Options& options, const std::vector<int64_t>& q_shape = {1, 100, 2, 64},
              const std::vector<int64_t>& k_shape = {1, 200, 2, 64}, DLDataType q_type = kBFloat16,
              DLDataType k_type = kBFloat16) {
  const Array q(q_shape, q_type), k(k_shape, k_type), out(q_shape, kBFloat16);
  return core::validate(Forward{&q.tensor, &k.tensor, &k.tensor, &out.tensor, nullptr, options});
}

std::string_view chosen(const Workload& workload, core::KernelList table) {
  return core::decide(workload, hopper(), table).kernel->name;
}

Workload call_with_max() {
  const Array q({1, 100, 2, 64}, kBFloat16), out({1, 100, 2, 64}, kBFloat16), max({1, 2, 100});
  return core::validate(
      Forward{&q.tensor, &q.tensor, &q.tensor, &out.tensor, nullptr, {}, &max.tensor});
}

void a_row_is_refused_for_each_feature_that_it_does_not_offer() {
  const Array one({1}, kInt32), offsets({2}, kInt32), table({1, 1}, kInt32), ends({100}, kInt32);
  const Array mask({100, 200}, kBool), bias({100, 200}), per_head({2}), lists({100, 1, 3}, kInt32);
  const std::vector<int64_t> padded = {1, 100, 2, 64}, varlen = {100, 2, 64};
  const std::vector<std::pair<Features, Workload>> calls = {
      {core::kCausal, call({.causal = true})},
      {core::kWindow, call({.window = {.left = 5}})},
      {core::kWindow, call({.window = {.right = 5}})},
      {core::kQOffset, call({.q_offset = int64_t{0}})},
      {core::kQOffset, call({.q_offset = &one.tensor})},
      {core::kQLengths, call({.q_lengths = &one.tensor})},
      {core::kKvLengths, call({.kv_lengths = &one.tensor})},
      {core::kKvStarts, call({.kv_starts = &one.tensor})},
      {core::kVarlenQ, call({.cu_seqlens_q = &offsets.tensor}, varlen)},
      {core::kVarlenK, call({.cu_seqlens_k = &offsets.tensor}, padded, varlen)},
      {core::kPaged, call({.kv_lengths = &one.tensor, .page_table = &table.tensor})},
      {core::kChunk, call({.chunk = 8})},
      {core::kKeyRange, call({.key_range = {.start = &ends.tensor}})},
      {core::kKeyRange, call({.key_range = {.end = &ends.tensor}})},
      {core::kMask, call({.mask = &mask.tensor})},
      {core::kBias, call({.bias = &bias.tensor})},
      {core::kSoftcap, call({.softcap = 30})},
      {core::kAlibi, call({.alibi_slopes = &per_head.tensor})},
      {core::kSinks, call({.sinks = &per_head.tensor})},
      {core::kDropout, call({.dropout = 0.5, .seed = int64_t{1}})},
      {core::kFloat8Q, call({}, padded, padded, kFloat8, kFloat8)},
      {core::kFloat8Kv, call({}, padded, padded, kBFloat16, kFloat8)},
      {core::kDescales, call({.v_descale = 2.0}, padded, padded, kBFloat16, kFloat8)},
      {core::kDeterministic, call({.deterministic = true})},
      {core::kNumSplits, call({.num_splits = 1})},
      {core::kBatchInvariant, call({.batch_invariant = true})},
      {core::kDraftMask, call({.draft_mask = &mask.tensor})},
      {core::kIndices, call({.indices = &lists.tensor})},
      {core::kReturnMax, call_with_max()}};
  Features tested = 0;
  for (const auto& [feature, workload] : calls) {
    const std::array rows = {with(row("without"), &Kernel::offers, ~feature),
                             with(row("needing"), &Kernel::needs, feature)};
    check(chosen(workload, rows) == "needing");
    check(chosen(call({}), rows) == "without");
    check_throws<UnsupportedError>(
        "without, but it does not offer " + core::names_of(feature) + ".",
        [&] { chosen(workload, std::span(rows).first(1)); });
    tested |= feature;
  }
  check(core::names_of(~tested).empty());  // a new feature needs a call above
  check(core::features_of(call({}).problem) == 0);
}

void cost_picks_only_among_the_first_rows_peers() {
  const Kernel fast = with(row("fast"), &Kernel::speed, 2);
  check(chosen(call({}), std::array{row("first"), fast}) == "fast");
  check(chosen(call({}), std::array{row("first"), row("equal")}) == "first");
  for (const Kernel& other :
       {with(fast, &Kernel::family, &kShort), with(fast, &Kernel::max_dim, 64),
        with(fast, &Kernel::offers, 0), with(fast, &Kernel::shared_bytes, 1 << 20)})
    check(chosen(call({}, {1, 1, 2, 64}), std::array{row("first"), other}) == "first");
}

void a_family_finds_its_own_buffers_at_launch() {
  const Workload workload = call({});
  const std::array rows = {row("any")};
  const core::Decision decision = core::decide(workload, hopper(), rows);
  check(decision.workspace.bytes == 512 + 256 + 256);
  std::vector<std::byte> memory(decision.workspace.bytes);
  const Context context{.workspace = memory.data()};
  const core::Launch launch{workload.problem, decision.schedule, 0, context};
  const auto own = launch.own<OwnSchedule>();
  const auto lies_at = [&](const void* buffer, size_t offset) { return buffer == &memory[offset]; };
  check(lies_at(launch.at(own.sums), 0) && lies_at(launch.at(own.counts), 512));
  check(lies_at(launch.at(decision.schedule.scheduler), 768) && launch.at(own.unused) == nullptr);
}

void each_row_that_was_passed_over_has_its_reason() {
  const auto up_to = [](int32_t dim) {
    return with(with(row("narrow"), &Kernel::max_dim, dim), &Kernel::max_value_dim, dim);
  };
  const std::array rows = {with(row("for_amd"), &Kernel::target, core::kGfx942),
                           with(row("for_floats"), &Kernel::dtype, core::DType::kFloat32),
                           with(row("for_a_bias"), &Kernel::needs, core::kBias),
                           with(row("plain"), &Kernel::offers, core::kCausal),
                           with(row("also_plain"), &Kernel::offers, core::kCausal),
                           up_to(16),
                           up_to(32),
                           with(row("large"), &Kernel::shared_bytes, 300000),
                           with(row("short"), &Kernel::family, &kShort),
                           with(row("chosen"), &Kernel::max_dim, 32),
                           row("chosen"),
                           with(row("later"), &Kernel::offers, 0)};
  const Workload workload = call({.causal = true, .chunk = 8, .softcap = 30});
  const core::Device device = hopper();
  const std::vector<std::string> expected = {
      "plain, also_plain: it does not offer chunk, softcap",
      "narrow: it takes head sizes up to 32 (q and k) and 32 (v)",
      "large: it needs 300000 bytes of shared memory, and a CTA may have 232448",
      "short: it has 100 queries, not up to 16"};
  check(passed_over({workload, device}, rows, *core::decide(workload, device, rows).kernel) ==
        expected);
}

}  // namespace
}  // namespace anyattn::testing

int main() {
  using namespace anyattn::testing;
  return run_all({a_row_is_refused_for_each_feature_that_it_does_not_offer,
                  cost_picks_only_among_the_first_rows_peers,
                  a_family_finds_its_own_buffers_at_launch,
                  each_row_that_was_passed_over_has_its_reason});
}

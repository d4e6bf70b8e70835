// The planner against a made-up table, so that this needs no GPU code.
#include <array>

#include "core/families/dense.h"
#include "core/plan/planner.h"
#include "core/validate/build_problem.h"
#include "testing.h"

namespace anyattn::testing {
namespace {

using core::Decision;

constexpr core::Kernel row(core::Target target, int dim, int queries, int64_t shared_kib) {
  return {.family = &core::kDense,
          .offers = core::dense_offers({}),
          .target = target,
          .dtype = core::DType::kBFloat16,
          .loading = core::Loading::kTensorMaps,
          .max_dim = dim,
          .max_value_dim = dim,
          .tile = {queries, 64},
          .row_step = 64,
          .shared_bytes = shared_kib * 1024,
          .traits = &core::kConstant<core::DenseTraits{}>};
}

using core::kAmpere;
constexpr std::array kTable = {row(core::kHopper, 64, 192, 200), row(core::kHopper, 64, 128, 200),
                               row(kAmpere, 64, 128, 150), row(kAmpere, 64, 64, 90),
                               row(kAmpere, 128, 64, 150)};

Decision decide(std::string_view target, const Array& x, Options options = {}) {
  const Array out(output_layouts(Forward{&x.tensor, &x.tensor, &x.tensor}).out.shape, kBFloat16);
  return core::decide(
      core::validate(Forward{&x.tensor, &x.tensor, &x.tensor, &out.tensor, nullptr, options}),
      core::typical_device(target, "target"), kTable);
}

void each_card_gets_code_that_it_can_run_and_hold() {
  const Array x({8, 1024, 16, 64}, kBFloat16);
  check(decide("sm90", x).kernel->target == core::kHopper);
  for (const char* target : {"sm80", "sm87", "sm100"})
    check(decide(target, x).kernel->target == kAmpere);
  for (const char* target : {"sm86", "sm89", "sm120"})
    check(decide(target, x).kernel == &kTable[3]);
}

void refusals_give_the_nearest_miss() {
  const auto refused = [](const char* text, const char* target, int64_t dim, DLDataType dtype) {
    check_throws<UnsupportedError>(text, [&] {
      const Array x({9, 1, dim}, dtype), out({9, 1, dim}, dtype);
      core::decide(core::validate(Forward{&x.tensor, &x.tensor, &x.tensor, &out.tensor}),
                   core::typical_device(target, "target"), kTable);
    });
  };
  refused("shared memory of an RTX 3090", "sm86", 128, kBFloat16);
  refused("take up to 128", "sm90", 129, kBFloat16);
  refused("q is float32", "sm90", 64, kFloat32);
  refused("no kernel for a CPU", "avx2", 64, kBFloat16);
}

void a_card_without_code_is_told_what_to_build() {
  const Array x({9, 1, 64}, kBFloat16), out({9, 1, 64}, kBFloat16);
  const auto refused = [&](const char* text, const core::Device& device, size_t rows) {
    check_throws<UnsupportedError>(text, [&] {
      core::decide(core::validate(Forward{&x.tensor, &x.tensor, &x.tensor, &out.tensor}), device,
                   std::span(kTable).first(rows));
    });
  };
  const auto card = [](const char* target) { return core::typical_device(target, "target"); };
  refused("Orin (sm87). Rebuild anyattn with nvcc on the PATH and ANYATTN_CUDA_ARCHS=87,",
          card("sm87"), 2);
  refused("ANYATTN_CUDA_ARCHS=120,", card("sm120"), 2);
  refused("ANYATTN_CUDA_ARCHS=90a,", card("sm90"), 0);
  refused("ANYATTN_CUDA_ARCHS=90,", core::restricted(card("sm90"), card("sm86")), 2);
  refused("ANYATTN_CUDA_ARCHS=100,", core::restricted(card("sm100"), card("sm90")), 2);
  refused("need Ampere", {.target = {core::Platform::kCuda, 75}}, kTable.size());
}

void heads_are_grouped_to_fit_the_cache() {
  const Array x({64, 4096, 16, 64}, kBFloat16);  // a head's k and v are 1 MiB
  const core::Schedule schedule = decide("sm90", x, {.causal = true}).schedule;
  check(schedule.queries.workers == 132 && schedule.queries.dynamic);
  check(schedule.own.as<core::DenseSchedule>().queries.cached_columns / 4096 == 16);
  check(!decide("sm90", Array({100, 2, 64}, kBFloat16)).schedule.queries.dynamic);
}

void unreadable_layouts_are_staged_apart() {
  for (const auto& strides : {std::vector<int64_t>{129, 64, 1},
                              {-128, 64, 1},
                              {256, 128, 2},
                              {int64_t{1} << 39, 64, 1}}) {
    const Decision decision = decide("sm90", Array({10, 2, 64}, kBFloat16, strides));
    check(decision.workspace.bytes == size_t{3} * 2560);
    check(decision.workspace.stagings.at(2).offset == size_t{2} * 2560);
  }
}

void a_row_may_use_no_shared_memory() {
  const Array x({9, 1, 64}, kBFloat16), out({9, 1, 64}, kBFloat16);
  const std::array table = {row(core::kGfx942, 64, 64, 0)};
  const Decision decision =
      core::decide(core::validate(Forward{&x.tensor, &x.tensor, &x.tensor, &out.tensor}),
                   core::typical_device("gfx942", "target"), table);
  check(decision.schedule.queries.workers == 1);
}

void too_many_tiles_are_refused() {
  check_throws<ValueError>("Split the batch",
                           [] { decide("sm90", Array({1 << 20, 1, 1 << 11, 8}, kBFloat16)); });
}

}  // namespace
}  // namespace anyattn::testing

int main() {
  using namespace anyattn::testing;
  return run_all({each_card_gets_code_that_it_can_run_and_hold, refusals_give_the_nearest_miss,
                  a_card_without_code_is_told_what_to_build, heads_are_grouped_to_fit_the_cache,
                  unreadable_layouts_are_staged_apart, a_row_may_use_no_shared_memory,
                  too_many_tiles_are_refused});
}

// The public API. Accuracy is tested from Python; this is where the sanitizers see the kernels.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <thread>

#include "testing.h"

namespace anyattn::testing {
namespace {

double sum_of(Array& x) {
  return std::accumulate(x.values<float>().begin(), x.values<float>().end(), 0.0);
}

/// With v all ones, a row's output is 1 if it sees a key and else 0.
template <class Element>
void check_ragged(DLDataType dtype, Element one, int64_t queries, int64_t keys, int64_t dim) {
  Array q({2, queries, 6, dim}, dtype), k({1, keys, 2, dim}, dtype),
      v({2, keys, 2, dim + 2}, dtype);
  Array out({2, queries, 6, dim + 2});
  for (Array* input : {&q, &k, &v}) input->allocate(one);
  out.allocate(NAN);
  const Forward call{.q = &q.tensor,
                     .k = &k.tensor,
                     .v = &v.tensor,
                     .out = &out.tensor,
                     .options = {.causal = true, .window = {.left = 100}}};
  run(plan(call), call);
  int64_t index = 0;
  for (const float x : out.values<float>()) {
    const int64_t query = index++ / (6 * (dim + 2)) % queries;
    check(std::abs(x - (query >= queries - keys ? 1.F : 0.F)) < 1e-5);
  }
}

void kernels_stay_within_ragged_tensors() {
  for (const char* target : {"baseline", "avx2", "avx512", "amx"}) {
    setenv("ANYATTN_TARGET", target, 1);
    for (const int64_t queries : {1, 23, 190}) {
      for (const int64_t keys : {0, 1, 97, 205}) {
        check_ragged(kFloat32, 1.F, queries, keys, 19);
        check_ragged(kBFloat16, uint16_t{0x3f80}, queries, keys, 1);
        check_ragged({kDLFloat, 16, 1}, uint16_t{0x3c00}, queries, keys, 30);
        check_ragged({kDLFloat, 64, 1}, 1.0, queries, keys, 7);
      }
    }
  }
  unsetenv("ANYATTN_TARGET");
}

/// With k all ones and dout all ones, each row that sees a key adds v_dim to the sum of dk.
void check_lists(BlockSize size, int64_t lists) {
  constexpr int64_t kQueries = 70, kKeys = 403, kHeads = 4, kValueDim = 5, kEntries = 40;
  Array q({kQueries, kHeads, 19}), k({kKeys, 2, 19}), dq({kQueries, kHeads, 19}),
      dk({kKeys, 2, 19});
  Array out({kQueries, kHeads, kValueDim}), dout({kQueries, kHeads, kValueDim});
  Array lse({kHeads, kQueries}), max({kHeads, kQueries});
  Array indices({(kQueries - 1) / size.queries + 1, lists, kEntries}, {kDLInt, 64, 1});
  for (Array* input : {&q, &k, &dout}) input->allocate(1.F);
  for (Array* result : {&out, &lse, &max, &dq, &dk}) result->allocate(NAN);
  indices.allocate(int64_t{});
  const std::array<int64_t, 5> extremes = {INT64_MIN, INT64_MAX, -1, INT32_MAX,
                                           (kKeys - 1) / size.keys};
  int64_t index = 0;
  for (int64_t& entry : indices.values<int64_t>()) {
    const int64_t place = index++ % kEntries;
    entry = place < std::ssize(extremes) ? extremes[place] : extremes.back() - 7 * place;
  }
  const Options options{
      .scale = 1, .v_dim = kValueDim, .indices = &indices.tensor, .block_size = size};
  const Forward forward{&q.tensor,   &k.tensor, nullptr,    &out.tensor,
                        &lse.tensor, options,   &max.tensor};
  run(plan(forward), forward);
  check(std::ranges::all_of(max.values<float>(), [](float x) { return x == 19; }));
  Backward backward{&dout.tensor, &q.tensor,  &k.tensor,  nullptr, &out.tensor, &lse.tensor,
                    nullptr,      &dq.tensor, &dk.tensor, nullptr, options};
  const Plan planned = plan(backward);
  std::vector<std::byte> workspace(planned.workspace_bytes());
  run(planned, backward, {.workspace = workspace.data()});
  check(std::abs(sum_of(dk) - kQueries * kHeads * kValueDim) < 0.1);
  backward.dv = &dk.tensor;
  check_throws<ValueError>("with v_dim it is added into dk", [&] { plan(backward); });
}

void lists_stay_within_their_tensors() {
  for (const int64_t lists : {1, 2, 4}) {
    for (const BlockSize size : {BlockSize{}, {3, 5}, {64, 128}, {INT64_MAX, INT64_MAX}})
      check_lists(size, lists);
  }
}

/// With dlse all ones and dout zeros, each row's dbias and dsink add up to 1.
void check_every_option(const std::vector<int64_t>& bias_shape) {
  Array q({2, 301, 4, 19}), k({2, 403, 2, 19}), out({2, 301, 4, 19}), lse({2, 4, 301});
  Array dout({2, 301, 4, 19}), dlse({2, 4, 301}), dq({2, 301, 4, 19});
  Array bias(bias_shape), dbias(bias_shape), sinks({4}), dsinks({4}), slopes({2, 4});
  Array mask({301, 403}, {kDLBool, 8, 1}), ends({301}, {kDLInt, 32, 1});
  for (Array* input : {&q, &k, &dlse, &bias, &sinks}) input->allocate(1.F);
  for (Array* result : {&out, &lse, &dq, &dbias, &dsinks}) result->allocate(NAN);
  dout.allocate(0.F), slopes.allocate(0.01F), mask.allocate(true), ends.allocate(int32_t{});
  std::iota(ends.values<int32_t>().begin(), ends.values<int32_t>().end(), 150);
  mask.values<bool>().back() = false;
  const Options options{.chunk = 250,
                        .key_range = {.end = &ends.tensor},
                        .bias = &bias.tensor,
                        .mask = &mask.tensor,
                        .softcap = 2,
                        .alibi_slopes = &slopes.tensor,
                        .sinks = &sinks.tensor,
                        .dropout = 0.1,
                        .seed = 7,
                        .dropout_offset = DropoutOffset{.key = 5}};
  const Forward forward{&q.tensor, &k.tensor, &k.tensor, &out.tensor, &lse.tensor, options};
  const Backward backward{.dout = &dout.tensor,
                          .q = &q.tensor,
                          .k = &k.tensor,
                          .v = &k.tensor,
                          .out = &out.tensor,
                          .lse = &lse.tensor,
                          .dlse = &dlse.tensor,
                          .dq = &dq.tensor,
                          .options = options,
                          .dbias = &dbias.tensor,
                          .dsinks = &dsinks.tensor};
  run(plan(forward), forward);
  run(plan(backward), backward);
  check(std::abs(sum_of(dbias) + sum_of(dsinks) - 2 * 4 * 301) < 0.1);
  const GradientLayouts layouts = output_layouts(backward);
  const auto& [of_q, of_k, of_v] = layouts;
  check(of_q.shape[1] == 301 && of_k.shape == of_v.shape);
  check(layouts.dbias && layouts.dbias->shape == bias_shape);
}

void every_option_stays_within_its_tensors() {
  for (const auto& shape : {std::vector<int64_t>{2, 4, 301, 403}, {403}, {4, 301, 1}, {}})
    check_every_option(shape);
  const Array x({1, 1, 8});
  check_throws<ValueError>("the options have no bias", [&] {
    const Array lse({1, 1});
    plan(Backward{.dout = &x.tensor,
                  .q = &x.tensor,
                  .k = &x.tensor,
                  .v = &x.tensor,
                  .out = &x.tensor,
                  .lse = &lse.tensor,
                  .dbias = &lse.tensor});
  });
}

/// With dout all ones, dv's column sums count the queries that see a key.
void check_packed_gradients(int64_t heads, int threads) {
  Array q({301, heads, 19}), k({230, 1, 19}), out({301, heads, 19}), lse({heads, 301});
  Array dq({301, heads, 19}), dk({230, 1, 19}), dv({230, 1, 19});
  Array q_offsets({4}, {kDLInt, 32, 1}), k_offsets({4}, {kDLInt, 64, 1});
  for (Array* input : {&q, &k}) input->allocate(1.F);
  for (Array* result : {&out, &lse, &dq, &dk, &dv}) result->allocate(NAN);
  q_offsets.allocate(int32_t{}), k_offsets.allocate(int64_t{});
  std::ranges::copy(std::array{2, 9, 9, 301}, q_offsets.values<int32_t>().begin());
  std::ranges::copy(std::array{0, 0, 27, 229}, k_offsets.values<int64_t>().begin());
  const Options options{
      .causal = true, .cu_seqlens_q = &q_offsets.tensor, .cu_seqlens_k = &k_offsets.tensor};
  const Forward forward{&q.tensor, &k.tensor, &k.tensor, &out.tensor, &lse.tensor, options};
  const Backward backward{&q.tensor, &q.tensor,  &k.tensor,  &k.tensor,  &out.tensor, &lse.tensor,
                          nullptr,   &dq.tensor, &dk.tensor, &dv.tensor, options};
  run(plan(forward), forward, {.threads = threads});
  run(plan(backward), backward, {.threads = threads});
  check(std::abs(sum_of(dv) / static_cast<double>(19 * heads) - 202) < 1e-2);
  check(std::abs(sum_of(dq)) < 0.1 && std::abs(sum_of(dk)) < 0.1);
}

void the_backward_pass_stays_within_packed_tensors() {
  for (const char* target : {"baseline", "avx2", "avx512", "amx"}) {
    setenv("ANYATTN_TARGET", target, 1);
    for (const int threads : {1, 4}) check_packed_gradients(3, threads);
  }
  unsetenv("ANYATTN_TARGET");
}

struct Call {
  Array x{{4, 600, 2, 16}}, out{{4, 600, 2, 16}};
  Forward forward{&x.tensor, &x.tensor, &x.tensor, &out.tensor};

  void allocate() { x.allocate(2.F), out.allocate(NAN); }
};

void a_plan_needs_no_memory_and_serves_like_calls_only() {
  Call call;
  const Plan planned = plan(call.forward);
  check_throws<ValueError>("q's data pointer is null", [&] { run(planned, call.forward); });
  call.allocate();
  run(planned, call.forward, {.threads = 1});
  check(call.out.values<float>().back() == 2);
  check_throws<ValueError>("can only be inspected",
                           [&] { run(plan(call.forward, "baseline"), call.forward); });
  call.forward.options.q_offset = 0;
  call.forward.options.causal = true;
  check_throws<ValueError>("differ from the plan's", [&] { run(planned, call.forward); });
}

void malformed_tensors_are_refused() {
  Call call;
  check_throws<ValueError>("k is missing", [&] { plan(Forward{.q = &call.x.tensor}); });
  const auto with_q = [&](const Array& q) {
    plan(Forward{&q.tensor, &call.x.tensor, &call.x.tensor, &call.out.tensor});
  };
  check_throws<ValueError>("negative size", [&] { with_q(Array({4, -1, 2, 16})); });
  check_throws<ValueError>("2^52", [&] { with_q(Array({INT64_MAX, INT64_MAX, 2, 16})); });
  check_throws<ValueError>("strides span",
                           [&] { with_q(Array({4, 600, 2, 16}, kFloat32, {INT64_MIN, 1, 1, 1})); });
  check_throws<TypeError>("float32x4", [&] { with_q(Array({4, 600, 2, 16}, {kDLFloat, 32, 4})); });
  const Array lse({4, 600, 2});
  call.forward.lse = &lse.tensor;
  check_throws<ValueError>("it must be (4, 2, 600)", [&] { plan(call.forward); });
}

void a_device_without_kernels_is_named() {
  Call call;
  const bool for_amd = !build_info().hip_compiler.empty();  // a build has one vendor's kernels
  call.x.tensor.device = call.out.tensor.device = {for_amd ? kDLCUDA : kDLROCM, 1};
  check_throws<UnsupportedError>(for_amd ? "cuda:1" : "rocm:1", [&] { plan(call.forward); });
}

void cancel_is_polled_on_the_calling_thread() {
  Call call;
  call.allocate();
  const auto caller = std::this_thread::get_id();
  const auto cancel = [&] { return std::this_thread::get_id() == caller; };
  check_throws<Cancelled>("cancelled", [&] {
    run(plan(call.forward), call.forward, {.threads = 1, .cancel = cancel});
  });
  run(plan(call.forward), call.forward, {.cancel = [&] { return !cancel(); }});
  check(std::ranges::all_of(call.out.values<float>(), [](float x) { return x == 2; }));
}

}  // namespace
}  // namespace anyattn::testing

int main() {
  using namespace anyattn::testing;
  return run_all({kernels_stay_within_ragged_tensors, the_backward_pass_stays_within_packed_tensors,
                  a_plan_needs_no_memory_and_serves_like_calls_only, malformed_tensors_are_refused,
                  every_option_stays_within_its_tensors, a_device_without_kernels_is_named,
                  lists_stay_within_their_tensors, cancel_is_polled_on_the_calling_thread});
}

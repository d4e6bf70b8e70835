// append_kv, pages and merge, on tensors that have exactly their own memory.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "testing.h"

namespace anyattn::testing {
namespace {

constexpr DLDataType kInt32{kDLInt, 32, 1};

void appended_keys_are_read_back_through_their_pages() {
  Array k_cache({4, 3, 1, 5}), v_cache({4, 3, 1, 7}), k({1, 9, 1, 5}), v({1, 9, 1, 7});
  Array q({1, 1, 2, 5}), out({1, 1, 2, 7}), angles({6, 2});
  Array table({1, 2}, kInt32), starts({}, kInt32), lengths({}, kInt32);
  for (Array* array : {&k_cache, &v_cache, &out}) array->allocate(NAN);
  for (Array* array : {&k, &q, &angles}) array->allocate(0.5F);
  v.allocate(0.0F), table.allocate(3), starts.allocate(0), lengths.allocate(6);
  std::iota(v.values<float>().begin(), v.values<float>().end(), 0.0F);
  table.values<int>()[1] = 0;

  append_kv({.k_cache = &k_cache.tensor,
             .v_cache = &v_cache.tensor,
             .k = &k.tensor,
             .v = &v.tensor,
             .starts = &starts.tensor,
             .page_table = &table.tensor,
             .rotary = {&angles.tensor, &angles.tensor}});
  check(std::ranges::count_if(v_cache.values<float>(), [](float x) { return !std::isnan(x); }) ==
        42);

  const Forward call{.q = &q.tensor,
                     .k = &k_cache.tensor,
                     .v = &v_cache.tensor,
                     .out = &out.tensor,
                     .options = {.kv_lengths = &lengths.tensor, .page_table = &table.tensor}};
  run(plan(call), call);
  check(std::abs(out.values<float>().back() - 23.5F) < 1e-5F);  // the mean of 6, 13, ... 41
}

void many_parts_merge_through_the_workspace() {
  Array ones({3, 2, 5}), threes({4, 3, 2, 5}), zeros({2, 3}), stacked_zeros({4, 2, 3});
  Array out({3, 2, 5}), lse({2, 3});
  ones.allocate(1.0F), threes.allocate(3.0F), zeros.allocate(0.0F), stacked_zeros.allocate(0.0F);
  out.allocate(NAN), lse.allocate(NAN);
  std::vector<Partial> parts(36, {&ones.tensor, &zeros.tensor});
  parts.push_back({&threes.tensor, &stacked_zeros.tensor, true});
  const Merge call{parts, &out.tensor, &lse.tensor};
  check(output_layouts(call).lse.shape == std::vector<int64_t>{2, 3});
  check_throws<ValueError>("the workspace is", [&] { merge(call); });

  std::vector<std::byte> workspace(workspace_bytes(call));
  merge(call, {.workspace = workspace.data()});
  check(
      std::ranges::all_of(out.values<float>(), [](float x) { return std::abs(x - 1.2F) < 1e-5F; }));
  check(std::abs(lse.values<float>().back() - std::log(40.0F)) < 1e-5F);
}

void missing_tensors_are_named() {
  const Array x({2, 1, 4}), start({}, kInt32);
  check_throws<ValueError>("k_cache is missing", [&] { validate({.k = &x.tensor}); });
  check_throws<ValueError>("data pointer is null", [&] {
    append_kv({.k_cache = &x.tensor, .k = &x.tensor, .starts = &start.tensor});
  });
  check_throws<ValueError>("no parts", [] { merge({}); });
}

}  // namespace
}  // namespace anyattn::testing

int main() {
  using namespace anyattn::testing;
  return run_all({appended_keys_are_read_back_through_their_pages,
                  many_parts_merge_through_the_workspace, missing_tensors_are_named});
}

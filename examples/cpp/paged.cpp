// A sequence's keys and values go into a paged cache, and its last query attends to them there.
#include "arrays.h"

namespace example {
namespace {

bool decode(const Device& device) {
  constexpr int64_t kPages = 9, kPageSize = 16, kToken = kHeads * kDim;
  const std::vector<int64_t> tokens = {1, kTokens, kHeads, kDim}, one = {1, 1, kHeads, kDim};
  const std::vector<int64_t> pages = {kPages, kPageSize, kHeads, kDim};
  const std::vector<float> queries = random_values();
  const Array q(device, one, std::vector(queries.end() - kToken, queries.end())), out(device, one);
  const Array k(device, tokens, random_values()), v(device, tokens, random_values());
  const Array k_cache(device, pages), v_cache(device, pages);
  const Array<int32_t> table(device, {1, 7}, {4, 0, 8, 2, 7, 1, 5});
  const Array<int32_t> before(device, {1}, {0}), after(device, {1}, {kTokens});

  anyattn::append_kv({.k_cache = k_cache.tensor(),
                      .v_cache = v_cache.tensor(),
                      .k = k.tensor(),
                      .v = v.tensor(),
                      .starts = before.tensor(),
                      .page_table = table.tensor()},
                     {.stream = device.stream()});
  device.run(
      anyattn::Forward{.q = q.tensor(),
                       .k = k_cache.tensor(),
                       .v = v_cache.tensor(),
                       .out = out.tensor(),
                       .options = {.kv_lengths = after.tensor(), .page_table = table.tensor()}});

  return matches(out.values(), plain_formula(queries, k.values(), v.values()));
}

}  // namespace
}  // namespace example

int main() { return example::on_each_device(example::decode); }

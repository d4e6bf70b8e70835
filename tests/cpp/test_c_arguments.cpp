// Every field of the C++ API's arguments can be set from C, and the C structs can grow.
//
// The structured bindings name every field. When one stops compiling, a C++ struct has a new field:
// add it last to its struct in c_api.h, convert it in c_api/arguments.cpp, and check it here.
#include <algorithm>
#include <array>
#include <tuple>
#include <utility>
#include <variant>

#include "c_api/arguments.h"
#include "c_api/sized.h"
#include "testing.h"

namespace anyattn::testing {
namespace {
struct Grown {
  size_t struct_size;
  int64_t first, added;
};
}  // namespace
}  // namespace anyattn::testing

template <>
inline constexpr size_t anyattn::c_api::kFirstSize<anyattn::testing::Grown> = 16;

namespace anyattn::testing {
namespace {

using c_api::to_cpp;

const DLTensor* t(size_t index) {
  static const std::array<DLTensor, 21> tensors{};
  return &tensors.at(index);
}

template <class T, class Variant>
bool holds(const Variant& variant, const T& value) {
  return variant == Variant(value);
}

/// Whether they are t(0), t(1) and so on.
bool in_order(std::initializer_list<const DLTensor*> tensors) {
  size_t index = 0;
  return std::ranges::all_of(tensors, [&](const DLTensor* x) { return x == t(index++); });
}

auto fields_of(const Options& options) {
  const auto& [scale, causal, q_offset, window, q_lengths, kv_lengths, kv_starts, cu_seqlens_q,
               cu_seqlens_k, max_seqlen_q, max_seqlen_k, deterministic, chunk, key_range, bias,
               mask, softcap, alibi_slopes, sinks, dropout, seed, dropout_offset, precision,
               page_table, num_splits, q_descale, k_descale, v_descale, batch_invariant, draft_mask,
               v_dim, indices, block_size, sm_margin] = options;
  const auto& [left, right] = window;
  const auto& [start, end] = key_range;
  const auto& [block_queries, block_keys] = block_size;
  return std::tuple(scale, causal, q_offset, left, right, q_lengths, kv_lengths, kv_starts,
                    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, deterministic, chunk,
                    start, end, bias, mask, softcap, alibi_slopes, sinks, dropout, seed,
                    dropout_offset, precision, page_table, num_splits, q_descale, k_descale,
                    v_descale, batch_invariant, draft_mask, v_dim, indices, block_queries,
                    block_keys, sm_margin);
}

/// Checks that C options, once given their size, mean the same as C++ ones.
void check_same(AnyattnOptions c, const Options& wanted,
                std::source_location where = std::source_location::current()) {
  c.struct_size = sizeof c;
  check(fields_of(to_cpp(&c)) == fields_of(wanted), where);
}

void zero_is_every_default() {
  check_same({}, {});
  check(fields_of(to_cpp(static_cast<const AnyattnOptions*>(nullptr))) == fields_of({}));
}

void every_option_arrives() {
  // clang-format off
  const AnyattnOptions c{
      sizeof c, ANYATTN_SOME(0.5), 1, ANYATTN_SOME(-2), nullptr, ANYATTN_SOME(3), ANYATTN_SOME(4),
      t(0), t(1), t(2), t(3), t(4), 5, 6, 1, 7, t(5), t(6), t(7), t(8), 8.5, t(9), t(10), 0.25,
      ANYATTN_SOME(9), nullptr, {10, 11, 12, 13}, nullptr, ANYATTN_PRECISION_TF32, t(11), 14,
      15.5, nullptr, 16.5, nullptr, 17.5, nullptr, 1, t(12), 18, t(13), 19, 20,
      ANYATTN_SOME(21)};
  const Options wanted{
      0.5, true, -2, {3, 4}, t(0), t(1), t(2), t(3), t(4), 5, 6, true, 7, {t(5), t(6)}, t(7), t(8),
      8.5, t(9), t(10), 0.25, 9, DropoutOffset{10, 11, 12, 13}, Precision::kTf32, t(11), 14,
      15.5, 16.5, 17.5, true, t(12), 18, t(13), {19, 20}, 21};
  // clang-format on
  check_same(c, wanted);
  // A field that the lists above leave at its default would pass whatever C did with it.
  const auto found = fields_of(wanted), defaults = fields_of({});
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    (check(std::get<kIndex>(found) != std::get<kIndex>(defaults)), ...);
  }(std::make_index_sequence<std::tuple_size_v<decltype(found)>>());

  check_same({.causal = int64_t{1} << 40}, {.causal = true});
  check_same({.deterministic = 1}, {.deterministic = true});
  check_same({.batch_invariant = 1}, {.batch_invariant = true});
  check_same({.q_offset_tensor = t(0),
              .seed_tensor = t(1),
              .dropout_offset_tensor = t(2),
              .q_descale_tensor = t(3),
              .k_descale_tensor = t(4),
              .v_descale_tensor = t(5)},
             {.q_offset = t(0),
              .seed = t(1),
              .dropout_offset = t(2),
              .q_descale = t(3),
              .k_descale = t(4),
              .v_descale = t(5)});
  check_same({.scale = ANYATTN_SOME(0),
              .q_offset = ANYATTN_SOME(0),
              .window_left = ANYATTN_SOME(0),
              .window_right = ANYATTN_SOME(0),
              .seed = ANYATTN_SOME(0)},
             {.scale = 0, .q_offset = int64_t{0}, .window = {0, 0}, .seed = int64_t{0}});
}

void unclear_options_are_refused() {
  const auto refused = [](std::string_view text, AnyattnOptions c) {
    c.struct_size = sizeof c;
    check_throws<ValueError>(text, [&] { to_cpp(&c); });
  };
  refused("window_left has the value 5 but not is_set", {.window_left = {0, 5}});
  refused("seed and seed_tensor are both set", {.seed = ANYATTN_SOME(0), .seed_tensor = t(0)});
  refused("k_descale_tensor are both set", {.k_descale = 2, .k_descale_tensor = t(0)});
  refused("precision is 2", {.precision = 2});
}

constexpr AnyattnOptions kCausal{.struct_size = sizeof(AnyattnOptions), .causal = 1};

void every_tensor_of_the_forward_pass_arrives() {
  const AnyattnForward c{sizeof c, t(0), t(1), t(2), t(3), t(4), t(5), &kCausal};
  const auto [q, k, v, out, lse, options, max] = to_cpp(&c);
  check(in_order({q, k, v, out, lse, max}) && options.causal);
}

void every_tensor_of_the_backward_pass_arrives() {
  const AnyattnBackward c{sizeof c, t(0), t(1), t(2), t(3),  t(4),  t(5),
                          t(6),     t(7), t(8), t(9), t(10), t(11), &kCausal};
  const auto [dout, q, k, v, out, lse, dlse, dq, dk, dv, options, dbias, dsinks] = to_cpp(&c);
  check(in_order({dout, q, k, v, out, lse, dlse, dq, dk, dv, dbias, dsinks}) && options.causal);
}

void every_field_of_an_append_arrives() {
  AnyattnAppend c{sizeof c, t(0), t(1), t(2), t(3), t(4), t(5), t(6), t(7), t(8), t(9), 1, 2.5};
  c.v_descale_tensor = t(10);
  const auto [k_cache, v_cache, k, v, starts, slots, page_table, cu_seqlens, rotary, interleaved,
              k_descale, v_descale] = to_cpp(&c);
  const auto [cos, sin] = rotary;
  check(in_order({k_cache, v_cache, k, v, starts, slots, page_table, cu_seqlens, cos, sin}));
  check(interleaved && holds(k_descale, 2.5) && holds(v_descale, t(10)));
}

void the_parts_of_a_later_version_arrive() {
  struct Later {
    AnyattnPartial known;
    int64_t added;
  };
  const Later later[] = {{{sizeof(Later), t(0), t(1), 0}}, {{sizeof(Later), t(2), t(3), 1}}};
  const AnyattnMerge c{sizeof c, &later[0].known, 2, t(4), t(5)};
  std::vector<Partial> storage;
  const auto [parts, out, lse] = to_cpp(&c, storage);
  const auto [last_out, last_lse, stacked] = parts.back();
  check(in_order({parts[0].out, parts[0].lse, last_out, last_lse, out, lse}));
  check(parts.size() == 2 && !parts[0].stacked && stacked);
}

void every_field_of_a_context_arrives() {
  int32_t places[3] = {};
  const auto poll = [](void* data) { return (*static_cast<int32_t*>(data))++; };
  AnyattnContext c{sizeof c, &places[0], &places[1], 64, 3, poll, &places[2]};
  const auto [stream, workspace, threads, cancel] = to_cpp(&c, 64);
  check(stream == &places[0] && workspace == &places[1] && threads == 3);
  check(!cancel() && cancel());
  check_throws<ValueError>("is 64, and the call needs 65", [&] { to_cpp(&c, 65); });
  c.threads = int64_t{1} << 32;
  check_throws<ValueError>("threads is 4294967296", [&] { to_cpp(&c, 0); });
}

void older_and_newer_structs_are_read() {
  const Grown older{16, 1, -1};
  const Grown read = c_api::read(&older, "x");
  check(read.first == 1 && read.added == 0);

  Grown newer[2] = {{2 * sizeof(Grown), 1, 2}};
  check(c_api::read(newer, "x").added == 2);
  newer[1].added = 1;
  check_throws<UnsupportedError>("x sets a field", [&] { c_api::read(newer, "x"); });

  for (const size_t size : {0, 8, 20, 1 << 20}) {
    const Grown wrong{size};
    check_throws<ValueError>("struct_size", [&] { c_api::read(&wrong, "x"); });
  }
}

void older_and_newer_structs_are_written() {
  Grown older{16, -1, -1};
  c_api::write(Grown{0, 1, 2}, &older, "x");
  check(older.struct_size == 16 && older.first == 1 && older.added == -1);

  Grown newer[2] = {{sizeof(Grown) + 16, -1, -1}, {1, -1, -1}};
  c_api::write(Grown{0, 1, 2}, newer, "x");
  check(newer[0].added == 2 && newer[1].first == 0 && newer[1].added == -1);
}

}  // namespace
}  // namespace anyattn::testing

int main() {
  using namespace anyattn::testing;
  return run_all({zero_is_every_default, every_option_arrives, unclear_options_are_refused,
                  every_tensor_of_the_forward_pass_arrives,
                  every_tensor_of_the_backward_pass_arrives, every_field_of_an_append_arrives,
                  the_parts_of_a_later_version_arrive, every_field_of_a_context_arrives,
                  older_and_newer_structs_are_read, older_and_newer_structs_are_written});
}

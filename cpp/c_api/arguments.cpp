#include "c_api/arguments.h"

#include <optional>
#include <utility>

#include "c_api/sized.h"
#include "core/problem/require.h"

namespace anyattn::c_api {
namespace {

using core::require;

template <class Optional>
auto if_set(const Optional& given, const char* name) {
  require(given.is_set != 0 || given.value == 0, name, " has the value ", given.value,
          " but not is_set. Initialise it with ANYATTN_SOME.");
  return given.is_set != 0 ? std::optional(given.value) : std::nullopt;
}

template <class T>
std::optional<T> unless_zero(const T& value) {
  return value == T{} ? std::nullopt : std::optional(value);
}

template <class Variant, class T>
Variant either(const std::optional<T>& value, const DLTensor* tensor, const char* name) {
  require(!value || tensor == nullptr, name, " and ", name, "_tensor are both set; give one.");
  if (value) return *value;
  return tensor == nullptr ? Variant{} : Variant{tensor};
}

Descale to_descale(double value, const DLTensor* tensor, const char* name) {
  return either<Descale>(unless_zero(value), tensor, name);
}

Precision to_precision(AnyattnPrecision given) {
  if (given == ANYATTN_PRECISION_TF32) return Precision::kTf32;
  require(given == ANYATTN_PRECISION_FLOAT32, "precision is ", given,
          "; it must be ANYATTN_PRECISION_FLOAT32 or ANYATTN_PRECISION_TF32.");
  return Precision::kFloat32;
}

}  // namespace

Options to_cpp(const AnyattnOptions* given) {
  if (given == nullptr) return {};
  const AnyattnOptions c = read(given, "options");
  const auto& [batch, head, query, key] = c.dropout_offset;
  return {.scale = if_set(c.scale, "scale"),
          .causal = c.causal != 0,
          .q_offset = either<decltype(Options::q_offset)>(if_set(c.q_offset, "q_offset"),
                                                          c.q_offset_tensor, "q_offset"),
          .window = {if_set(c.window_left, "window_left"), if_set(c.window_right, "window_right")},
          .q_lengths = c.q_lengths,
          .kv_lengths = c.kv_lengths,
          .kv_starts = c.kv_starts,
          .cu_seqlens_q = c.cu_seqlens_q,
          .cu_seqlens_k = c.cu_seqlens_k,
          .max_seqlen_q = unless_zero(c.max_seqlen_q),
          .max_seqlen_k = unless_zero(c.max_seqlen_k),
          .deterministic = c.deterministic != 0,
          .chunk = unless_zero(c.chunk),
          .key_range = {c.key_range_start, c.key_range_end},
          .bias = c.bias,
          .mask = c.mask,
          .softcap = unless_zero(c.softcap),
          .alibi_slopes = c.alibi_slopes,
          .sinks = c.sinks,
          .dropout = c.dropout,
          .seed = either<decltype(Options::seed)>(if_set(c.seed, "seed"), c.seed_tensor, "seed"),
          .dropout_offset = either<decltype(Options::dropout_offset)>(
              unless_zero(DropoutOffset{batch, head, query, key}), c.dropout_offset_tensor,
              "dropout_offset"),
          .precision = to_precision(c.precision),
          .page_table = c.page_table,
          .num_splits = unless_zero(c.num_splits),
          .q_descale = to_descale(c.q_descale, c.q_descale_tensor, "q_descale"),
          .k_descale = to_descale(c.k_descale, c.k_descale_tensor, "k_descale"),
          .v_descale = to_descale(c.v_descale, c.v_descale_tensor, "v_descale"),
          .batch_invariant = c.batch_invariant != 0,
          .draft_mask = c.draft_mask,
          .v_dim = unless_zero(c.v_dim),
          .indices = c.indices,
          .block_size = {unless_zero(c.block_size_queries).value_or(1),
                         unless_zero(c.block_size_keys).value_or(1)},
          .sm_margin = if_set(c.sm_margin, "sm_margin")};
}

Forward to_cpp(const AnyattnForward* given) {
  const AnyattnForward c = read(given, "call");
  return {c.q, c.k, c.v, c.out, c.lse, to_cpp(c.options), c.max};
}

Backward to_cpp(const AnyattnBackward* given) {
  const AnyattnBackward c = read(given, "call");
  return {c.dout,  c.q,     c.k, c.v, c.out, c.lse, c.dlse, c.dq, c.dk, c.dv, to_cpp(c.options),
          c.dbias, c.dsinks};
}

Jvp to_cpp(const AnyattnJvp* given) {
  const AnyattnJvp c = read(given, "call");
  return {c.q, c.k, c.v, c.out, c.lse, c.tq, c.tk, c.tv, c.tout, c.tlse, to_cpp(c.options)};
}

Append to_cpp(const AnyattnAppend* given) {
  const AnyattnAppend c = read(given, "call");
  return {.k_cache = c.k_cache,
          .v_cache = c.v_cache,
          .k = c.k,
          .v = c.v,
          .starts = c.starts,
          .slots = c.slots,
          .page_table = c.page_table,
          .cu_seqlens = c.cu_seqlens,
          .rotary = {c.rotary_cos, c.rotary_sin},
          .rotary_interleaved = c.rotary_interleaved != 0,
          .k_descale = to_descale(c.k_descale, c.k_descale_tensor, "k_descale"),
          .v_descale = to_descale(c.v_descale, c.v_descale_tensor, "v_descale")};
}

Merge to_cpp(const AnyattnMerge* given, std::vector<Partial>& parts) {
  const AnyattnMerge c = read(given, "call");
  const auto* next = reinterpret_cast<const char*>(c.parts);
  for (size_t i = 0; i < c.part_count; ++i) {
    const AnyattnPartial part = read(reinterpret_cast<const AnyattnPartial*>(next), "parts");
    parts.push_back({part.out, part.lse, part.stacked != 0});
    next += part.struct_size;  // the caller's size, not this version's
  }
  return {parts, c.out, c.lse};
}

Context to_cpp(const AnyattnContext* given, size_t needed_bytes) {
  const AnyattnContext c = given == nullptr ? AnyattnContext{} : read(given, "context");
  require(c.workspace_bytes >= needed_bytes, "the context's workspace_bytes is ", c.workspace_bytes,
          ", and the call needs ", needed_bytes, ".");
  require(std::in_range<int>(c.threads), "threads is ", c.threads, "; it must fit 32 bits.");
  Context context{c.stream, c.workspace, static_cast<int>(c.threads)};
  if (c.cancel != nullptr)
    context.cancel = [cancel = c.cancel, data = c.cancel_data] { return cancel(data) != 0; };
  return context;
}

}  // namespace anyattn::c_api

// A call's tensors and options arrive by name, from a Python dict or from an XLA call's attributes.
//
// Of such a source, `get<T>(name)` gives an optional value, and `tensor(name)` a tensor or null.
// `refuse_unread()` throws if it has a name that neither was asked for, so none is ever ignored.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "anyattn/attention.h"
#include "anyattn/cache.h"
#include "anyattn/tensor_view.h"

namespace anyattn::bindings {

using dtypes::kFloat8;

/// Between [*batch, heads, tokens, dim] and [*batch, tokens, heads, dim].
inline void swap_heads(Layout& layout) {
  std::swap(layout.shape.rbegin()[1], layout.shape.rbegin()[2]);
  std::swap(layout.strides.rbegin()[1], layout.strides.rbegin()[2]);
}

[[noreturn]] inline void refuse_unknown(std::string_view name) {
  throw TypeError("attention: this build's call has no argument \"" + std::string(name) +
                  "\" of that kind. Was the caller made for a later version of anyattn?");
}

template <class Source>
Descale read_descale(Source& source, const char* name) {
  if (const DLTensor* tensor = source.tensor(name)) return tensor;
  if (const auto number = source.template get<double>(name)) return *number;
  return {};
}

template <class Source>
Options read_options(Source& source) {
  Options options{.scale = source.template get<double>("scale"),
                  .causal = source.template get<bool>("causal").value_or(false),
                  .window = {source.template get<int64_t>("window_left"),
                             source.template get<int64_t>("window_right")},
                  .q_lengths = source.tensor("q_lengths"),
                  .kv_lengths = source.tensor("kv_lengths"),
                  .kv_starts = source.tensor("kv_starts"),
                  .cu_seqlens_q = source.tensor("cu_seqlens_q"),
                  .cu_seqlens_k = source.tensor("cu_seqlens_k"),
                  .max_seqlen_q = source.template get<int64_t>("max_seqlen_q"),
                  .max_seqlen_k = source.template get<int64_t>("max_seqlen_k"),
                  .deterministic = source.template get<bool>("deterministic").value_or(false),
                  .chunk = source.template get<int64_t>("chunk"),
                  .key_range = {source.tensor("key_range_start"), source.tensor("key_range_end")},
                  .bias = source.tensor("bias"),
                  .mask = source.tensor("mask"),
                  .softcap = source.template get<double>("softcap"),
                  .alibi_slopes = source.tensor("alibi_slopes"),
                  .sinks = source.tensor("sinks"),
                  .dropout = source.template get<double>("dropout").value_or(0)};
  if (source.template get<bool>("tf32").value_or(false)) options.precision = Precision::kTf32;
  options.page_table = source.tensor("page_table");
  options.num_splits = source.template get<int64_t>("num_splits");
  options.q_descale = read_descale(source, "q_descale");
  options.k_descale = read_descale(source, "k_descale");
  options.v_descale = read_descale(source, "v_descale");
  options.batch_invariant = source.template get<bool>("batch_invariant").value_or(false);
  options.draft_mask = source.tensor("draft_mask");
  options.v_dim = source.template get<int64_t>("v_dim");
  options.indices = source.tensor("indices");
  options.block_size = {source.template get<int64_t>("block_queries").value_or(1),
                        source.template get<int64_t>("block_keys").value_or(1)};
  options.sm_margin = source.template get<int64_t>("sm_margin");
  const auto tensor_or_integer = [&](const char* name, auto& option) {
    if (const DLTensor* tensor = source.tensor(name)) {
      option = tensor;
    } else if (const auto integer = source.template get<int64_t>(name)) {
      option = *integer;
    }
  };
  tensor_or_integer("q_offset", options.q_offset);
  tensor_or_integer("seed", options.seed);
  if (const DLTensor* offsets = source.tensor("dropout_offset")) {
    options.dropout_offset = offsets;
  } else if (const auto batch = source.template get<int64_t>("dropout_batch")) {
    const auto next = [&](const char* name) {
      return source.template get<int64_t>(name).value_or(0);
    };
    options.dropout_offset =
        DropoutOffset{*batch, next("dropout_head"), next("dropout_query"), next("dropout_key")};
  }
  return options;
}

/// Returns use(call), for the Forward, Backward or Jvp call that `source` describes.
template <class Source, class Use>
auto with_call(Source&& source, Use use) {
  const auto at = [&](const char* name) { return source.tensor(name); };
  const auto checked_use = [&](const auto& call) {
    source.refuse_unread();
    return use(call);
  };
  if (const DLTensor* dout = at("dout")) {
    return checked_use(Backward{dout, at("q"), at("k"), at("v"), at("out"), at("lse"), at("dlse"),
                                at("dq"), at("dk"), at("dv"), read_options(source), at("dbias"),
                                at("dsinks")});
  }
  const DLTensor *tq = at("tq"), *tk = at("tk"), *tv = at("tv");
  if (tq != nullptr || tk != nullptr || tv != nullptr) {
    return checked_use(Jvp{at("q"), at("k"), at("v"), at("out"), at("lse"), tq, tk, tv, at("tout"),
                           at("tlse"), read_options(source)});
  }
  return checked_use(
      Forward{at("q"), at("k"), at("v"), at("out"), at("lse"), read_options(source), at("max")});
}

template <class Source>
Append read_append(Source&& source) {
  const auto at = [&](const char* name) { return source.tensor(name); };
  const Append call{
      .k_cache = at("k_cache"),
      .v_cache = at("v_cache"),
      .k = at("k"),
      .v = at("v"),
      .starts = at("starts"),
      .slots = at("slots"),
      .page_table = at("page_table"),
      .cu_seqlens = at("cu_seqlens"),
      .rotary = {at("cos"), at("sin")},
      .rotary_interleaved = source.template get<bool>("rotary_interleaved").value_or(false),
      .k_descale = read_descale(source, "k_descale"),
      .v_descale = read_descale(source, "v_descale")};
  source.refuse_unread();
  return call;
}

}  // namespace anyattn::bindings

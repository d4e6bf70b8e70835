// A call's tensors and options arrive by name, from a Python dict or from an XLA call's attributes.
#pragma once

#include <cstdint>

#include "anyattn/attention.h"

namespace anyattn::bindings {

/// `source.get<T>(name)` gives an optional value, and `source.tensor(name)` a tensor or null.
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
                  .deterministic = source.template get<bool>("deterministic").value_or(false)};
  if (const DLTensor* offsets = source.tensor("q_offset")) {
    options.q_offset = offsets;
  } else if (const auto offset = source.template get<int64_t>("q_offset")) {
    options.q_offset = *offset;
  }
  return options;
}

/// Returns use(call), for the Forward or the Backward call that `source` describes.
template <class Source, class Use>
auto with_call(Source&& source, Use use) {
  const auto at = [&](const char* name) { return source.tensor(name); };
  if (const DLTensor* dout = at("dout")) {
    return use(Backward{dout, at("q"), at("k"), at("v"), at("out"), at("lse"), at("dlse"), at("dq"),
                        at("dk"), at("dv"), read_options(source)});
  }
  return use(Forward{at("q"), at("k"), at("v"), at("out"), at("lse"), read_options(source)});
}

}  // namespace anyattn::bindings

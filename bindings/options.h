// Options arrive by name, from a Python dict or from an XLA call's attributes.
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
                             source.template get<int64_t>("window_right")}};
  if (const DLTensor* offsets = source.tensor("q_offset")) {
    options.q_offset = offsets;
  } else if (const auto offset = source.template get<int64_t>("q_offset")) {
    options.q_offset = *offset;
  }
  return options;
}

}  // namespace anyattn::bindings

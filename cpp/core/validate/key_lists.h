// Reading the lists of `indices` on the host.
#pragma once

#include <cstdint>

#include "core/problem/problem.h"

namespace anyattn::core {

/// The keys of an entry, before they are held to a sequence's. It must start under 2^31.
inline Span keys_of_entry(const Problem& p, int64_t entry) {
  const int64_t size = p.lists.key_block.value();
  return {static_cast<int32_t>(entry * size),
          static_cast<int32_t>(clamp<int64_t>((entry + 1) * size, 0, INT32_MAX))};
}

/// Calls visit(entry) for each entry of a list that names any of `keys`. `token` and `list` are the
/// list's place in `Problem::indices`.
template <class Visit>
void for_each_entry(const Problem& p, Batch at, int64_t token, int64_t list, Span keys,
                    Visit visit) {
  if (keys.empty()) return;
  const Operand& indices = p.indices;
  const int64_t first = keys.begin / p.lists.key_block, last = (keys.end - 1) / p.lists.key_block;
  for (int64_t i = 0; i < p.lists.length; ++i) {
    const int64_t step = i * indices.strides.column;
    const int64_t entry = indices.dtype == DType::kInt64
                              ? indices.row_of<const int64_t>(at, token, list)[step]
                              : indices.row_of<const int32_t>(at, token, list)[step];
    if (first <= entry && entry <= last) visit(static_cast<int32_t>(entry));
  }
}

}  // namespace anyattn::core

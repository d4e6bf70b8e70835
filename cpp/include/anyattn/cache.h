// Writing new keys and values into a cache.
#pragma once

#include <dlpack/dlpack.h>

#include "anyattn/attention.h"
#include "anyattn/export.h"

namespace anyattn {

/// Each is [positions, pairs], of any float type. The first 2 * pairs elements of a key turn.
struct Rotary {
  const DLTensor* cos = nullptr;
  const DLTensor* sin = nullptr;
};

/// A sequence's token i goes to its position starts + i. A write out of range is dropped.
struct Append {
  /// [*batch, capacity, Hk, D], or with `page_table` or `slots` [pages, page_size, Hk, D]. Of any
  /// float type, or float8 e4m3, which saturates.
  const DLTensor* k_cache = nullptr;
  const DLTensor* v_cache = nullptr;  ///< Likewise, with Dv. Optional, together with v
  const DLTensor* k = nullptr;        ///< [*batch, S, Hk, D], or with `cu_seqlens` [total, Hk, D]
  const DLTensor* v = nullptr;

  // Each of these is int32 or int64.

  const DLTensor* starts = nullptr;  ///< [*batch]: the lengths before. They are not changed.
  /// For each token, page * page_size + offset. `starts` then gives only the rotary positions.
  const DLTensor* slots = nullptr;
  const DLTensor* page_table = nullptr;  ///< [*batch, pages for a sequence]
  const DLTensor* cu_seqlens = nullptr;  ///< [n + 1] offsets; `*batch` is then [n]

  Rotary rotary{};
  /// Whether a pair is elements 2 i and 2 i + 1, rather than i and i + pairs.
  bool rotary_interleaved = false;
  Descale k_descale{};
  Descale v_descale{};
};

/// Throws what `append_kv` would for these shapes and types. It reads no memory.
ANYATTN_API void validate(const Append& call);

/// Needs no workspace.
ANYATTN_API void append_kv(const Append& call, const Context& context = {});

}  // namespace anyattn

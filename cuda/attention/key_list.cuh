// One list of `indices`. Its blocks of keys lie end to end, and a place counts keys along that
// line.
#pragma once

#include <cstdint>

#include "core/problem/problem.h"
#include "tile/isa.cuh"

namespace anyattn::attention {

struct KeyList {
  static constexpr int kNoKey = -1;

  const std::byte* entries;

  /// With a varlen q, `query_block` counts through all the sequences.
  ANYATTN_DEVICE static KeyList of(const core::Problem& p, core::Batch batch, uint32_t query_block,
                                   uint32_t head) {
    return {p.indices.row(batch, query_block, head / p.lists.heads)};
  }

  /// An entry as it was loaded. Anything more would wait for it.
  struct Entry {
    uint32_t low = UINT32_MAX, high = 0;

    /// The first key of its block, counted within its sequence, or kNoKey. The sequence may yet
    /// have no such key.
    ANYATTN_DEVICE int first_key(const core::Problem& p) const {
      const uint64_t key = low * uint64_t{p.lists.key_block.value()};
      return high == 0 && key >> 31 == 0 ? static_cast<int>(key) : kNoKey;
    }

    /// The key at one of its places, or a negative number.
    ANYATTN_DEVICE int key_at(uint32_t place, const core::Problem& p) const {
      const int first = first_key(p);
      return first == kNoKey ? kNoKey : static_cast<int>(first + place % p.lists.key_block);
    }
  };

  /// Past the list's end it is empty.
  ANYATTN_DEVICE Entry entry(uint32_t index, const core::Problem& p) const {
    Entry found;
    if (index >= p.lists.length) return found;
    found.low = *words_of(index, p);
    if (p.indices.dtype == core::DType::kInt64) found.high = words_of(index, p)[1];
    return found;
  }

  ANYATTN_DEVICE void prefetch(uint32_t index, const core::Problem& p) const {
    isa::prefetch_into_l2(words_of(index, p));
  }

  ANYATTN_DEVICE int first_key(uint32_t index, const core::Problem& p) const {
    return entry(index, p).first_key(p);
  }

  /// For a place under 2^31.
  ANYATTN_DEVICE int key_at(uint32_t place, const core::Problem& p) const {
    return entry(place / p.lists.key_block, p).key_at(place, p);
  }

 private:
  ANYATTN_DEVICE const uint32_t* words_of(uint32_t index, const core::Problem& p) const {
    const int shift = p.indices.dtype == core::DType::kInt64 ? 1 : 0;
    return isa::in_global(reinterpret_cast<const uint32_t*>(entries)) +
           index * (p.indices.strides.column << shift);
  }
};

}  // namespace anyattn::attention

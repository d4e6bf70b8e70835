// Hiding the scores that lie outside a band.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/band.h"
#include "tile/registers.cuh"

namespace anyattn::attention {

/// Sets to -inf what a warp's queries do not see of the keys from `first_key` on. Rows past the
/// queries copy the last one. Each row becomes a bit mask, which ptxas loads into predicates.
template <int kKeys>
ANYATTN_DEVICE void mask_band(tile::Accumulator<kKeys>& scores, const core::Band& band,
                              core::Span queries, int first_key) {
  using Bits = std::conditional_t<(kKeys <= 128), uint32_t, uint64_t>;
  const auto bits_before = [&](int key) {
    const int count = tile::elements_before(core::clamp(key - first_key, 0, kKeys));
    return static_cast<Bits>((uint64_t{1} << count) - 1);
  };
  Bits visible[tile::kHalves];
#pragma unroll
  for (int half = 0; half < tile::kHalves; ++half) {
    const int row = min(tile::row_of(half), queries.end - 1 - queries.begin);
    const core::Span keys = band.seen_by(queries.begin + row);
    visible[half] = bits_before(keys.end) & ~bits_before(keys.begin);
  }
  scores.transform(
      [&](float x, int half, int n) { return visible[half] & Bits{1} << n ? x : -INFINITY; });
}

}  // namespace anyattn::attention

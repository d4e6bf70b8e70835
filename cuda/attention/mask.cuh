// Hiding the scores that lie outside a band.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/band.h"
#include "tile/registers.cuh"

namespace anyattn::attention {

/// What a warp's 16 rows see of a block of columns: a bit for each of a lane's scores, which ptxas
/// loads into predicates several at a time.
template <int kColumns>
class Mask {
 public:
  /// `seen_by(row)` gives the columns of row 0 to 15.
  template <class SeenBy>
  ANYATTN_DEVICE Mask(int first_column, SeenBy seen_by) {
    const auto bits_before = [&](int column) {
      const int count = tile::elements_before(core::clamp(column - first_column, 0, kColumns));
      return static_cast<Bits>((uint64_t{1} << count) - 1);
    };
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const core::Span seen = seen_by(tile::row_of(half));
      visible_[half] = bits_before(seen.end) & ~bits_before(seen.begin);
    }
  }

  ANYATTN_DEVICE void apply(tile::Accumulator<kColumns>& scores, float filler) const {
    scores.transform(
        [&](float x, int half, int n) { return visible_[half] & Bits{1} << n ? x : filler; });
  }

 private:
  using Bits = std::conditional_t<(kColumns <= 128), uint32_t, uint64_t>;

  Bits visible_[tile::kHalves];
};

}  // namespace anyattn::attention

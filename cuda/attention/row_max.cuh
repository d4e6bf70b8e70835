// `return_max`. A warp raises its rows' places in memory after each block, so no kernel keeps a
// register for it, and splits need no combining. support::clear_row_max comes first.
#pragma once

#include <numbers>

#include "tile/registers.cuh"

namespace anyattn::attention {

/// The scores are masked, and `scales` turn them into exponents of 2. `place_of(row)` is asked only
/// for the first `rows`.
template <int kColumns, class PlaceOf>
ANYATTN_DEVICE void raise_row_max(const tile::Accumulator<kColumns>& scores, tile::PerRow scales,
                                  int rows, PlaceOf place_of) {
  const auto largest = tile::for_each_row([&](int half) {
    return tile::row_max(scores.lane_max(half)) * (scales[half] * std::numbers::ln2_v<float>);
  });
  const int half = tile::quad_lane();
  if (half < tile::kHalves && tile::row_of(half) < rows) {
    // As integers, positive floats are in order, and negative ones in reverse.
    const int bits = isa::bits_of(half == 0 ? largest.front() : largest.back());
    float* place = isa::in_global(place_of(tile::row_of(half)));
    bits >= 0 ? atomicMax(reinterpret_cast<int*>(place), bits)
              : atomicMin(reinterpret_cast<unsigned*>(place), bits);
  }
  __syncwarp();
}

}  // namespace anyattn::attention

// What a tile scheduler hands a tile to.
#pragma once

#include <cstdint>

#include "tile/isa.cuh"

namespace anyattn::attention {

/// One CTA. Hopper also has pairs of them: see hopper/pair.cuh.
template <int kRows>
struct SingleCta {
  ANYATTN_DEVICE static constexpr int rows() { return kRows; }  ///< Of a tile
  ANYATTN_DEVICE static uint32_t index() { return blockIdx.x; }
  ANYATTN_DEVICE static uint32_t count() { return gridDim.x; }
  /// Whether this CTA writes what the worker must write only once.
  ANYATTN_DEVICE static bool leads() { return true; }
};

}  // namespace anyattn::attention

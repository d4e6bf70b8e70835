// The instructions of the GPU that is being compiled for.
//
// ptx/ and amd/ are the fragment layer: each gives lanes, shuffles, copies, the layout of a tile in
// registers and the matrix instruction the same names. Shared code knows them only as `isa`.
#pragma once

#include <cstdint>

#ifdef ANYATTN_WITH_HIP
#include "amd/copy.cuh"
#include "amd/factors.cuh"
namespace anyattn::isa {
using namespace amd;
}
#else
#include "ptx/factors.cuh"
#include "ptx/grid.cuh"
namespace anyattn::isa {
using namespace ptx;
}
#endif

namespace anyattn::isa {

/// Every lane gets it, and it is always taken in the same order.
template <class T>
ANYATTN_DEVICE T sum_over_warp(T x) {
  for (int step = 1; step < kLanes; step *= 2) x += shuffle_xor(x, step);
  return x;
}

/// The sum over this lane and those below it.
ANYATTN_DEVICE uint32_t sum_up_to_lane(uint32_t x) {
  for (int step = 1; step < kLanes; step *= 2) {
    const uint32_t below = shuffle_up(x, step);
    if (lane_index() >= step) x += below;
  }
  return x;
}

/// Over four lanes that lie `step` apart. Each of them gets the result.
ANYATTN_DEVICE float max_of_four(float x, int step) {
  x = fmaxf(x, shuffle_xor(x, step));
  return fmaxf(x, shuffle_xor(x, 2 * step));
}
ANYATTN_DEVICE float sum_of_four(float x, int step) {
  x += shuffle_xor(x, step);
  return x + shuffle_xor(x, 2 * step);
}

/// Eight float8 as eight T, exactly.
template <class T>
ANYATTN_DEVICE uint4 widen_eight(uint32_t low, uint32_t high) {
  return {widen<T>(low & 0xffff), widen<T>(low >> 16), widen<T>(high & 0xffff),
          widen<T>(high >> 16)};
}

}  // namespace anyattn::isa

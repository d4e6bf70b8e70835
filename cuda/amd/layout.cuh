// Where the elements of 16 rows lie among a wavefront's lanes. See tile/registers.cuh.
//
// An MFMA gives a lane four adjacent rows of one column. Every product is made transposed, so here
// a lane has one row, lane % 16, and four adjacent columns in every 16. That is also how the next
// MFMA wants its factor, so weights need no shuffle on their way from one product to the next.
#pragma once

#include <cstdint>

#include "amd/warp.cuh"

namespace anyattn::amd {

inline constexpr int kHalves = 1, kRun = 4, kQuadStep = 16;

template <class T>
inline constexpr int kDepth = 16;

ANYATTN_DEVICE int quad_lane() { return lane_index() / 16; }
ANYATTN_DEVICE int row_of(int /*half*/) { return lane_index() % 16; }
ANYATTN_DEVICE int column_of(int n) { return n / kRun * 16 + n % kRun + kRun * quad_lane(); }

ANYATTN_DEVICE uint32_t bits_of_lane(uint32_t columns) {
  const uint32_t runs = columns >> column_of(0);
  return (runs & 0x0f) | (runs >> 12 & 0xf0);
}

/// Each lane works out the word of the column that has its number.
template <int kColumns>
class PerColumn {
 public:
  template <class WordOfColumn>
  ANYATTN_DEVICE explicit PerColumn(WordOfColumn word_of)
      : word_(word_of(lane_index() % kColumns)) {}

  ANYATTN_DEVICE uint32_t operator[](int n) const { return shuffle(word_, column_of(n)); }

 private:
  static_assert(kColumns <= kLanes);

  uint32_t word_;
};

}  // namespace anyattn::amd

// A whole block copies rows into shared memory, 16 bytes a thread. The copies land some time before
// ptx::wait_for_committed returns.
#pragma once

#include <cstdint>

#include "core/band.h"
#include "ptx/copy.cuh"
#include "tile/swizzled.cuh"

namespace anyattn::tile {

/// Only these rows and the first `columns` are read. The rest of the tile becomes zeros.
template <int kThreads, class Tile>
ANYATTN_DEVICE void start_copy(Tile& to, const typename Tile::T* from, int64_t stride,
                               core::Span rows, int columns, uint32_t thread) {
  constexpr int kAcross = Tile::kRowBytes / 16, kDown = kThreads / kAcross;
  const int row = thread / kAcross;
  const int column = thread % kAcross * (Tile::kPanelColumns / kAcross);
  const auto cursor = to.cursor(row, column);
  from += row * stride + column;
#pragma unroll
  for (int down = 0; down < Tile::kRows; down += kDown, from += kDown * stride) {
    if (down + kDown > Tile::kRows && row + down >= Tile::kRows) break;
    const bool exists =
        static_cast<uint32_t>(row - rows.begin) + down < static_cast<uint32_t>(rows.size());
#pragma unroll
    for (int across = 0; across < Tile::kColumns; across += Tile::kPanelColumns)
      ptx::copy_16(cursor.at(down, across), from + across, exists && column + across < columns);
  }
}

/// The same for the first `count` of a list of 16-byte items.
template <int kThreads, class Item, int kItems>
ANYATTN_DEVICE void start_copy(Item (&to)[kItems], const Item* from, int count) {
  static_assert(sizeof(Item) == 16 && kItems <= kThreads);
  const int i = threadIdx.x;
  if (i < kItems) ptx::copy_16(ptx::shared_address(&to[i]), from + i, i < count);
}

}  // namespace anyattn::tile

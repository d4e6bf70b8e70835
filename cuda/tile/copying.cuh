// A whole CTA copies rows into shared memory, 16 bytes a thread. The copies land some time before
// isa::wait_for_committed returns.
#pragma once

#include <cstdint>

#include "core/problem/band.h"
#include "tile/isa.cuh"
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
      isa::copy_16(cursor.at(down, across), from + across, exists && column + across < columns);
  }
}

/// The one of `rows` whose offset a thread is asked for. The lanes that copy a row each look up
/// that of one step.
template <int kThreads, class Tile>
ANYATTN_DEVICE int gathered_row(core::Span rows, uint32_t thread) {
  constexpr int kAcross = Tile::kRowBytes / 16;
  const int row = thread / kAcross + thread % kAcross * (kThreads / kAcross);
  return core::clamp(row, rows.begin, rows.end - 1);
}

/// The offset of a row that is not to be read.
inline constexpr int64_t kNoRow = INT64_MIN;

/// Starts copying rows that lie `offset_of(row)` from `first`, which is asked once a warp for each.
/// Unless they are `vectorized`, aligned and whole, they are copied at once, and each element is
/// read(its row's offset, column). With `kGaps`, any offset may be kNoRow.
template <int kThreads, bool kGaps = false, class Tile, class OffsetOf, class Read>
ANYATTN_DEVICE void start_gather(Tile& to, const typename Tile::T* first, OffsetOf offset_of,
                                 core::Span rows, int columns, bool vectorized, Read read,
                                 uint32_t thread) {
  using T = typename Tile::T;
  constexpr int kAcross = Tile::kRowBytes / 16, kDown = kThreads / kAcross;
  constexpr int kWarpDown = isa::kLanes / kAcross, kSteps = core::ceil_div(Tile::kRows, kDown);
  static_assert(Tile::kRows % (kSteps > 1 ? kDown : kWarpDown) == 0 && kSteps <= kAcross);
  const int row = thread / kAcross, place = thread % kAcross;
  if (kDown > Tile::kRows && row >= Tile::kRows) return;
  const int64_t mine = offset_of(gathered_row<kThreads, Tile>(rows, thread));
  const auto offset_at = [&](int step) {
    return isa::shuffle(mine, row % kWarpDown * kAcross + step);
  };
  if (vectorized) {
    const int column = place * (Tile::kPanelColumns / kAcross);
    const auto cursor = to.cursor(row, column);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int64_t offset = offset_at(step);
      const bool exists = kGaps ? offset != kNoRow : rows.contains(row + step * kDown);
      const T* from = first + (kGaps && !exists ? 0 : offset) + column;
#pragma unroll
      for (int across = 0; across < Tile::kColumns; across += Tile::kPanelColumns) {
        isa::copy_16(cursor.at(step * kDown, across), from + across,
                     exists && column + across < columns);
      }
    }
    return;
  }
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step) {
    const int64_t offset = offset_at(step);
    const int count = (kGaps ? offset != kNoRow : rows.contains(row + step * kDown)) ? columns : 0;
#pragma unroll 1
    for (int i = place; i < Tile::kColumns; i += kAcross)
      to.at(row + step * kDown, i) = i < count ? read(offset, i) : T{};
  }
}

/// The same for the first `count` of a list of 16-byte items.
template <int kThreads, class Item, int kItems>
ANYATTN_DEVICE void start_copy(Item (&to)[kItems], const Item* from, int count) {
  static_assert(sizeof(Item) == 16 && kItems <= kThreads);
  const int i = threadIdx.x;
  if (i < kItems) isa::copy_16(isa::shared_address(&to[i]), from + i, i < count);
}

/// The whole CTA widens a float8 tile, whose copies have landed. Adjacent lanes go down the rows,
/// which the swizzles spread over the banks.
template <int kThreads, class Wide, class Narrow>
ANYATTN_DEVICE void widen(Wide& to, const Narrow& from) {
  constexpr int kVector = 16, kVectors = Wide::kRows * Wide::kColumns / kVector;
#pragma unroll 4
  for (uint32_t first = 0; first < kVectors; first += kThreads) {
    const uint32_t index = first + threadIdx.x;
    if (kVectors % kThreads != 0 && index >= kVectors) break;
    const uint32_t row = index % Wide::kRows, column = index / Wide::kRows * kVector;
    const uint4 vector = reinterpret_cast<const uint4&>(from.at(row, column));
    reinterpret_cast<uint4&>(to.at(row, column)) =
        isa::widen_eight<typename Wide::T>(vector.x, vector.y);
    reinterpret_cast<uint4&>(to.at(row, column + kVector / 2)) =
        isa::widen_eight<typename Wide::T>(vector.z, vector.w);
  }
}

}  // namespace anyattn::tile

// How a tile lies in shared memory.
#pragma once

#include <cstdint>

#include "tile/isa.cuh"

namespace anyattn::tile {

/// A row of panels, each `kSpan` bytes wide: 64 or 128. Within a panel, the index of a 16-byte
/// chunk is XORed with address bits 7 and up, which spreads a column over all the banks.
template <class Element, int kRowCount, int kColumnCount,
          uint32_t kSpan = kColumnCount * sizeof(Element) % 128 == 0 ? 128 : 64>
struct alignas(128) Swizzled {
  using T = Element;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kPanelColumns = kSpan / sizeof(T);
  static constexpr int kPanels = (kColumns + kPanelColumns - 1) / kPanelColumns;
  static constexpr uint32_t kRowBytes = kSpan, kPanelBytes = kRows * kRowBytes;

  T panels[kPanels][kRows][kPanelColumns];

  /// An element's address, from which others are constant steps away. The swizzle is linear in the
  /// indices' bits, so within 8 rows and a panel's columns the steps must have bits of their own.
  struct Cursor {
    uint32_t first;

    ANYATTN_DEVICE uint32_t at(uint32_t down, uint32_t across) const {
      const uint32_t step = offset(down, across);
      return (first ^ step % 128) + step / 128 * 128;
    }
  };

  ANYATTN_DEVICE Cursor cursor(uint32_t row, uint32_t column) const {
    return {isa::shared_address(panels) + offset(row, column)};
  }

  ANYATTN_DEVICE T& at(uint32_t row, uint32_t column) {
    return reinterpret_cast<T*>(panels)[offset(row, column) / sizeof(T)];
  }
  ANYATTN_DEVICE const T& at(uint32_t row, uint32_t column) const {
    return reinterpret_cast<const T*>(panels)[offset(row, column) / sizeof(T)];
  }

 private:
  ANYATTN_DEVICE static constexpr uint32_t offset(uint32_t row, uint32_t column) {
    const uint32_t twist = row * kRowBytes / 128 * 16 % kRowBytes;
    return column / kPanelColumns * kPanelBytes + row * kRowBytes +
           (column % kPanelColumns * uint32_t{sizeof(T)} ^ twist);
  }
};

}  // namespace anyattn::tile

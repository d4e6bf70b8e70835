// Describing operands to TMA.
#pragma once

#include "core/operand.h"
#include "tile/mapped.h"

namespace anyattn::runtime {

/// Maps an operand that passes `fits_tensor_map`, for boxes of `box_rows` rows of `box_bytes`: 64
/// or 128, which are swizzled, or 16. One without memory gives a map that must not be used.
tile::MappedTensor tensor_map(const core::Operand& operand, int64_t columns, int box_rows,
                              int box_bytes);

/// The same, for boxes that are one panel of a shared tile.
template <class Tile>
tile::MappedTensor tensor_map(const core::Operand& operand, int64_t columns) {
  return tensor_map(operand, columns, Tile::kRows, Tile::kRowBytes);
}

}  // namespace anyattn::runtime

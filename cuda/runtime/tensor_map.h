// Describing operands to TMA.
#pragma once

#include <cuda.h>

#include "core/problem.h"

namespace anyattn::runtime {

/// Maps a 16-bit operand as [batch, batch, token, head, column], to be copied in swizzled boxes of
/// `box_tokens` x `box_columns` (32 or 64). It must pass `fits_tensor_map`; a stride of 0
/// broadcasts. An empty operand gives a map that must not be used.
CUtensorMap tensor_map(const core::Operand& operand, const core::Extents& extents, int box_tokens,
                       int box_columns);

/// The same, in boxes that are one panel of a shared tile.
template <class SharedTile>
CUtensorMap tensor_map(const core::Operand& operand, const core::Extents& extents) {
  return tensor_map(operand, extents, SharedTile::kRows, SharedTile::kPanelColumns);
}

}  // namespace anyattn::runtime

// The backward pass for MLA with `indices`, on Hopper. Its tiles are the sparse forward family's,
// and it scatters dk into float32 sums, in an order that varies.
#pragma once

#include "core/families/sparse_forward.h"

namespace anyattn::core {

extern const Family kTopKBackward;

/// Whatever only hides keys.
inline constexpr Features kTopKBackwardOffers = kCausal | kWindow | kQOffset | kQLengths |
                                                kKvLengths | kKvStarts | kVarlenQ | kVarlenK |
                                                kChunk | kKeyRange | kMask | kSinks | kIndices;

}  // namespace anyattn::core

// Transposing `indices`, for the sparse backward family.
#pragma once

#include "core/problem/launch.h"

namespace anyattn::support {

/// Writes what attention::TransposedLists reads. The device must be current.
void transpose_lists(const core::Launch& launch);

}  // namespace anyattn::support

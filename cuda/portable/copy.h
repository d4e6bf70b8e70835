// Copies between the caller's tensors and the workspace.
#pragma once

#include "core/kernel.h"

namespace anyattn::portable {

/// For a destination of 16-bit elements.
void copy_rows(const core::Copy& copy, int device, const Context& context);

}  // namespace anyattn::portable

// Copying an input that a kernel cannot read where it lies.
#pragma once

#include "core/kernel.h"

namespace anyattn::portable {

/// Copies 16-bit elements with any strides into dense rows that are padded to 16 bytes.
void copy_rows(const core::Copy& copy, int device, const Context& context);

}  // namespace anyattn::portable

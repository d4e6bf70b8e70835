// The portable dense kernels.
#pragma once

#include "core/plan/kernel.h"

namespace anyattn::portable {

core::KernelList dense_plain();
core::KernelList dense_general();

// These also serve Hopper.
core::KernelList dense_short();
core::KernelList dense_common();
core::KernelList dense_float32();

}  // namespace anyattn::portable

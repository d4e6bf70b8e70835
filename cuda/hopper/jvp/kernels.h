// Hopper's kernels for forward mode.
#pragma once

#include "core/plan/kernel.h"

namespace anyattn::hopper {

core::KernelList jvp_kernels();

}  // namespace anyattn::hopper

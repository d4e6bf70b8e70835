// Hopper's kernels for wide heads. Each pass is a compile job of its own.
#pragma once

#include "core/plan/kernel.h"

namespace anyattn::hopper {

core::KernelList wide_forward();
core::KernelList wide_sparse_forward();
core::KernelList wide_fused_backward();
core::KernelList wide_split_backward();

}  // namespace anyattn::hopper

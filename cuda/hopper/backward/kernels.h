// Hopper's backward kernels. Each list is a compile job of its own.
#pragma once

#include "core/plan/kernel.h"

namespace anyattn::hopper {

core::KernelList backward_fused();
core::KernelList backward_ordered();
core::KernelList backward_split();
core::KernelList backward_general();
core::KernelList backward_sparse();

}  // namespace anyattn::hopper

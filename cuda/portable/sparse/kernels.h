// The portable sparse backward kernels, which also serve Hopper. Each list is a compile job of its
// own.
#pragma once

#include "core/plan/kernel.h"

namespace anyattn::portable {

core::KernelList sparse_backward_kernels();
core::KernelList sparse_backward_float32();

}  // namespace anyattn::portable

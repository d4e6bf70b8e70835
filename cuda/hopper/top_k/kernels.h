// Hopper's backward kernel for MLA with `indices`.
#pragma once

#include "core/plan/kernel.h"

namespace anyattn::hopper {

core::KernelList top_k_backward();

}  // namespace anyattn::hopper

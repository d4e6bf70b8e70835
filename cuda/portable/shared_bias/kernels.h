// The portable shared-bias kernels. The packed bias has NVIDIA's layout, so AMD's cards have none.
#pragma once

#include "core/plan/kernel.h"

namespace anyattn::portable {

core::KernelList shared_bias_kernels();

/// These also serve Hopper.
core::KernelList shared_bias_tf32();

}  // namespace anyattn::portable

#include "hopper/forward_table.cuh"
#include "hopper/kernels.h"

namespace anyattn::hopper {

constinit const core::KernelList forward_bf16 = kForwardKernels<bf16>;

}  // namespace anyattn::hopper

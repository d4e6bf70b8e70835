#include "hopper/forward_table.cuh"
#include "hopper/kernels.h"

namespace anyattn::hopper {

constinit const core::KernelList forward_fp16 = kForwardKernels<fp16>;

}  // namespace anyattn::hopper

#include "hopper/backward_table.cuh"
#include "hopper/kernels.h"

namespace anyattn::hopper {

constinit const core::KernelList backward_fp16 = kBackwardKernels<fp16>;

}  // namespace anyattn::hopper

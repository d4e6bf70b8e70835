#include "hopper/backward_table.cuh"
#include "hopper/kernels.h"

namespace anyattn::hopper {

constinit const core::KernelList general_backward_fp16 = kGeneralBackwardKernels<fp16>;

}  // namespace anyattn::hopper

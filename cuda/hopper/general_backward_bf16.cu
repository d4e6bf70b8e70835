#include "hopper/backward_table.cuh"
#include "hopper/kernels.h"

namespace anyattn::hopper {

constinit const core::KernelList general_backward_bf16 = kGeneralBackwardKernels<bf16>;

}  // namespace anyattn::hopper

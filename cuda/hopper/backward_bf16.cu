#include "hopper/backward_table.cuh"
#include "hopper/kernels.h"

namespace anyattn::hopper {

constinit const core::KernelList backward_bf16 = kBackwardKernels<bf16>;

}  // namespace anyattn::hopper

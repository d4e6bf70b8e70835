#include "hopper/forward_table.cuh"
#include "hopper/kernels.h"

namespace anyattn::hopper {

constinit const core::KernelList general_forward_bf16 = kGeneralForwardKernels<bf16>;

}  // namespace anyattn::hopper

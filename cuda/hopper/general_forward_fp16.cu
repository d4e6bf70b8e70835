#include "hopper/forward_table.cuh"
#include "hopper/kernels.h"

namespace anyattn::hopper {

constinit const core::KernelList general_forward_fp16 = kGeneralForwardKernels<fp16>;

}  // namespace anyattn::hopper

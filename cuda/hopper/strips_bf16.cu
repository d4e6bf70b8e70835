#include "hopper/kernels.h"
#include "hopper/strips/table.cuh"

namespace anyattn::hopper {

constinit const core::KernelList strips_bf16 = kStripKernels<bf16>;

}  // namespace anyattn::hopper

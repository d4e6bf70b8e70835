#include "hopper/kernels.h"
#include "hopper/strips/table.cuh"

namespace anyattn::hopper {

constinit const core::KernelList strips_fp16 = kStripKernels<fp16>;

}  // namespace anyattn::hopper

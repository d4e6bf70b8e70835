#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

constinit const core::KernelList general_fp16 = kGeneralKernels<fp16>;

}  // namespace anyattn::portable

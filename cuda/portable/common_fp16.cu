#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

constinit const core::KernelList common_fp16 = kCommonKernels<fp16>;

}  // namespace anyattn::portable

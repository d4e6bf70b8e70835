#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

constinit const core::KernelList wide_fp16 = kWideKernels<fp16>;

}  // namespace anyattn::portable

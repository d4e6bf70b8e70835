#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

constinit const core::KernelList wide_bf16 = kWideKernels<bf16>;

}  // namespace anyattn::portable

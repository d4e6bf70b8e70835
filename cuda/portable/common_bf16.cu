#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

constinit const core::KernelList common_bf16 = kCommonKernels<bf16>;

}  // namespace anyattn::portable

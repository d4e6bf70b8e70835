#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

constinit const core::KernelList general_bf16 = kGeneralKernels<bf16>;

}  // namespace anyattn::portable

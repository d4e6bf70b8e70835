#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

constinit const core::KernelList plain_bf16 = kPlainKernels<bf16>;

}  // namespace anyattn::portable

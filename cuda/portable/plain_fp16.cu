#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

constinit const core::KernelList plain_fp16 = kPlainKernels<fp16>;

}  // namespace anyattn::portable

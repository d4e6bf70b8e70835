#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

core::KernelList plain_bf16() { return kPlainKernels<bf16>; }

}  // namespace anyattn::portable

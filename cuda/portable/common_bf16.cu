#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

core::KernelList common_bf16() { return kCommonKernels<bf16>; }

}  // namespace anyattn::portable

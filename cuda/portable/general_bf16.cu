#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

core::KernelList general_bf16() { return kGeneralKernels<bf16>; }

}  // namespace anyattn::portable

#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

core::KernelList general_fp16() { return kGeneralKernels<fp16>; }

}  // namespace anyattn::portable

#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

core::KernelList common_fp16() { return kCommonKernels<fp16>; }

}  // namespace anyattn::portable

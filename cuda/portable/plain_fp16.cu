#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

core::KernelList plain_fp16() { return kPlainKernels<fp16>; }

}  // namespace anyattn::portable

#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

core::KernelList decoding_bf16() { return kDecodingKernels<bf16>; }

}  // namespace anyattn::portable

#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

core::KernelList decoding_fp16() { return kDecodingKernels<fp16>; }

}  // namespace anyattn::portable

#include "portable/decoding_table.cuh"
#include "portable/kernels.h"

namespace anyattn::portable {

constinit const core::KernelList decoding_fp16 = kDecodingKernels<fp16>;

}  // namespace anyattn::portable

#include "portable/decoding_table.cuh"
#include "portable/kernels.h"

namespace anyattn::portable {

constinit const core::KernelList decoding_bf16 = kDecodingKernels<bf16>;

}  // namespace anyattn::portable

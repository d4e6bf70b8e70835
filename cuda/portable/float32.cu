#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

constinit const core::KernelList float32 = kFloat32Kernels<float>;

}  // namespace anyattn::portable

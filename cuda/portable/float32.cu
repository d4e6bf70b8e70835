#include "portable/kernels.h"
#include "portable/table.cuh"

namespace anyattn::portable {

core::KernelList float32() { return kFloat32Kernels<float>; }

}  // namespace anyattn::portable

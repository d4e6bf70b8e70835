#include "hopper/forward_table.cuh"
#include "hopper/kernels.h"

namespace anyattn::hopper {

constinit const core::KernelList forward_float8 = kFloat8Kernels<fp8>;

}  // namespace anyattn::hopper

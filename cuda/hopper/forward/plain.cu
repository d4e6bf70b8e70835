#include "hopper/forward/kernels.h"
#include "hopper/forward/table.cuh"

namespace anyattn::hopper {

core::KernelList forward_plain() {
  static constexpr auto kRows = core::concatenated(kForwardKernels<bf16>, kForwardKernels<fp16>);
  return kRows;
}

core::KernelList forward_float8() { return kFloat8Kernels<fp8>; }

}  // namespace anyattn::hopper

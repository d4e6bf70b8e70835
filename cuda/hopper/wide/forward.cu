#include "hopper/wide/forward_table.cuh"
#include "hopper/wide/kernels.h"

namespace anyattn::hopper {

core::KernelList wide_forward() {
  static constexpr auto kRows = core::concatenated(kWideKernels<bf16>, kWideKernels<fp16>);
  return kRows;
}

core::KernelList wide_sparse_forward() {
  static constexpr auto kRows =
      core::concatenated(kWideSparseKernels<bf16>, kWideSparseKernels<fp16>);
  return kRows;
}

}  // namespace anyattn::hopper

#include "portable/sparse/kernels.h"
#include "portable/sparse/table.cuh"

namespace anyattn::portable {

core::KernelList sparse_backward_kernels() {
  static constexpr auto kRows =
      core::concatenated(kSparseBackwardKernels<bf16>, kSparseBackwardKernels<fp16>);
  return kRows;
}

core::KernelList sparse_backward_float32() {
  static constexpr core::Kernel kRows[] = {kAnySparseBackward<float>};
  return kRows;
}

}  // namespace anyattn::portable

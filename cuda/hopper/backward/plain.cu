#include "hopper/backward/kernels.h"
#include "hopper/backward/sparse.cuh"
#include "hopper/backward/table.cuh"

namespace anyattn::hopper {

core::KernelList backward_plain() {
  static constexpr auto kRows = core::concatenated(kBackwardKernels<bf16>, kBackwardKernels<fp16>);
  return kRows;
}

core::KernelList backward_sparse() {
  static constexpr core::Kernel kRows[] = {sparse_backward<bf16>(), sparse_backward<fp16>()};
  return kRows;
}

}  // namespace anyattn::hopper

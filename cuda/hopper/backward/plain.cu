#include "hopper/backward/kernels.h"
#include "hopper/backward/sparse.cuh"
#include "hopper/backward/table.cuh"

namespace anyattn::hopper {

constexpr auto kFusedRows =
    core::concatenated(kFusedBackwardKernels<bf16>, kFusedBackwardKernels<fp16>);

core::KernelList backward_fused() { return kFusedRows; }

core::KernelList backward_ordered() {
  static constexpr auto kRows = in_order(kFusedRows);
  return kRows;
}

core::KernelList backward_split() {
  static constexpr auto kRows =
      core::concatenated(kSplitBackwardKernels<bf16>, kSplitBackwardKernels<fp16>);
  return kRows;
}

core::KernelList backward_sparse() {
  static constexpr core::Kernel kRows[] = {sparse_backward<bf16>(), sparse_backward<fp16>()};
  return kRows;
}

}  // namespace anyattn::hopper

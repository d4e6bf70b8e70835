#include "hopper/split_kv/kernels.h"
#include "hopper/split_kv/table.cuh"

namespace anyattn::hopper {

core::KernelList split_kv_kernels() {
  static constexpr auto kRows = core::concatenated(kSplitKvKernels<bf16>, kSplitKvKernels<fp16>);
  return kRows;
}

core::KernelList split_kv_float8() {
  static constexpr auto kRows =
      core::concatenated(kFloat8SplitKvKernels<bf16>, kFloat8SplitKvKernels<fp16>);
  return kRows;
}

core::KernelList sparse_forward() {
  static constexpr auto kRows = core::concatenated(kSparseKernels<bf16>, kSparseKernels<fp16>);
  return kRows;
}

}  // namespace anyattn::hopper

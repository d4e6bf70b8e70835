#include "hopper/split_kv/kernels.h"
#include "hopper/split_kv/table.cuh"

namespace anyattn::hopper {

core::KernelList sparse_forward() {
  static constexpr auto kRows = core::concatenated(kSparseKernels<bf16>, kSparseKernels<fp16>);
  return kRows;
}

}  // namespace anyattn::hopper

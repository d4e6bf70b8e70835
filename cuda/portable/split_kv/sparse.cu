#include "portable/split_kv/kernels.h"
#include "portable/split_kv/table.cuh"

namespace anyattn::portable {

core::KernelList sparse_forward() {
  static constexpr auto kRows = core::concatenated(kSparseKernels<bf16>, kSparseKernels<fp16>);
  return kRows;
}

}  // namespace anyattn::portable

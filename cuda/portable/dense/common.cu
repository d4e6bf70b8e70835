#include "portable/dense/kernels.h"
#include "portable/dense/table.cuh"

namespace anyattn::portable {

core::KernelList dense_short() {
  static constexpr auto kRows = core::concatenated(kShortKernels<bf16>, kShortKernels<fp16>);
  return kRows;
}

core::KernelList dense_common() {
  static constexpr auto kRows = core::concatenated(kCommonKernels<bf16>, kCommonKernels<fp16>);
  return kRows;
}

}  // namespace anyattn::portable

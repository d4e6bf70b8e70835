#include "hopper/backward/kernels.h"
#include "hopper/backward/sparse.cuh"

namespace anyattn::hopper {

core::KernelList backward_sparse() {
  static constexpr core::Kernel kRows[] = {sparse_backward<bf16>(), sparse_backward<fp16>()};
  return kRows;
}

}  // namespace anyattn::hopper

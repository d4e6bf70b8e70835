#include "portable/sparse/kernels.h"
#include "portable/sparse/table.cuh"

namespace anyattn::portable {

core::KernelList sparse_backward_float32() {
  static constexpr core::Kernel kRows[] = {kAnySparseBackward<float>};
  return kRows;
}

}  // namespace anyattn::portable

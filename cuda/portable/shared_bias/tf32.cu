#include "portable/shared_bias/kernels.h"
#include "portable/shared_bias/launch.cuh"

namespace anyattn::portable {

core::KernelList shared_bias_tf32() {
  using S = SharedBiasShape;
  static constexpr core::Kernel kRows[] = {
      shared_bias_forward<float, 32,
                          S{.sequences = 1, .m_tiles = 2, .block_n = 32, .ctas_per_sm = 3}>(),
      shared_bias_forward<float, 48,
                          S{.sequences = 1, .m_tiles = 2, .block_n = 32, .ctas_per_sm = 3}>(),
      shared_bias_forward<float, 64,
                          S{.sequences = 1, .m_tiles = 2, .block_n = 32, .ctas_per_sm = 2}>()};
  return kRows;
}

}  // namespace anyattn::portable

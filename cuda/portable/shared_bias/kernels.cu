#include "portable/shared_bias/kernels.h"
#include "portable/shared_bias/launch.cuh"

namespace anyattn::portable {
namespace {

using S = SharedBiasShape;

// The backward pass has a shape for dQ and dbias, and one for dK and dV.
// clang-format off
template <class T>
constexpr core::Kernel kKernels[] = {
    shared_bias_forward<T, 32, S{.sequences = 2, .m_tiles = 2, .block_n = 32, .ctas_per_sm = 3}>(),
    shared_bias_forward<T, 64, S{.sequences = 1, .m_tiles = 2, .block_n = 32, .ctas_per_sm = 3}>(),
    shared_bias_backward<T, 32,
        S{.sequences = 4, .m_tiles = 1, .block_n = 32, .ctas_per_sm = 2},
        S{.sequences = 1, .m_tiles = 2, .block_n = 32, .ctas_per_sm = 2}>(),
    shared_bias_backward<T, 64,
        S{.sequences = 2, .m_tiles = 1, .block_n = 32, .ctas_per_sm = 2},
        S{.sequences = 1, .m_tiles = 1, .block_n = 32, .ctas_per_sm = 3}>(),
};
// clang-format on

}  // namespace

core::KernelList shared_bias_kernels() {
  static constexpr auto kRows = core::concatenated(kKernels<bf16>, kKernels<fp16>);
  return kRows;
}

}  // namespace anyattn::portable

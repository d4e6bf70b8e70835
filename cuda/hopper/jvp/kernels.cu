#include "hopper/jvp/kernels.h"
#include "hopper/jvp/mainloop.cuh"

namespace anyattn::hopper {
namespace {

template <class Config>
constexpr core::Kernel row() {
  return support::jvp_row<Config>(table_row<Config>("hopper_jvp"));
}

template <class T>
constexpr core::Kernel kKernels[] = {row<Jvp<T, 64>>(), row<Jvp<T, 128>>()};

}  // namespace

core::KernelList jvp_kernels() {
  static constexpr auto kRows = core::concatenated(kKernels<bf16>, kKernels<fp16>);
  return kRows;
}

}  // namespace anyattn::hopper

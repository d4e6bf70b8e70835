#include <string_view>

#include "hopper/wide/backward.cuh"
#include "hopper/wide/kernels.h"

namespace anyattn::hopper {
namespace {

template <class... Configs>
constexpr core::Kernel in_pairs(std::string_view name) {
  core::Kernel row = backward_row<Configs...>(name);
  row.cluster = 2;
  return row;
}

template <class T>
constexpr core::Kernel kFusedKernels[] = {
    in_pairs<WideBackward<T, 256, 256, Gradients::kQKV>>("hopper_backward_wide_atomic")};

template <class T, int kDim>
constexpr core::Kernel split() {
  return in_pairs<WideBackward<T, kDim, 512, Gradients::kQ>,
                  WideBackward<T, kDim, 512, Gradients::kK>,
                  WideBackward<T, kDim, 512, Gradients::kV>>("hopper_backward_wide");
}

template <class T>
constexpr core::Kernel kSplitKernels[] = {split<T, 512>(), split<T, 576>()};

}  // namespace

core::KernelList wide_fused_backward() {
  static constexpr auto kRows = core::concatenated(kFusedKernels<bf16>, kFusedKernels<fp16>);
  return kRows;
}

core::KernelList wide_split_backward() {
  static constexpr auto kRows = core::concatenated(kSplitKernels<bf16>, kSplitKernels<fp16>);
  return kRows;
}

}  // namespace anyattn::hopper

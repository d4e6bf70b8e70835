// Hopper's kernels. Each list is a compile job of its own.
#pragma once

#include "core/kernel.h"

namespace anyattn::hopper {

extern const core::KernelList forward_bf16;
extern const core::KernelList forward_fp16;
extern const core::KernelList forward_float8;
extern const core::KernelList backward_bf16;
extern const core::KernelList backward_fp16;
extern const core::KernelList strips_bf16;
extern const core::KernelList strips_fp16;
extern const core::KernelList general_forward_bf16;
extern const core::KernelList general_forward_fp16;
extern const core::KernelList general_backward_bf16;
extern const core::KernelList general_backward_fp16;

}  // namespace anyattn::hopper

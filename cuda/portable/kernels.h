// The portable kernels. Each list is a compile job of its own, and its rows have no target.
// They are functions, since HIP would copy a constant to the GPU, with its pointers to host code.
#pragma once

#include "core/kernel.h"

namespace anyattn::portable {

core::KernelList plain_bf16();
core::KernelList plain_fp16();
core::KernelList general_bf16();
core::KernelList general_fp16();

// These also serve Hopper.
core::KernelList decoding_bf16();
core::KernelList decoding_fp16();
core::KernelList common_bf16();
core::KernelList common_fp16();
core::KernelList float32();

}  // namespace anyattn::portable

// The portable kernels. Each list is a compile job of its own, and its rows have no target.
#pragma once

#include "core/kernel.h"

namespace anyattn::portable {

extern const core::KernelList plain_bf16;
extern const core::KernelList plain_fp16;
extern const core::KernelList general_bf16;
extern const core::KernelList general_fp16;

// These also serve Hopper.
extern const core::KernelList decoding_bf16;
extern const core::KernelList decoding_fp16;
extern const core::KernelList common_bf16;
extern const core::KernelList common_fp16;
extern const core::KernelList float32;

}  // namespace anyattn::portable

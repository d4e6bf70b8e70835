// Hopper's split-KV kernels. Each list is a compile job of its own.
#pragma once

#include "core/plan/kernel.h"

namespace anyattn::hopper {

core::KernelList split_kv_kernels();
core::KernelList split_kv_float8();
core::KernelList sparse_forward();

}  // namespace anyattn::hopper

// The portable split-KV kernels. Each list is a compile job of its own, and Hopper uses all but the
// second.
#pragma once

#include "core/plan/kernel.h"

namespace anyattn::portable {

core::KernelList split_kv_decoding();  ///< Tiles of 16 rows
core::KernelList split_kv_prefill();   ///< Larger ones
core::KernelList split_kv_float32();
core::KernelList sparse_forward();  ///< Tiles of 16 rows, for `indices`

}  // namespace anyattn::portable

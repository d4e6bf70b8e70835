// What a table of portable kernels is written in.
//
// Rows go best first, and listing one builds its kernels. Each type ends with rows that take any
// call in 64 KiB.
#pragma once

#include "core/plan/kernel.h"
#include "portable/config.cuh"

namespace anyattn::portable {

using enum Buffering;
using enum Scoring;
using S = Shape;

inline constexpr int kWidestKeys = core::kWidestGpuKeys;

}  // namespace anyattn::portable

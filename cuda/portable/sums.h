// The steps before and after a kernel that adds dq up in `dq_sums`. The device must be current.
#pragma once

#include "core/kernel.h"

namespace anyattn::portable {

void clear_dq_sums(const core::Launch& launch);

/// Writes dq: the sums, scaled and rounded.
void finish_dq(const core::Launch& launch);

}  // namespace anyattn::portable

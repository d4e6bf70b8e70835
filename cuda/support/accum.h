// The steps around a kernel that adds to `dq_accum` or `dbias_accum`. The device must be current.
#pragma once

#include "attention/accum_order.h"
#include "core/problem/launch.h"

namespace anyattn::support {

void clear_dq_accum(const core::Launch& launch);

/// Writes dq: the sums, scaled and rounded.
void finish_dq(const core::Launch& launch, attention::AccumOrder order);

/// Writes dbias: the `parts` sums of each head, added up and rounded.
void finish_dbias(const core::Launch& launch, int64_t parts, attention::AccumOrder order);

}  // namespace anyattn::support

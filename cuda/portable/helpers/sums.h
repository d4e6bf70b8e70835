// The steps around a kernel that adds to `dq_sums` or `dbias_sums`. The device must be current.
#pragma once

#include "attention/sum_order.h"
#include "core/kernel.h"

namespace anyattn::portable {

void clear_dq_sums(const core::Launch& launch);

/// Writes dq: the sums, scaled and rounded.
void finish_dq(const core::Launch& launch, attention::SumOrder order);

/// Writes dbias: the sums' parts, added up and rounded.
void finish_dbias(const core::Launch& launch);

}  // namespace anyattn::portable

// The one place where a call is checked, for every caller.
#pragma once

#include "anyattn/attention.h"
#include "core/workload.h"

namespace anyattn::core {

/// Checks the inputs and options only.
OutputLayouts output_layouts(const Forward& call);

/// Checks everything but that the tensors have memory.
Workload validate(const Forward& call);

/// Checks that the tensors of a valid call have memory.
void require_memory(const Forward& call);

}  // namespace anyattn::core

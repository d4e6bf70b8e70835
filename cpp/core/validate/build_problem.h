// The one place where a call is checked, for every caller.
#pragma once

#include "anyattn/attention.h"
#include "core/validate/workload.h"

namespace anyattn::core {

/// Checks the inputs and options only.
OutputLayouts output_layouts(const Forward& call);
GradientLayouts output_layouts(const Backward& call);
OutputLayouts output_layouts(const Jvp& call);

/// Checks all that does not need the tensors' memory.
Workload validate(const Forward& call);
Workload validate(const Backward& call);
Workload validate(const Jvp& call);

}  // namespace anyattn::core

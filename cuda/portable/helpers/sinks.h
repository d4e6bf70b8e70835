// The sinks' gradient.
#pragma once

#include "core/kernel.h"

namespace anyattn::portable {

/// If it is asked for. The statistics must have been computed, and the device be current.
void compute_dsinks(const core::Launch& launch);

}  // namespace anyattn::portable

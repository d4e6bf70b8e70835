// The start of `return_max`. See attention/row_max.cuh.
#pragma once

#include "core/problem/launch.h"

namespace anyattn::support {

/// Sets it to -inf, if it is asked for. The device must be current.
void clear_row_max(const core::Launch& launch);

}  // namespace anyattn::support

// Reading `mask` and `key_range` once, into the forms that attention/survey.cuh describes.
#pragma once

#include "core/kernel.h"

namespace anyattn::portable {

/// Does nothing for a call that has neither. The device must be current.
void survey_masks(const core::Launch& launch);

}  // namespace anyattn::portable

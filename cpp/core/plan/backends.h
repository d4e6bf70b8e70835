// What the core needs from the back ends that were built. cpp/backends.cpp, the only file that
// names them, defines these.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/plan/device.h"
#include "core/plan/kernel.h"
#include "core/problem/backend_ops.h"

namespace anyattn::core {

/// Every kernel of this build, best first.
std::span<const Kernel> kernel_table();

/// Throws UnsupportedError for a kind of device that this build does not know.
Device find_device(DLDevice device);

/// Takes `sm_margin`, or else ANYATTN_SM_MARGIN, from a GPU's processors.
void leave_margin(Device& device, std::optional<int64_t> sm_margin);

bool has_kernels_for(const Device& device);

/// The same as find_device, for an operation that has no plan. Throws unless it has kernels.
Device find_supported_device(DLDevice device);

const BackendOps& backend_ops(Platform platform);

std::vector<DLDevice> present_devices();

}  // namespace anyattn::core

// Choosing a kernel and its schedule. A pure function, so any card's choices can be tested
// without the card.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>

#include "core/device.h"
#include "core/kernel.h"
#include "core/workload.h"

namespace anyattn::core {

/// Where the workspace holds a readable copy of an input.
struct Staging {
  size_t offset = 0;
  Strides strides;
  Extents extents;  ///< 1 where the input is broadcast, which it stays
};

struct Decision {
  const Kernel* kernel = nullptr;
  Schedule schedule;
  std::array<std::optional<Staging>, kRowInputs.size()> staging;
  size_t workspace_bytes = 0;
};

/// `table` is sorted best first. Throws UnsupportedError, with the reason, if no kernel fits.
Decision decide(const Workload& workload, const Device& device, std::span<const Kernel> table);

/// Whether `kernel` can read an input where it lies, in every launch.
bool reads_in_place(const Kernel& kernel, const Workload& workload, const RowInput& input);

}  // namespace anyattn::core

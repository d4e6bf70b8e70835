// The CPU back end's threads. They outlive a call, since starting one costs more than a small
// call takes, and they survive fork(), which OpenMP's do not.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/kernel.h"

namespace anyattn::cpu {

/// Independent pieces of work. Each is given memory that is its thread's own, aligned to 64 bytes
/// and holding whatever an earlier task left.
struct Tasks {
  int64_t count;
  size_t scratch_bytes;
  void (*run)(const core::Launch& launch, int64_t index, std::byte* scratch);
};

/// Runs the tasks in order of index, on the calling thread and as many helpers as the launch
/// allows, which take on the caller's affinity. Any number of threads may call at once.
void run_tasks(const core::Launch& launch, const Tasks& tasks);

}  // namespace anyattn::cpu

// The CPU back end's threads. They outlive a call, since starting one costs more than a small
// call takes, and they survive fork(), which OpenMP's do not.
#pragma once

#include <cstdint>
#include <functional>

#include "anyattn/attention.h"

namespace anyattn::cpu {

/// Runs task(0), task(1), ... on up to `threads` threads: the caller, and helpers that take on its
/// affinity and floating-point mode. Any number of threads may call at once.
///
/// The caller polls `context.cancel`, and never within a task, whose thread's state a callback
/// could disturb. So it leaves tasks that `are_long` to the helpers.
void parallel_for(int64_t count, int threads, const Context& context,
                  const std::function<void(int64_t)>& task, bool are_long = false);

/// Whether the running task's call has failed or been cancelled, so that it may return at once.
bool is_abandoned();

}  // namespace anyattn::cpu

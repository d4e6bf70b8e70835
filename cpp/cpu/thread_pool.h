// The CPU back end's threads. They outlive a call, since starting one costs more than a small
// call takes, and they survive fork(), which OpenMP's do not.
#pragma once

#include <cstdint>
#include <functional>

#include "anyattn/attention.h"

namespace anyattn::cpu {

/// Runs task(0), task(1), ... on the calling thread and up to `threads - 1` helpers, which take on
/// the caller's affinity. Any number of threads may call at once.
void parallel_for(int64_t count, int threads, const Context& context,
                  const std::function<void(int64_t)>& task);

}  // namespace anyattn::cpu

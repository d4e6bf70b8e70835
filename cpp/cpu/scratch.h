// Memory that each thread keeps from task to task.
#pragma once

#include <cstddef>

namespace anyattn::cpu {

/// The calling thread's own, aligned to 64 bytes. It holds whatever its last use left.
std::byte* thread_scratch(size_t bytes);

/// A thread keeps what a tile needs, but not a long sequence's gradients.
void trim_thread_scratch();

}  // namespace anyattn::cpu

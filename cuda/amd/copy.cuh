// Copies from global memory to LDS. See ptx/copy.cuh for the meanings.
//
// They pass through registers, so they have landed when they return. It is other CTAs on the
// compute unit that hide the wait.
#pragma once

#include <cstdint>

#include "amd/dialect.cuh"

namespace anyattn::amd {

/// Reading this where there is nothing spares a branch, so a tile's loads are in flight together.
inline __device__ uint4 zeros;

ANYATTN_DEVICE void copy_16(uint32_t to, const void* from, bool exists) {
  copy_to_shared(to, exists ? from : &zeros);
}

ANYATTN_DEVICE void commit_copies() {}
template <int kLater>
ANYATTN_DEVICE void wait_for_committed() {}

ANYATTN_DEVICE void store_word(uint32_t address, uint32_t word) {
  shared_at<uint32_t>(address) = word;
}

ANYATTN_DEVICE void prefetch_into_l2(const void*) {}

}  // namespace anyattn::amd

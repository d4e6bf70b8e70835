// The tensor memory accelerator: asynchronous copies of boxes between global and shared memory.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/ptx>

#include "ptx/matrix.cuh"
#include "ptx/mbarrier.cuh"

namespace anyattn::ptx {

/// CUDA 12's headers can only load to a cluster's shared memory, of which a CTA's is part.
#if __CUDACC_VER_MAJOR__ >= 13
using OwnShared = cuda::ptx::space_shared_t;
#else
using OwnShared = cuda::ptx::space_cluster_t;
#endif

/// Starts copying the box that starts at `at` (innermost axis first) to `to`. Call from one thread.
/// `landed` is credited with the whole box; any part outside the tensor arrives as zeros.
template <int kAxes>
ANYATTN_DEVICE void tma_load(void* to, const CUtensorMap& tensor, const int32_t (&at)[kAxes],
                             Mbarrier& landed) {
  cuda::ptx::cp_async_bulk_tensor(OwnShared{}, cuda::ptx::space_global, to, &tensor, at,
                                  &landed.word);
}

/// The same for a run of memory. It starts and ends on multiples of 16 bytes.
ANYATTN_DEVICE void tma_load(void* to, const void* from, uint32_t bytes, Mbarrier& landed) {
  cuda::ptx::cp_async_bulk(OwnShared{}, cuda::ptx::space_global, to, from, bytes, &landed.word);
}

/// Starts copying a box out. Call from one thread. Any part outside the tensor is dropped.
template <int kAxes>
ANYATTN_DEVICE void tma_store(const CUtensorMap& tensor, const int32_t (&at)[kAxes],
                              const void* from) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, &tensor, at,
                                  from);
  cuda::ptx::cp_async_bulk_commit_group();
}

/// The same for a run of memory.
ANYATTN_DEVICE void tma_store(void* to, const void* from, uint32_t bytes) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared, to, from, bytes);
  cuda::ptx::cp_async_bulk_commit_group();
}

/// Starts adding `bytes` of floats to global memory, atomically. It counts as a store.
ANYATTN_DEVICE void tma_add_floats(void* to, const void* from, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(shared_address(from)), "r"(bytes)
      : "memory");
  cuda::ptx::cp_async_bulk_commit_group();
}

/// Returns once all but the latest `kPending` of this thread's stores have read their source.
template <int kPending = 0>
ANYATTN_DEVICE void wait_for_tma_stores() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kPending>{});
}

/// Returns once they have all been written too, so that no later one can overtake them.
ANYATTN_DEVICE void complete_tma_stores() {
  cuda::ptx::cp_async_bulk_wait_group(cuda::ptx::n32_t<0>{});
}

ANYATTN_DEVICE void prefetch(const CUtensorMap& tensor) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&tensor) : "memory");
}

}  // namespace anyattn::ptx

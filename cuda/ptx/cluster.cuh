// Clusters: CTAs that run at the same time, and can reach one another's shared memory. A kernel
// that is launched without any has clusters of one.
#pragma once

#include <cstdint>

#include "ptx/mbarrier.cuh"

namespace anyattn::ptx {

ANYATTN_DEVICE uint32_t cluster_size() { return cuda::ptx::get_sreg_cluster_nctarank(); }
ANYATTN_DEVICE uint32_t cluster_rank() { return cuda::ptx::get_sreg_cluster_ctarank(); }
ANYATTN_DEVICE uint32_t cluster_index() { return cuda::ptx::get_sreg_clusterid_x(); }
ANYATTN_DEVICE uint32_t cluster_count() { return cuda::ptx::get_sreg_nclusterid_x(); }

/// Like __syncthreads, for all the cluster's threads that have not exited.
ANYATTN_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// The same, but it orders no stores, and so does not wait for any.
ANYATTN_DEVICE void cluster_meet() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

/// The address of another CTA's copy of something in shared memory.
ANYATTN_DEVICE uint32_t address_in(uint32_t rank, const void* pointer) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

ANYATTN_DEVICE void arrive_in(uint32_t rank, Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, &barrier))
               : "memory");
}

/// Starts storing a word in another CTA, and credits its copy of `landed` with four bytes.
ANYATTN_DEVICE void send_word(uint32_t rank, uint32_t& to, uint32_t word, Mbarrier& landed) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                   address_in(rank, &to)),
               "r"(word), "r"(address_in(rank, &landed))
               : "memory");
}

/// Starts copying some of this CTA's shared memory to the same place in another, whose copy of
/// `landed` is credited. It starts and ends on multiples of 16 bytes.
ANYATTN_DEVICE void send_bytes(uint32_t rank, const void* from, uint32_t bytes, Mbarrier& landed) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, "
      "[%3];" ::"r"(address_in(rank, from)),
      "r"(shared_address(from)), "r"(bytes), "r"(address_in(rank, &landed))
      : "memory");
}

}  // namespace anyattn::ptx

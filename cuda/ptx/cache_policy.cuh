// Loads that tell L2 whether anything will read their data again.
#pragma once

#include <cstdint>

#include "ptx/tma.cuh"

namespace anyattn::ptx {

ANYATTN_DEVICE uint64_t cache_policy(bool read_once) {
  uint64_t once, usual;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
  return read_once ? once : usual;
}

ANYATTN_DEVICE void tma_load(void* to, const CUtensorMap& tensor, const int32_t (&at)[4],
                             Mbarrier& landed, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
      "l"(&tensor), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
      "r"(shared_address(&landed.word)), "l"(policy)
      : "memory");
}

/// The same, to the same place in both CTAs of a cluster, whose own `landed` are credited.
ANYATTN_DEVICE void tma_load_to_pair(void* to, const CUtensorMap& tensor, const int32_t (&at)[4],
                                     Mbarrier& landed, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(
          shared_address(to)),
      "l"(&tensor), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]),
      "r"(shared_address(&landed.word)), "h"(uint16_t{0b11}), "l"(policy)
      : "memory");
}

}  // namespace anyattn::ptx

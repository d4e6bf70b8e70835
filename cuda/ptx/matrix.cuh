// Moving 16 x 16 blocks of 16-bit elements between shared memory and a warp's registers.
//
// Lane l passes the address of row l % 16, columns 8 * (l / 16) onwards. The four registers are in
// the layout of a matrix product's left operand.
#pragma once

#include <cstdint>

#include "ptx/warp.cuh"

namespace anyattn::ptx {

ANYATTN_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

ANYATTN_DEVICE void load_matrix(uint32_t* block, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(block[0]), "=r"(block[1]), "=r"(block[2]), "=r"(block[3])
               : "r"(address)
               : "memory");
}

/// Transposes each 8 x 8 quarter. Lanes 8 * i to 8 * i + 7 pass the rows of register i's.
ANYATTN_DEVICE void load_matrix_transposed(uint32_t* block, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(block[0]), "=r"(block[1]), "=r"(block[2]), "=r"(block[3])
               : "r"(address)
               : "memory");
}

ANYATTN_DEVICE void store_matrix(uint32_t address, const uint32_t* block) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(address), "r"(block[0]), "r"(block[1]), "r"(block[2]), "r"(block[3])
               : "memory");
}

}  // namespace anyattn::ptx

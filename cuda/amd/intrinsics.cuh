// All that the AMD kernels ask of the hardware, and of the compiler.
//
// tests/emulator has a file of this name that does the same on the host. Nothing else is replaced
// there, so whatever can be written in terms of these belongs in another file.
#pragma once

#include <hip/hip_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#define ANYATTN_DEVICE __attribute__((device, always_inline)) inline

// The second bound counts waves on each of a compute unit's four SIMDs, so for CTAs of four waves
// it means what it does in CUDA.
#undef __launch_bounds__
#define __launch_bounds__(threads, ...)                  \
  __attribute__((amdgpu_flat_work_group_size(1, threads) \
                     __VA_OPT__(, amdgpu_waves_per_eu(__VA_ARGS__))))

namespace anyattn::amd {

struct Index {
  uint32_t x, y;
};

ANYATTN_DEVICE Index thread_index() { return {__builtin_amdgcn_workitem_id_x(), 0}; }
ANYATTN_DEVICE Index block_size() { return {__builtin_amdgcn_workgroup_size_x(), 1}; }
ANYATTN_DEVICE Index block_index() {
  return {__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workgroup_id_y()};
}
ANYATTN_DEVICE Index grid_size() {
  return {__builtin_amdgcn_grid_size_x() / block_size().x, __builtin_amdgcn_grid_size_y()};
}

/// What hipLaunchKernel takes.
template <auto kKernel>
const void* handle_of() {
  return reinterpret_cast<const void*>(kKernel);
}

/// The word of a lane that has not left the kernel.
ANYATTN_DEVICE uint32_t read_lane(uint32_t word, int lane) {
  return __builtin_amdgcn_ds_bpermute(4 * lane, static_cast<int>(word));
}
ANYATTN_DEVICE int read_first_lane(int value) { return __builtin_amdgcn_readfirstlane(value); }
ANYATTN_DEVICE uint64_t ballot(bool holds) { return __builtin_amdgcn_ballot_w64(holds); }

ANYATTN_DEVICE void sync_wave() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
ANYATTN_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

/// The LDS that the launch asked for.
ANYATTN_DEVICE std::byte* shared_memory() {
  extern __shared__ __attribute__((aligned(128))) std::byte memory[];
  return memory;
}
ANYATTN_DEVICE uint32_t shared_address(const void* pointer) {
  return reinterpret_cast<uintptr_t>((const __attribute__((address_space(3))) void*)pointer);
}
template <class T>
ANYATTN_DEVICE T& shared_at(uint32_t address) {
  return *(T*)reinterpret_cast<__attribute__((address_space(3))) void*>(uintptr_t{address});
}

/// Spares a load the test for LDS, and lets it pass stores to LDS.
template <class T>
ANYATTN_DEVICE T* in_global(T* pointer) {
#ifdef __HIP_DEVICE_COMPILE__
  __builtin_assume(!__builtin_amdgcn_is_shared(pointer) & !__builtin_amdgcn_is_private(pointer));
#endif
  return pointer;
}

/// 16 bytes. Both address spaces are spelt out, or each load would wait for the store before it.
ANYATTN_DEVICE void copy_to_shared(uint32_t to, const void* from) {
  using Vector = uint32_t __attribute__((ext_vector_type(4)));
  *reinterpret_cast<__attribute__((address_space(3))) Vector*>(uintptr_t{to}) =
      *(__attribute__((address_space(1))) const Vector*)from;
}

// gfx90a's own float addition is lost on fine-grained memory, so there the compiler makes a loop.
template <class T>
ANYATTN_DEVICE T atomic_add(T* to, T x) {
  return __hip_atomic_fetch_add(to, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
template <class T>
ANYATTN_DEVICE T atomic_max(T* to, T x) {
  return __hip_atomic_fetch_max(to, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
template <class T>
ANYATTN_DEVICE T atomic_min(T* to, T x) {
  return __hip_atomic_fetch_min(to, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
template <class T>
ANYATTN_DEVICE T atomic_or(T* to, T x) {
  return __hip_atomic_fetch_or(to, x, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

// To 1 ulp, in one instruction. Subnormal arguments and results count as 0.
ANYATTN_DEVICE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
ANYATTN_DEVICE float log2(float x) { return __builtin_amdgcn_logf(x); }
ANYATTN_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

template <class T>
using Four = T __attribute__((ext_vector_type(4)));

// A wave's product d = a b + c, where d is 16 x 16. With K the terms that a lane holds, 4 or 1:
//
//   a[i][k]  is term k % K of lane 16 (k / K) + i
//   b[k][j]  is term k % K of lane 16 (k / K) + j
//   d[i][j]  is element i % 4 of lane 16 (i / 4) + j

ANYATTN_DEVICE Four<float> mfma_fp16(Four<_Float16> a, Four<_Float16> b, Four<float> c) {
  return __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, 0, 0, 0);
}
ANYATTN_DEVICE Four<float> mfma_bf16(Four<int16_t> a, Four<int16_t> b, Four<float> c) {
  return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, 0, 0, 0);
}
ANYATTN_DEVICE Four<float> mfma_float(float a, float b, Four<float> c) {
  return __builtin_amdgcn_mfma_f32_16x16x4f32(a, b, c, 0, 0, 0);
}

/// Whether the first two read subnormal terms as 0.
ANYATTN_DEVICE bool mfma_flushes_subnormals() {
#ifdef __gfx90a__
  return true;
#else
  return false;
#endif
}

}  // namespace anyattn::amd

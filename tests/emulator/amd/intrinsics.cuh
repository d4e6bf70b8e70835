// Takes the place of cuda/amd/intrinsics.cuh, so that the same kernels run on the host.
#pragma once

#include <hip/hip_runtime_api.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "waves.h"

#define ANYATTN_DEVICE __attribute__((always_inline)) inline

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one at a time

namespace anyattn::amd {

using emulator::ballot, emulator::read_first_lane, emulator::read_lane;
using emulator::Four, emulator::mfma_bf16, emulator::mfma_float, emulator::mfma_fp16;
using emulator::Index, emulator::sync_block, emulator::sync_wave;

ANYATTN_DEVICE Index thread_index() { return emulator::place.thread; }
ANYATTN_DEVICE Index block_size() { return emulator::place.block_size; }
ANYATTN_DEVICE Index block_index() { return emulator::place.block; }
ANYATTN_DEVICE Index grid_size() { return emulator::place.grid_size; }

template <class... Parameters>
void unpack_and_call(void (*kernel)(Parameters...), void** arguments) {
  [&]<size_t... kEach>(std::index_sequence<kEach...>) {
    kernel(*static_cast<const Parameters*>(arguments[kEach])...);
  }(std::index_sequence_for<Parameters...>());
}

template <auto kKernel>
const void* handle_of() {
  const emulator::Kernel kernel = [](void** arguments) { unpack_and_call(kKernel, arguments); };
  return reinterpret_cast<const void*>(kernel);
}

ANYATTN_DEVICE std::byte* shared_memory() { return emulator::place.shared_memory; }
ANYATTN_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<const std::byte*>(pointer) - shared_memory();
}
template <class T>
ANYATTN_DEVICE T& shared_at(uint32_t address) {
  return *reinterpret_cast<T*>(shared_memory() + address);
}

template <class T>
ANYATTN_DEVICE T* in_global(T* pointer) {
  return pointer;
}

ANYATTN_DEVICE void copy_to_shared(uint32_t to, const void* from) {
  struct alignas(16) Vector {
    uint32_t words[4];
  };
  shared_at<Vector>(to) = *static_cast<const Vector*>(from);
}

template <class T>
ANYATTN_DEVICE T atomic_add(T* to, T x) {
  return std::exchange(*to, *to + x);
}
template <class T>
ANYATTN_DEVICE T atomic_max(T* to, T x) {
  return std::exchange(*to, std::max(*to, x));
}
template <class T>
ANYATTN_DEVICE T atomic_min(T* to, T x) {
  return std::exchange(*to, std::min(*to, x));
}
template <class T>
ANYATTN_DEVICE T atomic_or(T* to, T x) {
  return std::exchange(*to, *to | x);
}

ANYATTN_DEVICE float flushed(float x) {
  return std::abs(x) < 0x1p-126F ? std::copysign(0.F, x) : x;
}
ANYATTN_DEVICE float exp2(float x) { return flushed(std::exp2(x)); }
ANYATTN_DEVICE float log2(float x) { return std::log2(flushed(x)); }
ANYATTN_DEVICE float reciprocal(float x) { return flushed(1 / flushed(x)); }

ANYATTN_DEVICE bool mfma_flushes_subnormals() { return emulator::place.flushes_subnormals; }

}  // namespace anyattn::amd

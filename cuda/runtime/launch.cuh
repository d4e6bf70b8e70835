// Checked kernel launches.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

#include "runtime/checked.h"

namespace anyattn::runtime {

struct Grid {
  int device;  ///< Must be current
  void* stream;
  int blocks;
  int threads;
  size_t shared_bytes = 0;  ///< The same at every launch of a kernel
  int layers = 1;           ///< Copies of the grid, along y
};

template <auto kKernel, class... Arguments>
void launch(const Grid& grid, const Arguments&... arguments) {
  static std::atomic<uint64_t> prepared;  // a bit for each of the first 64 devices
  const uint64_t bit = grid.device < 64 ? uint64_t{1} << grid.device : 0;
  if (grid.shared_bytes > 0 && (prepared & bit) == 0) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)),
          "loading a kernel");
    prepared |= bit;
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks, grid.layers),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = static_cast<cudaStream_t>(grid.stream)};
  check(cudaLaunchKernelEx(&config, kKernel, arguments...), "launching a kernel");
}

}  // namespace anyattn::runtime

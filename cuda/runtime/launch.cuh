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
  /// Whether it may start while the stream's last kernel runs. It must await_earlier_kernels.
  bool early = false;
};

template <auto kKernel, class... Arguments>
void launch(const Grid& grid, const Arguments&... arguments) {
  static std::atomic<uint64_t> prepared, awaits;  // a bit for each of the first 64 devices
  const uint64_t bit = grid.device < 64 ? uint64_t{1} << grid.device : 0;
  if ((grid.shared_bytes > 0 || grid.early) && (prepared & bit) == 0) {
    cudaFuncAttributes code;
    check(cudaFuncGetAttributes(&code, kKernel), "loading a kernel");
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)),
          "loading a kernel");
    if (code.ptxVersion >= 90) awaits |= bit;  // older code lacks the instruction, on any card
    prepared |= bit;
  }
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks, grid.layers),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = static_cast<cudaStream_t>(grid.stream),
                                  .attrs = &overlap,
                                  .numAttrs = grid.early && (awaits & bit) != 0 ? 1U : 0U};
  check(cudaLaunchKernelEx(&config, kKernel, arguments...), "launching a kernel");
}

}  // namespace anyattn::runtime

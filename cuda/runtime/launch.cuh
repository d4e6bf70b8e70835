// Checked kernel launches.
#pragma once

#include <atomic>
#include <cstdint>
#include <type_traits>

#include "runtime/checked.h"
#include "tile/isa.cuh"

namespace anyattn::runtime {

struct Grid {
  int device;  ///< Must be current
  void* stream;
  int ctas;
  int threads;
  size_t shared_bytes = 0;  ///< The same at every launch of a kernel
  int layers = 1;           ///< Copies of the grid, along y
  /// Whether it may start while the stream's last kernel runs. It must await_earlier_kernels.
  bool early = false;
  int cluster = 1;  ///< In CTAs. Only Hopper's kernels may have more.
};

#ifdef ANYATTN_WITH_HIP
template <auto kKernel, class... Arguments>
void launch(const Grid& grid, const Arguments&... arguments) {
  static_assert(std::is_same_v<decltype(kKernel), void (*)(Arguments...)>, "none is converted");
  void* addresses[] = {const_cast<Arguments*>(&arguments)...};
  check(hipLaunchKernel(amd::handle_of<kKernel>(), dim3(grid.ctas, grid.layers), dim3(grid.threads),
                        addresses, grid.shared_bytes, static_cast<Stream>(grid.stream)),
        "launching a kernel");
}
#else
template <auto kKernel, class... Arguments>
void launch(const Grid& grid, const Arguments&... arguments) {
  static std::atomic<uint64_t> prepared, awaits;  // a bit for each of the first 64 devices
  const uint64_t bit = grid.device < 64 ? uint64_t{1} << grid.device : 0;
  if ((grid.shared_bytes > 0 || grid.early) && (prepared & bit) == 0) {
    cudaFuncAttributes code;
    check(cudaFuncGetAttributes(&code, kKernel), "loading a kernel");
    cudaKernel_t in_every_context;
    check(cudaGetKernel(&in_every_context, kKernel), "loading a kernel");
    // The runtime has this call only from CUDA 12.8. It numbers its errors as the driver does.
    const auto set = driver_function<decltype(cuKernelSetAttribute)>("cuKernelSetAttribute");
    check(static_cast<cudaError_t>(set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                       static_cast<int>(grid.shared_bytes), in_every_context,
                                       grid.device)),
          "loading a kernel");
    if (code.ptxVersion >= 90) awaits |= bit;  // older code lacks the instruction, on any card
    prepared |= bit;
  }
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (grid.early && (awaits & bit) != 0) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.ctas, grid.layers),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = static_cast<Stream>(grid.stream),
                                  .attrs = attributes,
                                  .numAttrs = count};
  check(cudaLaunchKernelEx(&config, kKernel, arguments...), "launching a kernel");
}
#endif

}  // namespace anyattn::runtime

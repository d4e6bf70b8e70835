#include "runtime/device.h"

#include <vector>

#include "runtime/checked.h"

namespace anyattn::runtime {
namespace {

struct Survey {
  cudaError_t status = cudaSuccess;
  std::vector<core::Device> devices;
};

/// Made once, and never destroyed. It creates no context.
const Survey& survey() {
  static const auto* const result = [] {
    auto* found = new Survey;
    int count = 0;
    found->status = cudaGetDeviceCount(&count);
    for (int index = 0; found->status == cudaSuccess && index < count; ++index) {
      cudaDeviceProp facts{};
      found->status = cudaGetDeviceProperties(&facts, index);
      found->devices.push_back({.target = {core::Platform::kCuda, 10 * facts.major + facts.minor},
                                .name = facts.name,
                                .index = index,
                                .processors = facts.multiProcessorCount,
                                .shared_bytes = static_cast<int64_t>(facts.sharedMemPerBlockOptin),
                                .cache_bytes = facts.l2CacheSize});
    }
    return found;
  }();
  return *result;
}

}  // namespace

int device_count() {
  return survey().status == cudaSuccess ? static_cast<int>(survey().devices.size()) : 0;
}

const core::Device& device(int index) {
  core::require<UnsupportedError>(
      survey().status != cudaErrorInsufficientDriver, "the arrays are on cuda:", index,
      ", but the NVIDIA driver is missing, or too old for this build's CUDA ",
      CUDART_VERSION / 1000, ". Upgrade the driver, or rebuild with an older toolkit.");
  check(survey().status, "looking for GPUs");
  core::require(index >= 0 && index < device_count(), "the arrays are on cuda:", index,
                ", but this process sees ", device_count(), " GPUs.");
  return survey().devices[index];
}

}  // namespace anyattn::runtime

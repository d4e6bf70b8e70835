#include "runtime/device.h"

#include <cstdlib>
#include <string_view>
#include <vector>

#include "runtime/checked.h"

namespace anyattn::runtime {
namespace {

#ifdef ANYATTN_WITH_HIP
using Facts = hipDeviceProp_t;
constexpr std::string_view kPrefix = "rocm:";

/// From a name such as "gfx942:sramecc+:xnack-".
core::Target target_of(const Facts& facts) {
  return core::amd_target(static_cast<int>(std::strtol(facts.gcnArchName + 3, nullptr, 16)));
}
size_t shared_bytes_of(const Facts& facts) { return facts.sharedMemPerBlock; }
void check_driver(Status /*status*/, int /*index*/) {}  // HIP reports that it has no device
#else
using Facts = cudaDeviceProp;
constexpr std::string_view kPrefix = "cuda:";

core::Target target_of(const Facts& facts) {
  return {core::Platform::kCuda, 10 * facts.major + facts.minor};
}
size_t shared_bytes_of(const Facts& facts) { return facts.sharedMemPerBlockOptin; }
void check_driver(Status status, int index) {
  core::require<UnsupportedError>(
      status != cudaErrorInsufficientDriver, "the arrays are on cuda:", index,
      ", but the NVIDIA driver is missing, or too old for this build's CUDA ",
      CUDART_VERSION / 1000, ". Upgrade the driver, or rebuild with an older toolkit.");
}
#endif

struct Inventory {
  Status status = ANYATTN_GPU(Success);
  std::vector<core::Device> devices;

  [[nodiscard]] bool succeeded() const { return status == ANYATTN_GPU(Success); }
};

/// Made once, and never destroyed. It creates no context.
const Inventory& inventory() {
  static const auto* const result = [] {
    auto* found = new Inventory;
    int count = 0;
    found->status = ANYATTN_GPU(GetDeviceCount)(&count);
    for (int index = 0; found->succeeded() && index < count; ++index) {
      Facts facts{};
      found->status = ANYATTN_GPU(GetDeviceProperties)(&facts, index);
      found->devices.push_back({.target = target_of(facts),
                                .name = facts.name,
                                .index = index,
                                .processors = facts.multiProcessorCount,
                                .shared_bytes = static_cast<int64_t>(shared_bytes_of(facts)),
                                .cache_bytes = facts.l2CacheSize});
    }
    return found;
  }();
  return *result;
}

}  // namespace

#ifdef ANYATTN_WITH_HIP
OnDevice::OnDevice(int device) {
  check(hipGetDevice(&previous_), "finding the current device");
  switched_ = previous_ != device;
  if (switched_) check(hipSetDevice(device), "selecting the tensors' device");
}

OnDevice::~OnDevice() {
  if (switched_) static_cast<void>(hipSetDevice(previous_));
}
#else
namespace {

/// cudaSetDevice cannot restore a context. It takes the device's primary one, and creates that.
struct Contexts {
  decltype(&cuCtxGetCurrent) get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

const Contexts& contexts() {
  static const Contexts functions;
  return functions;
}

}  // namespace

OnDevice::OnDevice(int device) {
  int current = -1;
  if (contexts().get(&previous_) == CUDA_SUCCESS && previous_ != nullptr)
    check(cudaGetDevice(&current), "finding the current device");
  switched_ = current != device;
  if (switched_) check(cudaSetDevice(device), "selecting the tensors' device");
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has found the functions
OnDevice::~OnDevice() {
  if (switched_) contexts().set(previous_);
}
#endif

int device_count() {
  return inventory().succeeded() ? static_cast<int>(inventory().devices.size()) : 0;
}

const core::Device& device(int index) {
  check_driver(inventory().status, index);
  check(inventory().status, "looking for GPUs");
  core::require(index >= 0 && index < device_count(), "the arrays are on ", kPrefix, index,
                ", but this process sees ", device_count(), " GPUs.");
  return inventory().devices[index];
}

}  // namespace anyattn::runtime

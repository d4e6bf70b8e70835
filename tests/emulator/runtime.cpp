#include <hip/hip_runtime_api.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <new>

#include "waves.h"

namespace {

constexpr size_t kSharedBytes = 65536;
constexpr int kGfx90a = 1;
constexpr hipDeviceProp_t kDevices[] = {
    {"an emulated MI300X", "gfx942:sramecc+:xnack-", kSharedBytes, 304, 4 << 20},
    {"an emulated MI250X", "gfx90a:sramecc+:xnack-", kSharedBytes, 110, 8 << 20},
    {"an emulated MI355X", "gfx950:sramecc+:xnack-", 160 << 10, 256, 4 << 20}};
constexpr int kCount = std::size(kDevices);

thread_local int current = 0;

/// With EMULATOR_END_BLOCKS=n, a kernel that has LDS runs only its first n blocks and its last.
uint32_t end_blocks(size_t shared_bytes) {
  const char* setting = std::getenv("EMULATOR_END_BLOCKS");
  return setting != nullptr && shared_bytes > 0 ? std::strtoul(setting, nullptr, 10) : UINT32_MAX;
}

}  // namespace

hipError_t hipGetDeviceCount(int* count) { return *count = kCount, hipSuccess; }
hipError_t hipGetDevice(int* device) { return *device = current, hipSuccess; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* facts, int device) {
  if (device < 0 || device >= kCount) return hipErrorInvalidDevice;
  return *facts = kDevices[device], hipSuccess;
}

hipError_t hipSetDevice(int device) {
  if (device < 0 || device >= kCount) return hipErrorInvalidDevice;
  return current = device, hipSuccess;
}

hipError_t hipLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                           size_t shared_bytes, hipStream_t /*stream*/) {
  using namespace anyattn::emulator;
  const uint64_t threads = uint64_t{grid.x} * block.x;
  if (threads == 0 || threads > UINT32_MAX || grid.y == 0 || grid.y > UINT16_MAX ||
      block.x > 1024 || shared_bytes > kSharedBytes)
    return hipErrorInvalidConfiguration;

  static std::mutex one_at_a_time;
  const std::scoped_lock lock(one_at_a_time);
  // Exactly as large as was asked for, so that AddressSanitizer guards its end.
  constexpr std::align_val_t kAlignment{128};
  const auto release = [&](void* memory) { operator delete(memory, kAlignment); };
  const std::unique_ptr<void, decltype(release)> lds(operator new(shared_bytes, kAlignment),
                                                     release);
  const uint32_t ends = end_blocks(shared_bytes);
  for (uint32_t y = 0; y < grid.y; ++y) {
    for (uint32_t x = 0; x < grid.x; ++x) {
      if (x >= ends && grid.x - x > ends) continue;
      std::memset(lds.get(), 0xff, shared_bytes);  // NaN in every type
      place = {.block = {x, y},
               .block_size = {block.x, 1},
               .grid_size = {grid.x, grid.y},
               .shared_memory = static_cast<std::byte*>(lds.get()),
               .flushes_subnormals = current == kGfx90a};
      run_block(reinterpret_cast<Kernel>(const_cast<void*>(kernel)), arguments);
    }
  }
  return hipSuccess;
}

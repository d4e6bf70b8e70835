// Calling the CUDA runtime: errors become exceptions, and the caller's current device is restored.
#pragma once

#include <cuda_runtime_api.h>

#include "core/require.h"

namespace anyattn::runtime {

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  core::fail<DeviceError>("CUDA failed while ", doing, ": ", cudaGetErrorString(status), ".");
}

/// Makes a device current for a scope.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(cudaGetDevice(&previous_), "finding the current device");
    // Even if it is current already: this also gives a fresh thread the device's context.
    check(cudaSetDevice(device), "selecting the tensors' device");
  }
  ~OnDevice() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  int device_;
  int previous_ = 0;
};

}  // namespace anyattn::runtime

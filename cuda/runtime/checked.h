// Calling the GPU's runtime: errors become exceptions, and the caller's current device is restored.
#pragma once

#include "core/require.h"

// The two runtimes' names differ only in their prefix.
#ifdef ANYATTN_WITH_HIP
#include <hip/hip_runtime_api.h>
#define ANYATTN_GPU(name) hip##name
#define ANYATTN_GPU_RUNTIME "HIP"
#else
#include <cuda_runtime_api.h>
#define ANYATTN_GPU(name) cuda##name
#define ANYATTN_GPU_RUNTIME "CUDA"
#endif

namespace anyattn::runtime {

using Status = ANYATTN_GPU(Error_t);
using Stream = ANYATTN_GPU(Stream_t);

inline void check(Status status, const char* doing) {
  if (status == ANYATTN_GPU(Success)) return;
  static_cast<void>(ANYATTN_GPU(GetLastError)());  // or the next call would report it again
  core::fail<DeviceError>(ANYATTN_GPU_RUNTIME " failed while ", doing, ": ",
                          ANYATTN_GPU(GetErrorString)(status), ".");
}

/// Makes a device current for a scope.
class OnDevice {
 public:
  explicit OnDevice(int device) : device_(device) {
    check(ANYATTN_GPU(GetDevice)(&previous_), "finding the current device");
    // Even if it is current already: this also gives a fresh thread the device's context.
    check(ANYATTN_GPU(SetDevice)(device), "selecting the tensors' device");
  }
  ~OnDevice() {
    if (previous_ != device_) static_cast<void>(ANYATTN_GPU(SetDevice)(previous_));
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  int device_;
  int previous_ = 0;
};

}  // namespace anyattn::runtime

// As much of HIP's runtime as anyattn calls. Its devices are a gfx942, a gfx90a and a gfx950. Their
// memory is the host's, and work is done when its call returns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

// NOLINTBEGIN: these are HIP's declarations
enum hipError_t { hipSuccess, hipErrorInvalidConfiguration = 9, hipErrorInvalidDevice = 101 };
enum hipMemcpyKind { hipMemcpyDeviceToHost = 2, hipMemcpyDeviceToDevice };
enum hipStreamCaptureStatus { hipStreamCaptureStatusNone };
using hipStream_t = struct ihipStream_t*;

struct dim3 {
  uint32_t x, y;
  dim3(uint32_t x, uint32_t y = 1) : x(x), y(y) {}
};

struct hipDeviceProp_t {
  char name[256], gcnArchName[256];
  size_t sharedMemPerBlock;
  int multiProcessorCount, l2CacheSize;
};
// NOLINTEND

hipError_t hipGetDeviceCount(int* count);
hipError_t hipGetDeviceProperties(hipDeviceProp_t* facts, int device);
hipError_t hipGetDevice(int* device);
hipError_t hipSetDevice(int device);
hipError_t hipLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                           size_t shared_bytes, hipStream_t stream);

// Inline, since the Python extension calls some of these and the library exports none.
inline const char* hipGetErrorString(hipError_t error) {
  return error == hipErrorInvalidDevice ? "invalid device" : "invalid configuration";
}
inline hipError_t hipGetLastError() { return hipSuccess; }
inline hipError_t hipStreamSynchronize(hipStream_t /*stream*/) { return hipSuccess; }
inline hipError_t hipStreamIsCapturing(hipStream_t /*stream*/, hipStreamCaptureStatus* status) {
  return *status = hipStreamCaptureStatusNone, hipSuccess;
}
inline hipError_t hipMemsetAsync(void* to, int value, size_t bytes, hipStream_t /*stream*/) {
  if (bytes > 0) std::memset(to, value, bytes);
  return hipSuccess;
}
inline hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind /*kind*/,
                                 hipStream_t /*stream*/) {
  if (bytes > 0) std::memcpy(to, from, bytes);
  return hipSuccess;
}

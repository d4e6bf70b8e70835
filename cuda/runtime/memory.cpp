#include "runtime/memory.h"

#include "runtime/checked.h"

namespace anyattn::runtime {

void zero(void* memory, size_t bytes, int device, const Context& context) {
  const OnDevice current(device);
  check(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(context.stream)),
        "clearing the workspace");
}

void read(void* to, const void* from, size_t bytes, int device, const Context& context) {
  const OnDevice current(device);
  auto* stream = static_cast<cudaStream_t>(context.stream);
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &capture), "reading lengths back");
  core::require(capture == cudaStreamCaptureStatusNone,
                "ANYATTN_CHECK waits for the GPU, which a CUDA graph cannot capture. Unset it.");
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, stream), "reading lengths back");
  check(cudaStreamSynchronize(stream), "reading lengths back");
}

}  // namespace anyattn::runtime

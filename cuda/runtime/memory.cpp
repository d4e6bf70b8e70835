#include "runtime/memory.h"

#include "runtime/checked.h"

namespace anyattn::runtime {

void zero(void* memory, size_t bytes, int device, const Context& context) {
  const OnDevice current(device);
  check(ANYATTN_GPU(MemsetAsync)(memory, 0, bytes, static_cast<Stream>(context.stream)),
        "clearing the workspace");
}

void read(void* to, const void* from, size_t bytes, int device, const Context& context) {
  const OnDevice current(device);
  auto* stream = static_cast<Stream>(context.stream);
  auto capture = ANYATTN_GPU(StreamCaptureStatusNone);
  check(ANYATTN_GPU(StreamIsCapturing)(stream, &capture), "reading lengths back");
  core::require(capture == ANYATTN_GPU(StreamCaptureStatusNone),
                "ANYATTN_CHECK waits for the GPU, which a CUDA graph cannot capture. Unset it.");
  check(ANYATTN_GPU(MemcpyAsync)(to, from, bytes, ANYATTN_GPU(MemcpyDeviceToHost), stream),
        "reading lengths back");
  check(ANYATTN_GPU(StreamSynchronize)(stream), "reading lengths back");
}

}  // namespace anyattn::runtime

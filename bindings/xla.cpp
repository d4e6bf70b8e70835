#include "xla.h"

#include <xla/ffi/api/ffi.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <exception>
#include <memory>
#include <new>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "anyattn/anyattn.h"
#include "call.h"

#ifdef ANYATTN_WITH_CUDA
#include <cuda_runtime_api.h>
#elif defined(ANYATTN_WITH_HIP)
#include <hip/hip_runtime_api.h>
#endif

/// A call's attributes, sorted by name. Unlike ffi::Dictionary, this can list the names.
template <>
struct xla::ffi::AttrDecoding<const XLA_FFI_Attrs*> {
  using Type = const XLA_FFI_Attrs*;
  // NOLINTNEXTLINE(readability-identifier-naming)
  static std::optional<Type> Decode(XLA_FFI_AttrType /*type*/, void* all,
                                    DiagnosticEngine& /*errors*/) {
    return static_cast<Type>(all);
  }
};

namespace anyattn::bindings {
namespace {

namespace ffi = xla::ffi;
using Attributes = const XLA_FFI_Attrs*;

std::string_view text_of(const XLA_FFI_ByteSpan* span) { return {span->ptr, span->len}; }

DLDataType to_dlpack(ffi::DataType type) {
  const auto bits = static_cast<uint8_t>(8 * ffi::ByteWidth(type));
  if (type == ffi::BF16) return {kDLBfloat, bits, 1};
  if (type == ffi::F16 || type == ffi::F32 || type == ffi::F64) return {kDLFloat, bits, 1};
  if (type == ffi::S32 || type == ffi::S64) return {kDLInt, bits, 1};
  if (type == ffi::U32) return {kDLUInt, bits, 1};
  if (type == ffi::F8E4M3FN) return kFloat8;
  if (type == ffi::PRED) return {kDLBool, bits, 1};
  return {kDLOpaqueHandle, bits, 1};
}

/// One call's buffers, as DLTensors. Attribute "x_operand" or "x_result" says which one is x.
class Frame {
 public:
  Frame(DLDevice device, ffi::RemainingArgs operands, ffi::RemainingRets results,
        Attributes attributes)
      : device_(device),
        operands_(operands),
        results_(results),
        attributes_(attributes),
        names_(attributes->names, attributes->size),
        was_read_(names_.size()) {}

  template <class T>
  [[nodiscard]] std::optional<T> get(const std::string& name) const {
    const auto found = std::ranges::lower_bound(names_, std::string_view(name), {}, text_of);
    if (found == names_.end() || text_of(*found) != name) return std::nullopt;
    was_read_[found - names_.begin()] = true;
    return value_of(attributes_.get<T>(name));
  }

  void refuse_unread() const {
    for (size_t i = 0; i < names_.size(); ++i) {
      if (!was_read_[i]) refuse_unknown(text_of(names_[i]));
    }
  }

  /// Null if the call has no such buffer.
  DLTensor* tensor(const std::string& name) {
    if (const auto index = get<int64_t>(name + "_operand")) {
      return wrap(name, value_of(operands_.get<ffi::AnyBuffer>(*index)));
    }
    if (const auto index = get<int64_t>(name + "_result")) {
      return wrap(name, *value_of(results_.get<ffi::AnyBuffer>(*index)));
    }
    return nullptr;
  }

  /// A cache is a result, and the operand that "x_before" names should be the same memory. But XLA
  /// parts them when it fuses the slices around the call, as in a scan.
  void restore(const std::string& cache, [[maybe_unused]] void* stream) const {
    const auto result = get<int64_t>(cache + "_result"), operand = get<int64_t>(cache + "_before");
    if (!result || !operand) return;
    const ffi::AnyBuffer from = value_of(operands_.get<ffi::AnyBuffer>(*operand));
    void* to = value_of(results_.get<ffi::AnyBuffer>(*result))->untyped_data();
    if (to == from.untyped_data() || from.size_bytes() == 0) return;
#ifdef ANYATTN_WITH_CUDA
    if (device_.device_type == kDLCUDA) {
      const cudaError_t status =
          cudaMemcpyAsync(to, from.untyped_data(), from.size_bytes(), cudaMemcpyDeviceToDevice,
                          static_cast<cudaStream_t>(stream));
      if (status != cudaSuccess) throw DeviceError(cudaGetErrorString(status));
    }
#elif defined(ANYATTN_WITH_HIP)
    if (device_.device_type == kDLROCM) {
      const hipError_t status =
          hipMemcpyAsync(to, from.untyped_data(), from.size_bytes(), hipMemcpyDeviceToDevice,
                         static_cast<hipStream_t>(stream));
      if (status != hipSuccess) throw DeviceError(hipGetErrorString(status));
    }
#endif
    if (device_.device_type == kDLCPU) std::memcpy(to, from.untyped_data(), from.size_bytes());
  }

 private:
  struct Buffer {
    Layout layout;
    DLTensor tensor;
  };

  template <class T>
  static T value_of(ffi::ErrorOr<T> decoded) {
    if (decoded.has_error()) throw ValueError(decoded.error().message());
    return decoded.value();
  }

  /// Whether the buffer is [*batch, heads, tokens, dim].
  [[nodiscard]] bool has_heads_first(std::string_view name) const {
    if (name.starts_with('d') || name.starts_with('t')) name.remove_prefix(1);
    return (name == "q" || name == "k" || name == "v" || name == "out") &&
           get<bool>("heads_first").value_or(false);
  }

  DLTensor* wrap(const std::string& name, const ffi::AnyBuffer& buffer) {
    auto& [layout, tensor] = buffers_.emplace_back();
    layout.shape.assign(buffer.dimensions().begin(), buffer.dimensions().end());
    layout.strides.assign(layout.shape.size(), 1);
    const int rank = static_cast<int>(layout.shape.size());
    for (int axis = rank - 1; axis > 0; --axis) {
      layout.strides[axis - 1] = layout.strides[axis] * layout.shape[axis];
    }
    if (rank >= 3 && has_heads_first(name)) swap_heads(layout);
    tensor = {
        buffer.untyped_data(), device_, rank, to_dlpack(buffer.element_type()), layout.shape.data(),
        layout.strides.data(), 0};
    return &tensor;
  }

  DLDevice device_;
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  std::span<XLA_FFI_ByteSpan*> names_;
  mutable std::vector<bool> was_read_;
  std::deque<Buffer> buffers_;
};

/// allocate(bytes) gives a workspace that lasts as long as the call's work, or null.
template <class Allocate>
ffi::Error handle(Frame frame, void* stream, Allocate allocate) try {
  if (frame.tensor("k_cache") != nullptr) {
    frame.restore("k_cache", stream);
    frame.restore("v_cache", stream);
    append_kv(read_append(frame), {.stream = stream});
    return ffi::Error::Success();
  }
  return with_call(frame, [&](const auto& call) -> ffi::Error {
    const Plan planned = plan(call);
    const size_t bytes = planned.workspace_bytes();
    void* workspace = bytes > 0 ? allocate(bytes) : nullptr;
    if (bytes > 0 && workspace == nullptr) {
      return {ffi::ErrorCode::kResourceExhausted,
              "attention: out of memory for a workspace of " + std::to_string(bytes) + " bytes."};
    }
    run(planned, call, {.stream = stream, .workspace = workspace});
    return ffi::Error::Success();
  });
} catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument(error.what());
} catch (const std::exception& error) {
  return ffi::Error::Internal(error.what());
}

ffi::Error on_cpu(ffi::RemainingArgs operands, ffi::RemainingRets results, Attributes attributes) {
  std::unique_ptr<std::byte[]> workspace;
  return handle({{kDLCPU, 0}, operands, results, attributes}, nullptr, [&](size_t bytes) {
    workspace.reset(new (std::nothrow) std::byte[bytes]);
    return workspace.get();
  });
}

template <DLDeviceType kType>
ffi::Error on_gpu(int32_t device, void* stream, ffi::ScratchAllocator allocator,
                  ffi::RemainingArgs operands, ffi::RemainingRets results, Attributes attributes) {
  return handle({{kType, device}, operands, results, attributes}, stream,
                [&](size_t bytes) { return allocator.Allocate(bytes, 16).value_or(nullptr); });
}

template <DLDeviceType kType>
void* gpu_handler() {
  XLA_FFI_DEFINE_HANDLER(kHandler, on_gpu<kType>,
                         ffi::Ffi::Bind()
                             .Ctx<ffi::DeviceOrdinal>()
                             .Ctx<ffi::PlatformStream<void*>>()
                             .Ctx<ffi::ScratchAllocator>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs<Attributes>());
  return reinterpret_cast<void*>(kHandler);
}

ffi::Error captured(int32_t device, void* stream, ffi::RemainingArgs operands,
                    ffi::RemainingRets results, Attributes attributes) {
  Frame frame({kDLCUDA, device}, operands, results, attributes);
  const DLTensor* workspace = frame.tensor("workspace");
  return handle(std::move(frame), stream, [&](size_t bytes) {
    if (workspace != nullptr && std::cmp_less_equal(bytes, workspace->shape[0]))
      return workspace->data;
    throw ValueError(
        "attention: this program was compiled for another GPU, ANYATTN_TARGET or release of "
        "anyattn, and its workspace is too small. Compile it again, or save it with jax.export.");
  });
}

}  // namespace

std::vector<XlaHandler> xla_handlers() {
  XLA_FFI_DEFINE_HANDLER(kCpu, on_cpu,
                         ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs<Attributes>());
  XLA_FFI_DEFINE_HANDLER(kCaptured, captured,
                         ffi::Ffi::Bind()
                             .Ctx<ffi::DeviceOrdinal>()
                             .Ctx<ffi::PlatformStream<void*>>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs<Attributes>(),
                         {ffi::Traits::kCmdBufferCompatible});
  return {{"anyattn", "cpu", reinterpret_cast<void*>(kCpu)},
          {"anyattn", "CUDA", gpu_handler<kDLCUDA>()},
          {"anyattn", "ROCM", gpu_handler<kDLROCM>()},
          {"anyattn_captured", "CUDA", reinterpret_cast<void*>(kCaptured)}};
}

}  // namespace anyattn::bindings

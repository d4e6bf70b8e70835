#include "xla.h"

#include <xla/ffi/api/ffi.h>

#include <deque>
#include <exception>
#include <optional>
#include <string>

#include "anyattn/anyattn.h"
#include "options.h"

namespace anyattn::bindings {
namespace {

namespace ffi = xla::ffi;

DLDataType to_dlpack(ffi::DataType type) {
  const auto bits = static_cast<uint8_t>(8 * ffi::ByteWidth(type));
  if (type == ffi::BF16) return {kDLBfloat, bits, 1};
  if (type == ffi::F16 || type == ffi::F32 || type == ffi::F64) return {kDLFloat, bits, 1};
  return {type == ffi::S32 || type == ffi::S64 ? kDLInt : kDLOpaqueHandle, bits, 1};
}

/// One call's buffers, as DLTensors. Attribute "x_operand" or "x_result" says which one is x.
class Frame {
 public:
  Frame(DLDevice device, ffi::RemainingArgs operands, ffi::RemainingRets results,
        ffi::Dictionary attributes)
      : device_(device), operands_(operands), results_(results), attributes_(attributes) {}

  template <class T>
  std::optional<T> get(const std::string& name) const {
    if (!attributes_.contains(name)) return std::nullopt;
    return value_of(attributes_.get<T>(name));
  }

  /// Null if the call has no such buffer.
  DLTensor* tensor(const std::string& name) {
    if (const auto index = get<int64_t>(name + "_operand")) {
      return wrap(value_of(operands_.get<ffi::AnyBuffer>(*index)));
    }
    if (const auto index = get<int64_t>(name + "_result")) {
      return wrap(*value_of(results_.get<ffi::AnyBuffer>(*index)));
    }
    return nullptr;
  }

  /// vmap gives an unmapped operand an axis of size 1. This stretches such axes, in place, to
  /// those of `result`, apart from the operand's last `trailing` ones.
  DLTensor* stretched(const std::string& name, const DLTensor* result, int trailing = 3) {
    DLTensor* operand = tensor(name);
    if (operand == nullptr || result == nullptr) return operand;
    for (int axis = 0; axis < operand->ndim - trailing && axis < result->ndim; ++axis) {
      if (operand->shape[axis] != 1) continue;
      operand->shape[axis] = result->shape[axis];
      operand->strides[axis] = 0;
    }
    return operand;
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

  DLTensor* wrap(const ffi::AnyBuffer& buffer) {
    auto& [layout, tensor] = buffers_.emplace_back();
    layout.shape.assign(buffer.dimensions().begin(), buffer.dimensions().end());
    layout.strides.assign(layout.shape.size(), 1);
    const int rank = static_cast<int>(layout.shape.size());
    for (int axis = rank - 1; axis > 0; --axis) {
      layout.strides[axis - 1] = layout.strides[axis] * layout.shape[axis];
    }
    tensor = {
        buffer.untyped_data(), device_, rank, to_dlpack(buffer.element_type()), layout.shape.data(),
        layout.strides.data(), 0};
    return &tensor;
  }

  DLDevice device_;
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  std::deque<Buffer> buffers_;
};

Forward forward_call(Frame& frame) {
  const DLTensor* out = frame.tensor("out");
  return {.q = frame.stretched("q", out),
          .k = frame.tensor("k"),
          .v = frame.tensor("v"),
          .out = out,
          .lse = frame.tensor("lse"),
          .options = read_options(frame)};
}

template <auto kDescribe>
ffi::Error handle(Frame frame, void* stream, ffi::ScratchAllocator* allocator) try {
  const auto call = kDescribe(frame);
  const Plan planned = plan(call);
  Context context{.stream = stream};
  if (const size_t bytes = planned.workspace_bytes(); bytes > 0 && allocator != nullptr) {
    context.workspace = allocator->Allocate(bytes, 16).value_or(nullptr);
    if (context.workspace == nullptr) {
      return {ffi::ErrorCode::kResourceExhausted,
              "attention: out of memory for a workspace of " + std::to_string(bytes) + " bytes."};
    }
  }
  run(planned, call, context);
  return ffi::Error::Success();
} catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument(error.what());
} catch (const std::exception& error) {
  return ffi::Error::Internal(error.what());
}

template <auto kDescribe>
ffi::Error on_cpu(ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return handle<kDescribe>({{kDLCPU, 0}, operands, results, attributes}, nullptr, nullptr);
}

template <auto kDescribe>
ffi::Error on_cuda(int32_t device, void* stream, ffi::ScratchAllocator allocator,
                   ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  return handle<kDescribe>({{kDLCUDA, device}, operands, results, attributes}, stream, &allocator);
}

template <auto kDescribe>
void add_handlers(std::vector<XlaHandler>& handlers, const char* name) {
  XLA_FFI_DEFINE_HANDLER(kCpu, on_cpu<kDescribe>,
                         ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());
  XLA_FFI_DEFINE_HANDLER(kCuda, on_cuda<kDescribe>,
                         ffi::Ffi::Bind()
                             .Ctx<ffi::DeviceOrdinal>()
                             .Ctx<ffi::PlatformStream<void*>>()
                             .Ctx<ffi::ScratchAllocator>()
                             .RemainingArgs()
                             .RemainingRets()
                             .Attrs());
  handlers.push_back({name, "cpu", reinterpret_cast<void*>(kCpu)});
  handlers.push_back({name, "CUDA", reinterpret_cast<void*>(kCuda)});
}

}  // namespace

std::vector<XlaHandler> xla_handlers() {
  std::vector<XlaHandler> handlers;
  add_handlers<forward_call>(handlers, "anyattn_forward");
  return handlers;
}

}  // namespace anyattn::bindings

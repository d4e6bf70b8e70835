// A DLTensor for memory that you already have.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "anyattn/attention.h"
#include "anyattn/errors.h"

namespace anyattn {

namespace dtypes {
inline constexpr DLDataType kFloat16{kDLFloat, 16, 1};
inline constexpr DLDataType kBFloat16{kDLBfloat, 16, 1};
inline constexpr DLDataType kFloat32{kDLFloat, 32, 1};
inline constexpr DLDataType kFloat64{kDLFloat, 64, 1};
inline constexpr DLDataType kFloat8{10, 8, 1};  ///< e4m3fn, which DLPack 1.0 does not name
inline constexpr DLDataType kInt32{kDLInt, 32, 1};
inline constexpr DLDataType kInt64{kDLInt, 64, 1};
inline constexpr DLDataType kUInt32{kDLUInt, 32, 1};
inline constexpr DLDataType kBool{kDLBool, 8, 1};
}  // namespace dtypes

/// Owns a DLTensor with its shape and strides, but not its memory.
class TensorView {
 public:
  /// Strides count elements. Without them the tensor is row-major.
  TensorView(const void* data, DLDevice device, DLDataType dtype, std::vector<int64_t> shape,
             std::vector<int64_t> strides = {})
      : shape_(std::move(shape)), strides_(std::move(strides)) {
    if (!strides_.empty() && strides_.size() != shape_.size()) {
      throw ValueError("TensorView: the shape has " + std::to_string(shape_.size()) +
                       " axes, and the strides " + std::to_string(strides_.size()) + ".");
    }
    tensor_.data = const_cast<void*>(data);  // DLPack has no const
    tensor_.device = device;
    tensor_.ndim = static_cast<int32_t>(shape_.size());
    tensor_.dtype = dtype;
    tensor_.shape = shape_.data();
    tensor_.strides = strides_.empty() ? nullptr : strides_.data();
  }

  /// For an output, as `output_layouts` describes it.
  TensorView(const void* data, DLDevice device, Layout layout)
      : TensorView(data, device, layout.dtype, std::move(layout.shape), std::move(layout.strides)) {
  }

  // Moving a vector keeps its elements where the DLTensor points. Copying would not.
  TensorView(TensorView&&) = default;
  TensorView& operator=(TensorView&&) = default;

  /// Valid until this is moved or destroyed, so a temporary has none.
  [[nodiscard]] const DLTensor* get() const& { return &tensor_; }
  void get() const&& = delete;

 private:
  std::vector<int64_t> shape_, strides_;
  DLTensor tensor_{};
};

}  // namespace anyattn

#include "runtime/tensor_map.h"

#include <array>

#include "runtime/checked.h"

namespace anyattn::runtime {
namespace {

/// Found through the runtime, so that the library does not link the driver and loads without one.
auto find_encoder() {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault),
        "looking up the driver's TMA support");
  core::require<DeviceError>(function != nullptr, "the NVIDIA driver has no TMA; upgrade it.");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

std::array<cuuint64_t, 5> innermost_first(const core::Strides& axes, int64_t unit) {
  const auto scaled = [unit](int64_t value) { return static_cast<cuuint64_t>(value * unit); };
  return {scaled(axes.column), scaled(axes.head), scaled(axes.token), scaled(axes.batch.inner),
          scaled(axes.batch.outer)};
}

}  // namespace

CUtensorMap tensor_map(const core::Operand& operand, const core::Extents& extents, int box_tokens,
                       int box_columns) {
  static const auto encode = find_encoder();
  CUtensorMap map{};
  if (extents.token == 0) return map;
  const auto sizes = innermost_first(extents, 1);
  const auto strides = innermost_first(operand.strides, size_of(operand.dtype));
  const std::array<cuuint32_t, 5> box = {static_cast<cuuint32_t>(box_columns), 1,
                                         static_cast<cuuint32_t>(box_tokens), 1, 1};
  const std::array<cuuint32_t, 5> steps = {1, 1, 1, 1, 1};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), operand.data, sizes.data(),
             &strides[1], box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             box_columns == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  core::require<DeviceError>(status == CUDA_SUCCESS, "the driver refused a tensor map (error ",
                             status, ").");
  return map;
}

}  // namespace anyattn::runtime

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

CUtensorMapSwizzle swizzle_for(int box_bytes) {
  if (box_bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  return box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_NONE;
}

}  // namespace

tile::MappedTensor tensor_map(const core::Operand& operand, int64_t columns, int box_rows,
                              int box_bytes) {
  using Mapped = tile::MappedTensor;
  static const auto encode = find_encoder();
  const int64_t size = size_of(operand.dtype);
  const core::Strides& s = operand.strides;
  Mapped mapped{
      .strides = {{s.batch.outer * size, s.batch.inner * size}, s.token * size, s.head * size}};
  // One that does not fit has no rows that a kernel would load, or it would have been copied.
  if (operand.data == nullptr || !operand.fits_tensor_map(columns)) return mapped;

  constexpr cuuint64_t kOne = 1;
  const std::array<cuuint64_t, 4> sizes = {
      static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(box_rows),
      kOne << (Mapped::kCoarseShift - Mapped::kFineShift), kOne << (64 - Mapped::kCoarseShift)};
  const std::array<cuuint64_t, 3> strides = {static_cast<cuuint64_t>(mapped.strides.token),
                                             kOne << Mapped::kFineShift,
                                             kOne << Mapped::kCoarseShift};
  const std::array<cuuint32_t, 4> box = {static_cast<cuuint32_t>(box_bytes / size),
                                         static_cast<cuuint32_t>(box_rows), 1, 1};
  const std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  const CUresult status = encode(
      &mapped.map, size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32,
      sizes.size(), operand.data, sizes.data(), strides.data(), box.data(), steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_for(box_bytes), CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  core::require<DeviceError>(status == CUDA_SUCCESS, "the driver refused a tensor map (error ",
                             status, ").");
  return mapped;
}

}  // namespace anyattn::runtime

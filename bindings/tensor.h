// A DLTensor as Python holds it: borrowed from a DLPack capsule, or a layout with no memory.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "anyattn/anyattn.h"
#include "call.h"

namespace anyattn::bindings {

inline constexpr std::array<std::pair<std::string_view, uint8_t>, 5> kTypeCodes = {
    {{"float", kDLFloat},
     {"bfloat", kDLBfloat},
     {"int", kDLInt},
     {"uint", kDLUInt},
     {"complex", kDLComplex}}};

inline constexpr std::string_view kFloat8Name = "float8_e4m3fn";

/// From a name such as "bfloat16". One that DLPack lacks gives a type that validation refuses.
inline DLDataType dtype_named(std::string_view name) {
  if (name == "bool") return {kDLBool, 8, 1};
  if (name == kFloat8Name) return kFloat8;
  for (const auto& [prefix, code] : kTypeCodes) {
    uint8_t bits = 0;
    if (name.starts_with(prefix)) std::from_chars(name.begin() + prefix.size(), name.end(), bits);
    if (bits != 0) return {code, bits, 1};
  }
  return {kDLOpaqueHandle, 8, 1};
}

inline std::string name_of(DLDataType dtype) {
  for (const auto& [prefix, code] : kTypeCodes) {
    if (code == dtype.code) return std::string(prefix) + std::to_string(dtype.bits);
  }
  return "unknown";
}

class Tensor {
 public:
  /// The capsule stays unconsumed, so it frees the export. `dtype` overrides the exported one,
  /// for types that a framework will only export as integers.
  Tensor(nanobind::capsule capsule, std::optional<std::string_view> dtype)
      : capsule_(std::move(capsule)) {
    if (PyCapsule_IsValid(capsule_.ptr(), "dltensor") != 0) {
      borrowed_ = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule_.ptr(), "dltensor"))
                      ->dl_tensor;
    } else {
      const auto* managed = static_cast<DLManagedTensorVersioned*>(
          PyCapsule_GetPointer(capsule_.ptr(), "dltensor_versioned"));
      if (managed == nullptr) throw nanobind::python_error();
      if (managed->version.major != DLPACK_MAJOR_VERSION) throw TypeError("it is not DLPack 1");
      borrowed_ = managed->dl_tensor;
      writable_ =
          (managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) == 0;
    }
    if (dtype) borrowed_.dtype = dtype_named(*dtype);
    restore_negative_strides();
  }

  /// With no strides it is row-major.
  Tensor(Layout layout, DLDevice device)
      : layout_(std::move(layout)),
        borrowed_{.device = device,
                  .ndim = static_cast<int>(layout_.shape.size()),
                  .dtype = layout_.dtype,
                  .shape = layout_.shape.data(),
                  .strides = layout_.strides.empty() ? nullptr : layout_.strides.data()} {}

  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;

  [[nodiscard]] const DLTensor* get() const { return &borrowed_; }
  [[nodiscard]] bool writable() const { return writable_; }
  [[nodiscard]] void* data() const {
    return static_cast<char*>(borrowed_.data) + borrowed_.byte_offset;
  }

  /// From [*batch, heads, tokens, dim], for a fraction of what a framework's view costs.
  void swap_heads() {
    const int rank = borrowed_.ndim;
    if (rank < 3 || borrowed_.strides == nullptr) throw TypeError("it has no heads to swap");
    layout_ = {borrowed_.dtype,
               {borrowed_.shape, borrowed_.shape + rank},
               {borrowed_.strides, borrowed_.strides + rank}};
    std::swap(layout_.shape[rank - 3], layout_.shape[rank - 2]);
    std::swap(layout_.strides[rank - 3], layout_.strides[rank - 2]);
    borrowed_.shape = layout_.shape.data(), borrowed_.strides = layout_.strides.data();
  }

 private:
  /// CuPy turns byte strides into elements by an unsigned division, which this undoes.
  void restore_negative_strides() {
    const int64_t size = borrowed_.dtype.bits / 8;
    const std::span strides(borrowed_.strides, borrowed_.strides != nullptr ? borrowed_.ndim : 0);
    if (size == 0 || std::ranges::all_of(strides, [](int64_t stride) { return stride >> 59 <= 0; }))
      return;
    for (const uint64_t stride : strides)
      layout_.strides.push_back(static_cast<int64_t>(stride * size) / size);
    borrowed_.strides = layout_.strides.data();
  }

  nanobind::object capsule_;
  Layout layout_;
  DLTensor borrowed_{};
  bool writable_ = true;
};

}  // namespace anyattn::bindings

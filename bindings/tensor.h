// A DLTensor as Python holds it: borrowed from an array, or a layout with no memory.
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

inline constexpr DLDataType kBytes{kDLUInt, 8, 1};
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

/// Takes an array through DLPack's C exchange table, which its framework may offer as a capsule.
/// It is empty if that fails, and `__dlpack__` may then say why.
inline std::optional<DLTensor> borrow([[maybe_unused]] nanobind::handle table,
                                      [[maybe_unused]] nanobind::handle array) {
#if DLPACK_MINOR_VERSION >= 3
  if (table.is_none()) return {};
  const auto* functions = static_cast<const DLPackExchangeAPI*>(
      PyCapsule_GetPointer(table.ptr(), "dlpack_exchange_api"));
  DLTensor tensor;
  if (functions != nullptr && functions->header.version.major == DLPACK_MAJOR_VERSION &&
      functions->dltensor_from_py_object_no_sync != nullptr &&
      functions->dltensor_from_py_object_no_sync(array.ptr(), &tensor) == 0)
    return tensor;
  PyErr_Clear();
#endif
  return {};
}

class Tensor {
 public:
  /// The capsule stays unconsumed, so it frees the export. `dtype` overrides the exported one,
  /// for types that a framework will only export as integers.
  Tensor(nanobind::capsule capsule, std::optional<std::string_view> dtype)
      : owner_(std::move(capsule)) {
    if (PyCapsule_IsValid(owner_.ptr(), "dltensor") != 0) {
      borrowed_ =
          static_cast<DLManagedTensor*>(PyCapsule_GetPointer(owner_.ptr(), "dltensor"))->dl_tensor;
    } else {
      const auto* managed = static_cast<DLManagedTensorVersioned*>(
          PyCapsule_GetPointer(owner_.ptr(), "dltensor_versioned"));
      if (managed == nullptr) throw nanobind::python_error();
      if (managed->version.major != DLPACK_MAJOR_VERSION) throw TypeError("it is not DLPack 1");
      borrowed_ = managed->dl_tensor;
      writable_ =
          (managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) == 0;
    }
    if (dtype) borrowed_.dtype = dtype_named(*dtype);
    restore_negative_strides();
  }

  /// `owner` keeps what `borrowed` points to.
  Tensor(const DLTensor& borrowed, nanobind::handle owner)
      : owner_(nanobind::borrow(owner)), borrowed_(borrowed) {}

  /// A view of one that Python holds.
  explicit Tensor(const nanobind::object& held)
      : Tensor(*nanobind::cast<const Tensor&>(held).get(), held) {
    writable_ = nanobind::cast<const Tensor&>(held).writable_;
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
  [[nodiscard]] const Layout& layout() const { return layout_; }  ///< If it was made from one
  [[nodiscard]] void* data() const {
    return static_cast<char*>(borrowed_.data) + borrowed_.byte_offset;
  }

  void require_writable(std::string_view name) const {
    if (writable_) return;
    throw ValueError("attention: " + std::string(name) +
                     " is read-only; it must be a writable array.");
  }

  /// From [*batch, heads, tokens, dim], for a fraction of what a framework's view costs.
  void swap_heads() {
    const int rank = borrowed_.ndim;
    if (rank < 3 || borrowed_.strides == nullptr) throw TypeError("it has no heads to swap");
    layout_ = {borrowed_.dtype,
               {borrowed_.shape, borrowed_.shape + rank},
               {borrowed_.strides, borrowed_.strides + rank}};
    bindings::swap_heads(layout_);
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

  nanobind::object owner_;
  Layout layout_;
  DLTensor borrowed_{};
  bool writable_ = true;
};

}  // namespace anyattn::bindings

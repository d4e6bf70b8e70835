// The little that the C++ tests need: checks that count failures, and tensors that own memory.
#pragma once

#include <cstdint>
#include <exception>
#include <initializer_list>
#include <iostream>
#include <source_location>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "anyattn/anyattn.h"

namespace anyattn::testing {

inline int failures = 0;

inline void check(bool holds, std::source_location where = std::source_location::current()) {
  if (!holds && ++failures <= 20)
    std::cerr << where.file_name() << ':' << where.line() << ": failed\n";
}

template <class Error, class Action>
void check_throws(std::string_view text, Action action,
                  std::source_location where = std::source_location::current()) {
  try {
    action();
  } catch (const Error& error) {
    return check(std::string_view(error.what()).find(text) != std::string_view::npos, where);
  }
  check(false, where);
}

/// Returns main's status.
inline int run_all(std::initializer_list<void (*)()> tests) noexcept {
  for (const auto test : tests) {
    try {
      test();
    } catch (const std::exception& error) {
      std::cerr << "threw: " << error.what() << '\n';
      ++failures;
    }
  }
  return failures == 0 ? 0 : 1;
}

inline constexpr DLDataType kFloat32{kDLFloat, 32, 1};
inline constexpr DLDataType kBFloat16{kDLBfloat, 16, 1};

/// A tensor with no memory until `allocate` gives it exactly enough, so that ASan sees any overrun.
class Array {
 public:
  explicit Array(std::vector<int64_t> shape, DLDataType dtype = kFloat32,
                 std::vector<int64_t> strides = {})
      : shape_(std::move(shape)), strides_(std::move(strides)) {
    tensor = {nullptr, {kDLCPU, 0},   static_cast<int>(shape_.size()),
              dtype,   shape_.data(), strides_.empty() ? nullptr : strides_.data(),
              0};
  }
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;

  /// For a row-major tensor.
  template <class Element>
  void allocate(Element fill) {
    size_t count = 1;
    for (const int64_t size : shape_) count *= size;
    memory_.resize(count * sizeof(Element));
    tensor.data = memory_.data();
    for (Element& x : values<Element>()) x = fill;
  }

  template <class Element>
  std::span<Element> values() {
    return {static_cast<Element*>(tensor.data), memory_.size() / sizeof(Element)};
  }

  DLTensor tensor{};

 private:
  std::vector<int64_t> shape_, strides_;
  std::vector<std::byte> memory_;
};

}  // namespace anyattn::testing

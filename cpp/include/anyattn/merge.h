// Joining the results of attention over several parts of the keys.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <iterator>
#include <utility>
#if __cplusplus > 201703L
#include <span>
#endif

#include "anyattn/attention.h"
#include "anyattn/export.h"

namespace anyattn {

/// What attention gave for some of the keys. Where lse is -inf, out may hold anything.
struct Partial {
  const DLTensor* out = nullptr;  ///< [*batch, Sq, H, Dv]
  const DLTensor* lse = nullptr;  ///< [*batch, H, Sq], float32 (float64 if out is)
  bool stacked = false;           ///< Whether both have one more axis in front, over many parts
};

#if __cplusplus > 201703L
using PartialSpan = std::span<const Partial>;
#else
/// C++17's stand-in for the span, with its layout.
class PartialSpan {
 public:
  PartialSpan() = default;
  PartialSpan(const Partial* data, size_t size) : data_(data), size_(size) {}
  template <class Range, class = decltype(std::data(std::declval<const Range&>()))>
  PartialSpan(const Range& parts)  // NOLINT(misc-explicit-constructor)
      : PartialSpan(std::data(parts), std::size(parts)) {}

  [[nodiscard]] const Partial* data() const { return data_; }
  [[nodiscard]] size_t size() const { return size_; }

 private:
  const Partial* data_ = nullptr;
  size_t size_ = 0;
};
#endif

struct Merge {
  PartialSpan parts{};  ///< At least one
  /// Of the first part's type or float32. It may be that part's very tensor.
  const DLTensor* out = nullptr;
  const DLTensor* lse = nullptr;  ///< Optional
};

/// Each checks the parts. The workspace is empty unless there are over 16.
ANYATTN_API OutputLayouts output_layouts(const Merge& call);
ANYATTN_API size_t workspace_bytes(const Merge& call);

ANYATTN_API void merge(const Merge& call, const Context& context = {});

}  // namespace anyattn

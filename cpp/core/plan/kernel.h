// The contract between the core and a back end: a table of kernels.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "anyattn/attention.h"
#include "core/plan/device.h"
#include "core/plan/features.h"
#include "core/problem/launch.h"

namespace anyattn::core {

/// How a kernel gets q, k, v, dout and bias. On a GPU they are copied unless they fit a tensor map.
enum class Loading : uint8_t {
  kAnyLayout,
  kTensorMaps,
  /// Threads copy 16-byte vectors, so a row must be a whole number of those. They can leave out any
  /// row.
  kVectors,
};

/// What a GPU's kernel reads as float8. Any other float8 input is widened as it is copied.
enum class Float8 : uint8_t { kNothing, kQueriesAndKeys, kKeysAndValues };

struct Family;

/// A row of the kernel table.
struct Kernel {
  static constexpr int32_t kAnyDim = INT32_MAX;

  const Family* family = nullptr;
  std::string_view name;  ///< `Plan::kernel` adds the type and the head sizes
  Features offers = 0;    ///< A call with any other feature is refused
  Features needs = 0;     ///< So is a call that lacks one of these
  Target target;
  Pass pass = Pass::kForward;
  DType dtype;
  Float8 float8 = Float8::kNothing;
  Loading loading = Loading::kAnyLayout;
  int32_t max_dim = kAnyDim;
  int32_t max_value_dim = kAnyDim;
  Tile tile;
  Tile key_tile;     ///< That of the backward pass's key side
  int row_step = 1;  ///< A part-filled tile costs as if its rows were rounded up to this
  /// The CTAs that share a multiprocessor, each with one tile. 0 for a persistent grid.
  int ctas_per_sm = 0;
  int cluster = 1;  ///< The CTAs that divide a tile's rows, and count as one worker
  /// Scores a second on full tiles, relative to the other kernels for the same head sizes.
  double speed = 1;
  int64_t shared_bytes = 0;
  const void* traits = nullptr;             ///< A constant of the family's own type: see kConstant
  void (*launch)(const Launch&) = nullptr;  ///< It may start several kernels

  template <class Traits>
  [[nodiscard]] const Traits& traits_as() const {
    return *static_cast<const Traits*>(traits);
  }

  /// The type in which it reads q, k, v or dout.
  [[nodiscard]] DType dtype_of(Member input) const {
    const Member other = float8 == Float8::kQueriesAndKeys ? &Problem::q : &Problem::v;
    const bool narrow = float8 != Float8::kNothing && (input == &Problem::k || input == other);
    return narrow ? DType::kFloat8 : dtype;
  }
};

/// Gives a value an address, as in `.traits = &kConstant<SplitKvTraits{.saturating_ctas = 2}>`.
template <auto kValue>
inline constexpr auto kConstant = kValue;

/// A back end's rows, as constant data. A GPU's come from a function, since HIP would copy a global
/// constant to the GPU, with its pointers to host code.
using KernelList = std::span<const Kernel>;

/// One list of rows after another.
template <size_t kFirst, size_t kSecond>
constexpr auto concatenated(const Kernel (&first)[kFirst], const Kernel (&second)[kSecond]) {
  std::array<Kernel, kFirst + kSecond> rows{};
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = i < kFirst ? first[i] : second[i - kFirst];
  return rows;
}

}  // namespace anyattn::core

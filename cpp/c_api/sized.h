// Reading and writing the C structs of a caller who was built against another version.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "anyattn/c_api.h"
#include "core/problem/require.h"

namespace anyattn::c_api {

/// A struct's size in the version that introduced it. No caller's is smaller, so these stay as they
/// are when a struct grows.
template <class Struct>
extern const size_t kFirstSize;
// clang-format off
template <> inline constexpr size_t kFirstSize<AnyattnContext> = 56;
template <> inline constexpr size_t kFirstSize<AnyattnOptions> = 408;
template <> inline constexpr size_t kFirstSize<AnyattnForward> = 64;
template <> inline constexpr size_t kFirstSize<AnyattnBackward> = 112;
template <> inline constexpr size_t kFirstSize<AnyattnJvp> = 96;
template <> inline constexpr size_t kFirstSize<AnyattnPlanInfo> = 88;
template <> inline constexpr size_t kFirstSize<AnyattnAppend> = 128;
template <> inline constexpr size_t kFirstSize<AnyattnPartial> = 32;
template <> inline constexpr size_t kFirstSize<AnyattnMerge> = 40;
template <> inline constexpr size_t kFirstSize<AnyattnBuildInfo> = 72;
template <> inline constexpr size_t kFirstSize<AnyattnDeviceInfo> = 320;
// clang-format on

/// Far beyond any version's. A larger size was never set.
inline constexpr size_t kLargestSize = 4096;

template <class T>
T& pointee(T* pointer, const char* name) {
  if (pointer == nullptr) core::fail(name, " is null.");
  return *pointer;
}

template <class Struct>
size_t size_of(const Struct* given, const char* name) {
  const size_t size = pointee(given, name).struct_size;
  core::require(size >= kFirstSize<Struct> && size <= kLargestSize && size % 8 == 0, name,
                " has a struct_size of ", size, "; set it to the struct's sizeof, which is ",
                sizeof(Struct), " in this version.");
  return size;
}

/// The fields that an older caller lacks are zero. Those that a newer one adds must be.
template <class Struct>
Struct read(const Struct* given, const char* name) {
  const size_t size = size_of(given, name), shared = std::min(size, sizeof(Struct));
  const auto* bytes = reinterpret_cast<const char*>(given);
  core::require<UnsupportedError>(
      std::all_of(bytes + shared, bytes + size, [](char byte) { return byte == 0; }), name,
      " sets a field that version ", ANYATTN_C_API_VERSION,
      " of the C API does not have. Leave it zero, or use a later libanyattn.");
  Struct known{};
  std::memcpy(&known, bytes, shared);
  return known;
}

/// Writes only the fields that an older caller has, and zeroes those that a newer one adds.
template <class Struct>
void write(Struct known, Struct* given, const char* name) {
  const size_t size = size_of(given, name);
  known.struct_size = size;
  auto* bytes = reinterpret_cast<char*>(given);
  std::memset(bytes, 0, size);
  std::memcpy(bytes, &known, std::min(size, sizeof(Struct)));
}

}  // namespace anyattn::c_api

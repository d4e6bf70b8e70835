// What a kernel is launched with.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "anyattn/attention.h"
#include "core/problem/problem.h"

namespace anyattn::core {

/// Dv and D, as MLA has them.
inline constexpr int kWidestGpuValues = 512, kWidestGpuKeys = 576;

/// How one side's tiles are spread over the workers.
struct Grid {
  Tile tile;
  int workers = 1;  ///< Threads, CTAs or clusters

  // The rest is for GPUs.

  int cluster = 1;  ///< The CTAs in a worker
  /// About how many of the workers run together.
  int at_once = 1;
  /// Whether the side uses `Schedule::scheduler`. Otherwise each CTA has one tile.
  bool dynamic = false;
  /// The size of the list of tiles that the device makes, where that depends on lengths.
  int64_t table_entries = 0;
};

/// A GPU's tile scheduler in the workspace: this header, then for a varlen side the tile list.
struct alignas(16) SchedulerHeader {
  uint32_t taken;
  uint32_t entries;  ///< In use
};
struct alignas(8) TileListEntry {
  uint32_t sequence;
  uint32_t first;  ///< The sequence's first entry
};

/// An array in the workspace. `Workspace::add` makes one, and `Launch::at` finds it.
template <class T>
struct Buffer {
  int64_t offset = -1;  ///< In bytes. Negative if the plan has no such array.
};

/// Holds a small struct whose type only one family knows.
class Opaque {
 public:
  Opaque() = default;

  template <class T>
  explicit Opaque(const T& value) {
    static_assert(sizeof(T) <= sizeof(bytes_) && std::is_trivially_copyable_v<T>);
    std::memcpy(bytes_, &value, sizeof(T));
  }

  /// T must be the type that it was made from.
  template <class T>
  [[nodiscard]] T as() const {
    T value;
    std::memcpy(static_cast<void*>(&value), bytes_, sizeof(T));
    return value;
  }

 private:
  std::byte bytes_[160]{};
};

/// What a family plans for a call.
struct Schedule {
  Grid queries, keys;
  Opaque own;                         ///< The family's own struct, such as a SplitKvSchedule
  Buffer<SchedulerHeader> scheduler;  ///< The planner adds it if a grid is dynamic

  [[nodiscard]] ANYATTN_INLINE const Grid& of(Side side) const {
    return side == Side::kQueries ? queries : keys;
  }
};

/// One call of `Kernel::launch`, with inputs that the kernel can read.
struct Launch {
  const Problem& problem;
  const Schedule& schedule;
  int device;
  const Context& context;

  [[nodiscard]] ANYATTN_INLINE const Grid& of(Side side) const { return schedule.of(side); }

  /// The family's own part of the schedule.
  template <class T>
  [[nodiscard]] T own() const {
    return schedule.own.as<T>();
  }

  /// A buffer's address, or null if the plan has none.
  template <class T>
  [[nodiscard]] T* at(Buffer<T> buffer) const {
    if (buffer.offset < 0) return nullptr;
    return reinterpret_cast<T*>(static_cast<std::byte*>(context.workspace) + buffer.offset);
  }
};

}  // namespace anyattn::core

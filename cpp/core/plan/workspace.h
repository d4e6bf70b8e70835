// Laying out the workspace: a family's own buffers, and whatever stands in for an operand.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/plan/kernel.h"
#include "core/validate/workload.h"

namespace anyattn::core {

/// An operand that the kernel finds in the workspace.
struct Staging {
  enum class Role : uint8_t {
    kCopy,     ///< An input that the kernel cannot read where it lies
    kPacked,   ///< An input that the kernel's launch copies into an order of its own
    kScratch,  ///< The kernel's own
    kZeroed,   ///< The same, zeroed before each launch
    kSum,      ///< A gradient that several tiles or launches add to, rounded afterwards
  };

  Role role;
  const char* name;
  Member operand;
  DType dtype;
  Extents extents;        ///< The caller's tensor's, with 1 where that is broadcast, which it stays
  Extents terms = kOnce;  ///< How many times as many it has itself
  Strides strides;
  std::vector<int64_t> loop_strides;
  size_t offset = 0;
  size_t bytes = 0;
};

struct Workspace {
  /// Each array takes a multiple of this many bytes.
  static constexpr size_t kGranule = 256;

  std::vector<Staging> stagings;
  size_t bytes = 0;

  /// Adds a plain array, aligned to kRowAlignment bytes. It is not cleared, and a call's launches
  /// use it one after another. Keep the result in the family's own schedule.
  template <class T>
  Buffer<T> add(size_t count) {
    static_assert(alignof(T) <= kRowAlignment);
    return {static_cast<int64_t>(reserve(count * sizeof(T)))};
  }

  /// Adds an operand of Problem, in dense, padded rows. It is broadcast along the axes that `like`
  /// is.
  void stage(Staging staging, const Strides& like, const Workload& workload);

  /// Adds the inputs that `kernel` cannot read where they lie.
  void stage_copies(const Workload& workload, const Kernel& kernel);

  /// Adds a float32 sum for dk, dv, dbias or dsinks, if the call has it, with `terms` places for
  /// each of its elements. With `v_dim`, dv has none of its own: see `stand_in_for`.
  void stage_sum(const Workload& workload, Member gradient, const Extents& terms);

  /// The same for each gradient that has no sum yet and needs one whatever the kernel: one that
  /// several launches add to, and dk with `v_dim`.
  void stage_remaining_sums(const Workload& workload);

  /// What the kernel finds in place of an operand, or null. With `v_dim`, dv is the start of dk's
  /// sum, and v that of k's copy unless it has its own.
  [[nodiscard]] const Staging* stand_in_for(Member operand, const Problem& p) const;

  [[nodiscard]] bool has(Member operand) const;

 private:
  /// Returns the offset.
  size_t reserve(size_t size);
};

}  // namespace anyattn::core

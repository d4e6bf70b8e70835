// A call of any batch rank, as Problems of two batch axes.
#pragma once

#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "core/problem/problem.h"

namespace anyattn::core {

/// Where an operand stands in kOperands.
inline size_t index_of(Member operand) {
  return std::ranges::find(kOperands, operand) - kOperands.begin();
}

struct BatchAxis {
  int64_t size = 1;
  std::array<int64_t, kOperands.size()> strides{};  ///< In the order of kOperands

  bool operator==(const BatchAxis&) const = default;
};

struct Workload {
  Problem problem;               ///< The first launch
  std::vector<BatchAxis> loops;  ///< The axes that did not fold. Nearly always none.
  DLDevice device{kDLCPU, 0};
  const char* lacks_memory = nullptr;  ///< The name of a tensor whose data is null, if any is
  /// The caller's hints, or 0. They may steer a plan, but any value must give the right result.
  int64_t max_seqlen_q = 0, max_seqlen_k = 0;
  std::optional<int64_t> sm_margin{};

  /// Merges the axes that every operand steps through evenly. The two longest that remain become
  /// the problem's batch axes, and any others become loops.
  void set_batch(std::vector<BatchAxis> axes);

  /// The most tokens that a sequence is likely to have. A hint too small to be true is ignored.
  [[nodiscard]] int64_t longest(Side side) const;
  [[nodiscard]] int64_t longest() const {
    return std::max(longest(Side::kQueries), longest(Side::kKeys));
  }

  /// 0 if there is nothing to write.
  [[nodiscard]] int64_t launches() const;
  [[nodiscard]] Problem problem_of(int64_t launch) const;
  [[nodiscard]] bool sums_across_launches(Member gradient) const;

  /// Whether the two differ in nothing but their tensors' addresses.
  [[nodiscard]] bool same_but_for_addresses(const Workload& other) const;
};

}  // namespace anyattn::core

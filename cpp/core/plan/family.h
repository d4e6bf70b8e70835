// A family is the kernels that share a method, and the planning for it. Each has a file in
// core/families/, and the planner knows it only through this interface.
#pragma once

#include <cstdint>

#include "core/plan/device.h"
#include "core/plan/kernel.h"

namespace anyattn::core {

struct Workload;
struct Workspace;

/// Why a family does not take a call; empty if it does. `explain` prints the text with the numbers
/// in place of each "{}", so a refusal formats nothing until then.
struct Refusal {
  const char* text = nullptr;
  int64_t numbers[2] = {};

  explicit operator bool() const { return text != nullptr; }
};

struct Family {
  /// Limits of layout and size, and whether the method pays. It is asked only about a row that has
  /// the call's type, features and head sizes. Null if there are none.
  Refusal (*refuse)(const Workload&, const Kernel&, const Device&) = nullptr;

  /// An estimate of the time, in any unit. It is compared only among rows that differ in nothing
  /// but their tiles, and the earlier row wins a tie.
  double (*cost)(const Problem&, const Kernel&, const Device&) = nullptr;

  /// Chooses the grids, and adds what the kernels need to the workspace. The planner itself adds
  /// the inputs' copies, the tile scheduler, and the sums of gradients that span launches.
  Schedule (*plan)(const Workload&, const Kernel&, const Device&, Workspace&) = nullptr;

  /// If `refuse` looks at addresses, throws unless a later call's would also do. Otherwise null.
  void (*check_addresses)(const Problem&, const Kernel&) = nullptr;

  /// Whether its kernels read the bias from a copy in their own order, and never in place.
  bool packs_bias = false;

  /// `explain` leaves the family out for a call with longer sequences than this.
  int64_t rival_up_to = INT64_MAX;
};

}  // namespace anyattn::core

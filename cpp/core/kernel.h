// The contract between the core and a back end: a table of kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "anyattn/attention.h"
#include "core/device.h"
#include "core/problem.h"

namespace anyattn::core {

/// How the planner spreads a problem's tiles over the workers.
struct Schedule {
  int workers = 1;  ///< Threads, or the blocks of a persistent grid
  /// Whether there are more tiles than GPU blocks, which then draw the rest from a counter at the
  /// start of the workspace.
  bool queued = false;
  /// Heads whose tiles are interleaved, longest first. Their keys and values should fit in L2.
  int64_t heads_per_group = 1;
};

/// One kernel launch, with inputs that the kernel can read.
struct Launch {
  const Problem& problem;
  Tile tile;
  Schedule schedule;
  int device;
  const Context& context;
};

/// A copy of one input, with its rows made dense and aligned.
struct Copy {
  Operand from, to;
  Extents extents;
};

struct Kernel {
  static constexpr int32_t kAnyDim = INT32_MAX;

  std::string_view family;
  Target target;
  DType dtype;
  int32_t max_dim = kAnyDim;
  int32_t max_value_dim = kAnyDim;
  Tile tile;
  int row_step = 1;          ///< A part-filled tile costs as if its rows were rounded up to this
  bool packs_heads = false;  ///< Whether a tile's rows run over the query heads of one key head
  /// Scores a second on full tiles, relative to the other kernels for the same head sizes.
  double speed = 1;
  int64_t shared_bytes = 0;
  void (*launch)(const Launch&) = nullptr;
  /// Set if the kernel reads only operands that fit a tensor map. It makes such a copy of others.
  void (*copy)(const Copy&, int device, const Context&) = nullptr;
};

/// A back end's rows, as constant data.
using KernelList = std::span<const Kernel>;

}  // namespace anyattn::core

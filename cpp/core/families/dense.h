// The dense family: GPU kernels in which a CTA takes one tile of one head of one sequence at a
// time. These are the forward kernels, forward mode's, and the split backward ones.
#pragma once

#include <cstdint>

#include "core/plan/family.h"

namespace anyattn::core {

extern const Family kDense;

/// A split of a tile's queries starts on a multiple of this, and so on a block of any kernel that
/// aligns them.
inline constexpr int32_t kTokenSplitStep = 128;

struct DenseTraits {
  bool masked = false;  ///< Whether it has this score policy, or one that extends it
  bool biased = false;
  bool general = false;
  bool adds_dq = false;     ///< See core/families/fused_backward.h
  bool has_writer = false;  ///< See hopper/backward/dq_writer.cuh
};

/// Float8 inputs are widened as they are copied. A row that reads a paged cache in place adds
/// kPaged.
constexpr Features dense_offers(DenseTraits traits) {
  Features offers = kCausal | kWindow | kQOffset | kQLengths | kKvLengths | kKvStarts | kVarlenQ |
                    kVarlenK | kSinks | kFloat8Q | kFloat8Kv | kDeterministic | kNumSplits;
  if (traits.masked) offers |= kChunk | kKeyRange | kMask;
  if (traits.biased) offers |= kBias;
  if (traits.general) offers |= kSoftcap | kAlibi | kDropout | kDescales | kReturnMax;
  return offers;
}

/// A row with the biased policy would be of no use without one.
constexpr Features dense_needs(DenseTraits traits) {
  return traits.biased && !traits.general ? kBias : 0;
}

struct DenseSchedule {
  struct Order {
    /// Heads are interleaved, longest tile first, while their columns add up to no more than this,
    /// which L2 can hold. 0 where tiles have one length.
    int64_t cached_columns = 0;
    /// The tiles into which all the queries that read a tile of keys are divided. 1 on the query
    /// side.
    int64_t splits = 1;
    /// The float32 heads of dk and dv that those add into: one each, or one for all. On the query
    /// side, those of dbias.
    int64_t parts = 1;
    /// So many of the splits have the same query heads, and divide their tokens.
    int64_t token_splits = 1;
    /// Whether a head's tiles go from the last to the first.
    bool reversed = false;
  };

  Order queries, keys;
  /// What an element of dbias sums. Along the queries, or the keys, tiles add into the same rows,
  /// or columns, of a float32 sum that is one tile long, and that is summed afterwards.
  Extents dbias_terms = kOnce;
  /// Whether the tiles that add to the same part of dbias go to one CTA, one after another.
  bool ordered = false;
  /// Whether a tile of keys waits for the one before it, to add to dq.
  bool takes_turns = false;

  [[nodiscard]] Order of(Side side) const { return side == Side::kQueries ? queries : keys; }
};

// The fused backward family shares the rest.

double dense_cost(const Problem& p, const Kernel& kernel, const Device& device);
Schedule plan_dense(const Workload& workload, const Kernel& kernel, const Device& device,
                    Workspace& workspace);

/// The most that the backward pass should choose to use: twice its gradients' size in float32.
double workspace_allowance(const Problem& p);

/// What it would use with this many splits of the key side, and sums for this many of them. That
/// leaves out dbias's sums, which have an allowance of their own.
double dense_workspace_bytes(const Workload& workload, const Kernel& kernel, int64_t splits,
                             int64_t parts);

}  // namespace anyattn::core

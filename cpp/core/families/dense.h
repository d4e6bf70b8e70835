// The dense family: GPU kernels in which a CTA takes one tile of one head of one sequence at a
// time. These are the forward kernels, and the split backward ones.
#pragma once

#include <cstdint>

#include "core/plan/family.h"

namespace anyattn::core {

extern const Family kDense;

/// With plain scores. Float8 inputs are widened as they are copied.
inline constexpr Features kDensePlainOffers =
    kCausal | kWindow | kQOffset | kQLengths | kKvLengths | kKvStarts | kVarlenQ | kVarlenK |
    kSinks | kFloat8Q | kFloat8Kv | kDeterministic | kNumSplits;
/// With the general score policy. A row that reads a paged cache in place adds kPaged to either.
inline constexpr Features kDenseGeneralOffers = kDensePlainOffers | kChunk | kKeyRange | kMask |
                                                kBias | kSoftcap | kAlibi | kDropout | kDescales |
                                                kReturnMax;

constexpr Features dense_offers(bool general) {
  return general ? kDenseGeneralOffers : kDensePlainOffers;
}

struct DenseTraits {
  bool general = false;  ///< Whether it has the general score policy
  bool adds_dq = false;  ///< See core/families/fused_backward.h
};

struct DenseSchedule {
  struct Order {
    /// Heads are interleaved, longest tile first, while their columns add up to no more than this,
    /// which L2 can hold. 0 where tiles have one length.
    int64_t cached_columns = 0;
    /// The tiles into which the query heads that read a KV head are divided. 1 on the query side.
    int64_t splits = 1;
    /// The float32 heads of dk and dv that those add into: one each, or one for all. On the query
    /// side, those of dbias.
    int64_t parts = 1;
  };

  Order queries, keys;
  /// What an element of dbias sums. Along the queries, or the keys, tiles add into the same rows,
  /// or columns, of a float32 sum that is one tile long, and that is summed afterwards.
  Extents dbias_terms = kOnce;
  /// Whether the tiles that add to the same part of dbias go to one CTA, one after another.
  bool ordered = false;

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

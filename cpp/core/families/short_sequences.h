// The family for short sequences: the portable dense kernels, with one warp and 16 rows to a CTA. A
// larger tile would be mostly padding. It is planned as the dense family is.
#pragma once

#include "core/families/dense.h"

namespace anyattn::core {

extern const Family kShortSequences;

/// The rest of the batch decides whether it is used, so it cannot keep `num_splits`'s promise.
inline constexpr Features kShortSequencesOffers =
    dense_offers({}) & ~(kNumSplits | kFloat8Q | kFloat8Kv);

/// The backward pass in one kernel, where neither a sequence's keys nor its queries are more than a
/// tile's rows. Only the device knows whether that is so of a varlen batch.
extern const Family kWholeSequences;
inline constexpr Features kWholeSequencesOffers = kShortSequencesOffers & ~(kVarlenQ | kVarlenK);

}  // namespace anyattn::core

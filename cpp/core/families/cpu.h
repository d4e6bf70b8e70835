// The CPU's family. A tile's rows run over the query heads of one KV head.
#pragma once

#include "core/plan/family.h"

namespace anyattn::core {

extern const Family kCpu;

/// With only these, the scores are just scaled and held to the band, so the backward pass skips
/// `add_terms`.
inline constexpr Features kCpuPlainScores = kCausal | kWindow | kQOffset | kQLengths | kKvLengths |
                                            kKvStarts | kVarlenQ | kVarlenK | kPaged | kSinks |
                                            kFloat8Q | kFloat8Kv | kDescales | kDeterministic |
                                            kNumSplits | kIndices | kReturnMax;
inline constexpr Features kCpuOffers = kCpuPlainScores | kChunk | kKeyRange | kMask | kBias |
                                       kSoftcap | kAlibi | kDropout | kDraftMask;

struct CpuTraits {
  /// For a row that decodes, and so sums in another order: the row that it must beat.
  const Kernel* rival = nullptr;
};

}  // namespace anyattn::core

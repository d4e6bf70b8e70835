// The fused backward family. The key side's kernel also adds dq up in `dq_accum`: five products
// where the split backward has seven. It is planned as the dense family is.
#pragma once

#include "core/families/dense.h"

namespace anyattn::core {

extern const Family kFusedBackward;

/// Why no one kernel can make all of a call's gradients.
Refusal refuse_to_fuse(const Problem& p);

/// A row that has room for a bias adds kBias, and one whose tiles can take turns kDeterministic.
constexpr Features fused_backward_offers(DenseTraits traits) {
  Features offers = kCausal | kWindow | kQOffset | kQLengths | kKvLengths | kKvStarts | kVarlenQ |
                    kVarlenK | kSinks;
  if (traits.masked) offers |= kChunk | kKeyRange | kMask;
  if (traits.general) offers |= kSoftcap | kAlibi | kDropout;
  return offers;
}

}  // namespace anyattn::core

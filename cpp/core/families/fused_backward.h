// The fused backward family. The key side's kernel also adds dq up in `dq_accum`: five products
// where the split backward has seven. It is planned as the dense family is.
#pragma once

#include "core/families/dense.h"

namespace anyattn::core {

extern const Family kFusedBackward;

/// A row that has room for a bias adds kBias. The tiles add in an order that varies, unless they
/// take turns.
constexpr Features fused_backward_offers(DenseTraits traits) {
  Features offers = kCausal | kWindow | kQOffset | kQLengths | kKvLengths | kKvStarts | kVarlenQ |
                    kVarlenK | kSinks;
  if (traits.masked) offers |= kChunk | kKeyRange | kMask;
  if (traits.general) offers |= kSoftcap | kAlibi | kDropout;
  return traits.orders_dq ? offers | kDeterministic : offers;
}

}  // namespace anyattn::core

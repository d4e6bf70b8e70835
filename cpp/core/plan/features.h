// What a call asks of a kernel, as bits. A kernel lists the features that it offers, so no kernel
// takes a new option until it says so.
#pragma once

#include <cstdint>
#include <string>

#include "core/problem/problem.h"

namespace anyattn::core {

/// A set of the bits below.
using Features = uint64_t;

inline constexpr Features kCausal = Features{1} << 0;
inline constexpr Features kWindow = Features{1} << 1;  ///< Any bound but the causal one
inline constexpr Features kQOffset = Features{1} << 2;
inline constexpr Features kQLengths = Features{1} << 3;
inline constexpr Features kKvLengths = Features{1} << 4;
inline constexpr Features kKvStarts = Features{1} << 5;
inline constexpr Features kVarlenQ = Features{1} << 6;
inline constexpr Features kVarlenK = Features{1} << 7;
inline constexpr Features kPaged = Features{1} << 8;
inline constexpr Features kChunk = Features{1} << 9;
inline constexpr Features kKeyRange = Features{1} << 10;
inline constexpr Features kMask = Features{1} << 11;
inline constexpr Features kBias = Features{1} << 12;
inline constexpr Features kSoftcap = Features{1} << 13;
inline constexpr Features kAlibi = Features{1} << 14;
inline constexpr Features kSinks = Features{1} << 15;
inline constexpr Features kDropout = Features{1} << 16;
inline constexpr Features kFloat8Q = Features{1} << 17;
inline constexpr Features kFloat8Kv = Features{1} << 18;
inline constexpr Features kDescales = Features{1}
                                      << 19;  ///< Those that `Problem::scale` does not include
inline constexpr Features kDeterministic = Features{1} << 20;
inline constexpr Features kNumSplits = Features{1} << 21;
inline constexpr Features kBatchInvariant = Features{1} << 22;
inline constexpr Features kDraftMask = Features{1} << 23;
inline constexpr Features kIndices = Features{1} << 24;
inline constexpr Features kReturnMax = Features{1} << 25;

Features features_of(const Problem& p);

/// Such as "bias, dropout".
std::string names_of(Features features);

}  // namespace anyattn::core

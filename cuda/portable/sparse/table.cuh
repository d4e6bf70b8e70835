// The portable sparse backward kernels.
//
// A tall tile serves blocks of many queries or keys. A short one has 16 rows, and its warps divide
// the columns and then the head. It uses each gathered row only 16 times, so L2 is its limit, and a
// second CTA hides the copies.
#pragma once

#include "portable/rows.cuh"
#include "portable/sparse/launch.cuh"

namespace anyattn::portable {

// clang-format off
#ifdef ANYATTN_WITH_HIP
inline constexpr auto kTallTile = S{.warps = 4, .block_n = 32, .ctas_per_sm = 1, .buffering = kSingle};
inline constexpr auto kShortTile = S{.warps = 2, .block_n = 32, .ctas_per_sm = 1,
                                     .buffering = kSingle, .warps_n = 2};
#else
inline constexpr auto kTallTile = S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kDouble};
inline constexpr auto kShortTile = S{.warps = 4, .block_n = 64, .ctas_per_sm = 2,
                                     .buffering = kSingle, .warps_n = 4};
#endif

template <class T>
inline constexpr auto kStreamedTile = S{.warps = 4, .block_n = 32, .ctas_per_sm = kTallTile.ctas_per_sm,
                                        .buffering = kStreamed, .slice = 256 / sizeof(T),
                                        .result = 512 / sizeof(T)};

template <class T>
constexpr core::Kernel kAnySparseBackward =
    sparse_backward<T, kWidestKeys, kStreamedTile<T>, kStreamedTile<T>, kStreamedTile<T>>();

template <class T>
constexpr core::Kernel kSparseBackwardKernels[] = {
    sparse_backward<T, 128, kTallTile, kTallTile>(),
    sparse_backward<T, 128, kShortTile, kTallTile>(0.45),
    sparse_backward<T, 256, kShortTile, kShortTile>(),
    kAnySparseBackward<T>,
};
// clang-format on

}  // namespace anyattn::portable

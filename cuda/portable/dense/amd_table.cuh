// The portable kernels of AMD's cards. The shapes were chosen to fit, and nothing was timed.
//
// A compute unit has 64 KiB of LDS in all, and a copy does not run ahead. So a second CTA on the
// unit is worth more than a second buffer.
#pragma once

#include "portable/dense/launch.cuh"
#include "portable/rows.cuh"

namespace anyattn::portable {

// clang-format off
template <class T>
constexpr core::Kernel kPlainKernels[] = {
    forward<T, kPlain, 32,
        S{.warps = 4, .m_tiles = 2, .block_n = 64, .ctas_per_sm = 2, .buffering = kSingle}>(),
    forward<T, kPlain, 64,
        S{.warps = 4, .m_tiles = 2, .block_n = 32, .ctas_per_sm = 2, .buffering = kSingle}>(),
    forward<T, kPlain, 128,
        S{.warps = 4, .m_tiles = 2, .block_n = 32, .ctas_per_sm = 1, .buffering = kSingle}>(),
    fused_backward<T, kPlain, 32,
        S{.warps = 4, .m_tiles = 2, .block_n = 32, .ctas_per_sm = 2, .buffering = kSingle}>(),
    fused_backward<T, kPlain, 64,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kSingle}>(),
    fused_backward<T, kPlain, 128,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 1, .buffering = kSingle}>(),
};

template <class T>
constexpr core::Kernel kGeneralKernels[] = {
    split_backward<T, 64,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kSingle},
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kSingle}>(),
    split_backward<T, 128,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 1, .buffering = kSingle},
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 1, .buffering = kSingle}>(),
};

template <class T>
constexpr core::Kernel kShortKernels[] = {
    short_forward<T, 64, S{.warps = 1, .block_n = 16, .ctas_per_sm = 2, .buffering = kSingle}>(),
    short_backward<T, 64, S{.warps = 1, .block_n = 16, .ctas_per_sm = 2, .buffering = kSingle}>(),
};

inline constexpr auto kWide = S{.warps = 4, .block_n = 32, .ctas_per_sm = 1, .buffering = kStreamed,
                                .slice = 128, .result = 256};

template <class T>
constexpr core::Kernel kCommonKernels[] = {
    forward<T, kGeneral, 64,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kSingle}>(),
    forward<T, kGeneral, 128,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 1, .buffering = kSingle}>(),
    forward<T, kGeneral, 256,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 1, .buffering = kSliced, .slice = 128}>(),
    forward<T, kGeneral, kWidestKeys, kWide>(),
    split_backward<T, kWidestKeys, kWide, kWide, kWide>(),
    jvp<T, 64, S{.warps = 4, .block_n = 32, .ctas_per_sm = 1, .buffering = kSliced}>(),
    jvp<T, kWidestKeys,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 1, .buffering = kStreamed, .slice = 64,
          .result = 128}>(),
};

inline constexpr auto kWideFloats = S{.warps = 4, .block_n = 32, .ctas_per_sm = 1,
                                      .buffering = kStreamed, .slice = 64, .result = 128};

template <class T>
constexpr core::Kernel kFloat32Kernels[] = {
    forward<T, kGeneral, 32,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kSingle}>(),
    forward<T, kGeneral, 64,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 1, .buffering = kSingle}>(),
    forward<T, kGeneral, kWidestKeys, kWideFloats>(),
    split_backward<T, 32,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kSingle},
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kSingle}>(),
    split_backward<T, 64,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 1, .buffering = kSingle},
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 1, .buffering = kSingle}>(),
    split_backward<T, kWidestKeys, kWideFloats, kWideFloats, kWideFloats>(),
    jvp<T, kWidestKeys,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 1, .buffering = kStreamed, .slice = 32,
          .result = 64}>(),
};
// clang-format on

}  // namespace anyattn::portable

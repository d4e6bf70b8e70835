// The portable kernels of NVIDIA's cards. The speeds were measured on an H100.
#pragma once

#include "portable/dense/launch.cuh"
#include "portable/rows.cuh"

namespace anyattn::portable {

// clang-format off
template <class T>
constexpr core::Kernel kPlainKernels[] = {
    forward<T, kPlain, 32,
        S{.warps = 4, .m_tiles = 2, .block_n = 128, .ctas_per_sm = 2, .buffering = kDouble}>(),
    forward<T, kPlain, 64,
        S{.warps = 4, .m_tiles = 2, .block_n = 128, .ctas_per_sm = 2, .buffering = kSliced}>(),
    forward<T, kPlain, 64,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 4, .buffering = kDouble}>(0.91),
    forward<T, kPlain, 96,
        S{.warps = 4, .m_tiles = 2, .block_n = 64, .ctas_per_sm = 2, .buffering = kDouble}>(),
    forward<T, kPlain, 128,
        S{.warps = 4, .m_tiles = 2, .block_n = 64, .ctas_per_sm = 2, .buffering = kSliced}>(),
    forward<T, kPlain, 128,
        S{.warps = 4, .m_tiles = 2, .block_n = 32, .ctas_per_sm = 2, .buffering = kSliced}>(0.8),
    forward<T, kPlain, 192,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kSliced}>(),
    forward<T, kPlain, 256,
        S{.warps = 4, .block_n = 48, .ctas_per_sm = 2, .buffering = kSliced}>(),
    fused_backward<T, kPlain, 32,
        S{.warps = 4, .m_tiles = 2, .block_n = 64, .ctas_per_sm = 2, .buffering = kDouble}>(),
    fused_backward<T, kPlain, 64,
        S{.warps = 4, .m_tiles = 2, .block_n = 32, .ctas_per_sm = 2, .buffering = kDouble}>(),
    fused_backward<T, kPlain, 96,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kSingle}>(),
    fused_backward<T, kPlain, 128,
        S{.warps = 8, .m_tiles = 2, .block_n = 64, .ctas_per_sm = 1, .buffering = kDouble,
          .warps_n = 2}>(),
    fused_backward<T, kPlain, 128,
        S{.warps = 4, .m_tiles = 2, .block_n = 64, .ctas_per_sm = 2, .buffering = kSingle,
          .warps_n = 2}>(1.04),
    fused_backward<T, kPlain, 256,
        S{.warps = 8, .m_tiles = 2, .block_n = 64, .ctas_per_sm = 1, .buffering = kSingle,
          .warps_n = 4}>(),
    fused_backward<T, kPlain, 256,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kSingle, .warps_n = 2}>(0.8),
};

inline constexpr auto kWide = S{.warps = 8, .block_n = 64, .ctas_per_sm = 1, .buffering = kStreamed,
                                .slice = 128, .result = 256};
inline constexpr auto kWideIn64K = S{.warps = 4, .block_n = 32, .ctas_per_sm = 2,
                                     .buffering = kStreamed, .slice = 128, .result = 256};

template <class T>
constexpr core::Kernel kGeneralKernels[] = {
    fused_backward<T, kGeneral, 64,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kDouble}>(),
    split_backward<T, 64,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kDouble},
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kDouble}>(),
    fused_backward<T, kGeneral, 128,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kDouble}>(),
    split_backward<T, 128,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kDouble},
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kDouble}>(),
    split_backward<T, kWidestKeys, kWide, kWide, kWide>(),
    split_backward<T, kWidestKeys, kWideIn64K, kWideIn64K, kWideIn64K>(0.5),
    jvp<T, 64, S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kSliced}>(),
    jvp<T, 128, S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kSliced}>(),
};

// From here on they also serve Hopper: for short sequences, pages, wide heads and float32.
template <class T>
constexpr core::Kernel kShortKernels[] = {
    short_forward<T, 64, S{.warps = 1, .block_n = 32, .ctas_per_sm = 16, .buffering = kSingle}>(),
    short_forward<T, 128, S{.warps = 1, .block_n = 16, .ctas_per_sm = 12, .buffering = kSingle}>(),
    whole_backward<T, 64, S{.warps = 4, .block_n = 32, .ctas_per_sm = 4, .buffering = kDouble}>(),
    short_backward<T, 64, S{.warps = 1, .block_n = 16, .ctas_per_sm = 12, .buffering = kSingle}>(),
    short_backward<T, 128, S{.warps = 1, .block_n = 16, .ctas_per_sm = 8, .buffering = kSingle}>(),
};

template <class T>
constexpr core::Kernel kCommonKernels[] = {
    forward<T, kGeneral, 64,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 3, .buffering = kSliced}>(),
    forward<T, kGeneral, 128,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kSliced}>(),
    forward<T, kGeneral, 256,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kSliced}>(),
    forward<T, kGeneral, 512,
        S{.warps = 8, .block_n = 64, .ctas_per_sm = 1, .buffering = kSliced, .slice = 256,
          .result = 256}>(),
    forward<T, kGeneral, kWidestKeys, kWide>(),
    forward<T, kGeneral, kWidestKeys, kWideIn64K>(0.5),
    jvp<T, kWidestKeys,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kStreamed, .slice = 64,
          .result = 128}>(),
};

inline constexpr auto kWideFloats = S{.warps = 4, .block_n = 32, .ctas_per_sm = 2,
                                      .buffering = kStreamed, .slice = 64, .result = 128};

template <class T>
constexpr core::Kernel kFloat32Kernels[] = {
    forward<T, kGeneral, 32,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 3, .buffering = kSliced}>(),
    forward<T, kGeneral, 64,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kSliced}>(),
    forward<T, kGeneral, 128,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kSliced, .slice = 64}>(),
    forward<T, kGeneral, kWidestKeys, kWideFloats>(),
    split_backward<T, 32,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kDouble},
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kDouble}>(),
    split_backward<T, 64,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kDouble},
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kDouble}>(),
    split_backward<T, kWidestKeys, kWideFloats, kWideFloats, kWideFloats>(),
    jvp<T, kWidestKeys,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kStreamed, .slice = 32,
          .result = 128}>(),
};
// clang-format on

}  // namespace anyattn::portable

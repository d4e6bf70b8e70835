// The split-KV kernels. NVIDIA's speeds were measured on an H100. AMD's shapes were chosen to fit,
// and nothing was timed.
#pragma once

#include "portable/rows.cuh"
#include "portable/split_kv/launch.cuh"

namespace anyattn::portable {

using Traits = core::SplitKvTraits;

/// For tiles of 32 rows or more, whose products take about as long as reading their keys.
inline constexpr Traits kLarge{.saturating_ctas = 2, .memory_cost = 100, .light_cost = 70};

// clang-format off
#ifdef ANYATTN_WITH_HIP
template <class T>
constexpr core::Kernel kDecodingKernels[] = {
    split_kv<T, T, 64,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kSingle, .warps_n = 4},
        Traits{.saturating_ctas = 2}>(),
    split_kv<T, T, 128,
        S{.warps = 2, .block_n = 32, .ctas_per_sm = 2, .buffering = kSingle, .warps_n = 2},
        Traits{.saturating_ctas = 2}>(),
    split_kv<T, T, 256,
        S{.warps = 2, .block_n = 32, .ctas_per_sm = 1, .buffering = kSingle, .warps_n = 2},
        Traits{.saturating_ctas = 1}>(),
    split_kv<T, T, 576,
        S{.warps = 4, .block_n = 16, .ctas_per_sm = 1, .buffering = kSingle, .warps_n = 4,
          .result = 512},
        Traits{.saturating_ctas = 1, .mla = true}>(),
    split_kv<T, T, 576,
        S{.warps = 4, .block_n = 16, .ctas_per_sm = 1, .buffering = kSingle, .warps_n = 4,
          .result = 512},
        Traits{.saturating_ctas = 1}>(0.5),
    split_kv<T, fp8, 64,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kSingle, .warps_n = 4},
        Traits{.saturating_ctas = 2}>(),
    split_kv<T, fp8, 128,
        S{.warps = 2, .block_n = 32, .ctas_per_sm = 2, .buffering = kSingle, .warps_n = 2},
        Traits{.saturating_ctas = 2}>(),
    split_kv<T, fp8, 256,
        S{.warps = 2, .block_n = 32, .ctas_per_sm = 1, .buffering = kSingle, .warps_n = 2},
        Traits{.saturating_ctas = 1}>(),
    split_kv<T, fp8, 576,
        S{.warps = 4, .block_n = 16, .ctas_per_sm = 1, .buffering = kSingle, .warps_n = 4,
          .result = 512},
        Traits{.saturating_ctas = 1, .mla = true}>(),
};

template <class T>
constexpr core::Kernel kPrefillKernels[] = {
    split_kv<T, T, 64,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kSingle}, kLarge>(0.6),
    split_kv<T, T, 128,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kSingle}, kLarge>(0.6),
    sparse<T, T, 128, S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kSingle}>(0.6),
};

template <class T>
constexpr core::Kernel kSparseKernels[] = {
    sparse<T, T, 128,
        S{.warps = 2, .block_n = 32, .ctas_per_sm = 2, .buffering = kSingle, .warps_n = 2}>(),
    sparse<T, T, 576,
        S{.warps = 4, .block_n = 16, .ctas_per_sm = 1, .buffering = kSingle, .warps_n = 4,
          .result = 512}>(),
    sparse<T, fp8, 256,
        S{.warps = 2, .block_n = 32, .ctas_per_sm = 1, .buffering = kSingle, .warps_n = 2}>(),
    core::as_sparse(split_kv<T, fp8, 576,
        S{.warps = 4, .block_n = 16, .ctas_per_sm = 1, .buffering = kSingle, .warps_n = 4,
          .result = 512},
        Traits{.mla = true}, true>()),
};

template <class T>
constexpr core::Kernel kFloat32SplitKvKernels[] = {
    split_kv<T, T, 64,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 1, .buffering = kSingle}, kLarge>(),
    split_kv<T, T, 256,
        S{.warps = 2, .block_n = 32, .ctas_per_sm = 1, .buffering = kSliced, .slice = 64}, kLarge>(),
    sparse<T, T, 256,
        S{.warps = 2, .block_n = 32, .ctas_per_sm = 1, .buffering = kSliced, .slice = 64}>(),
};
#else
template <class T>
constexpr core::Kernel kDecodingKernels[] = {
    split_kv<T, T, 64,
        S{.warps = 4, .block_n = 128, .ctas_per_sm = 2, .buffering = kDouble, .warps_n = 4,
          .ahead = 2},
        Traits{.saturating_ctas = 1}>(),
    split_kv<T, T, 128,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kDouble, .warps_n = 4,
          .ahead = 2},
        Traits{.saturating_ctas = 1}>(),
    split_kv<T, T, 256,
        S{.warps = 2, .block_n = 32, .ctas_per_sm = 2, .buffering = kDouble, .warps_n = 2,
          .ahead = 2},
        Traits{.saturating_ctas = 1}>(),
    split_kv<T, T, 576,
        S{.warps = 4, .block_n = 16, .ctas_per_sm = 2, .buffering = kDouble, .warps_n = 4,
          .result = 512},
        Traits{.saturating_ctas = 2}>(0.5),
    split_kv<T, fp8, 64,
        S{.warps = 4, .block_n = 128, .ctas_per_sm = 2, .buffering = kDouble, .warps_n = 4},
        Traits{.saturating_ctas = 2}>(),
    split_kv<T, fp8, 128,
        S{.warps = 1, .block_n = 16, .ctas_per_sm = 8, .buffering = kDouble, .ahead = 2},
        Traits{.saturating_ctas = 8}>(),
    split_kv<T, fp8, 128,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kDouble, .warps_n = 4,
          .ahead = 2},
        Traits{.saturating_ctas = 2}>(0.9),
    split_kv<T, fp8, 256,
        S{.warps = 2, .block_n = 32, .ctas_per_sm = 3, .buffering = kDouble, .warps_n = 2},
        Traits{.saturating_ctas = 3}>(),
    split_kv<T, fp8, 576,
        S{.warps = 2, .block_n = 16, .ctas_per_sm = 2, .buffering = kDouble, .warps_n = 2,
          .result = 512},
        Traits{.saturating_ctas = 2}>(0.5),
};

template <class T>
constexpr core::Kernel kPrefillKernels[] = {
    // Decoding that Hopper has no need of: MLA, and within 99 KiB.
    split_kv<T, T, 576,
        S{.warps = 2, .block_n = 16, .ctas_per_sm = 4, .buffering = kDouble, .warps_n = 2,
          .result = 512},
        Traits{.saturating_ctas = 4, .mla = true}>(),
    split_kv<T, fp8, 576,
        S{.warps = 2, .block_n = 16, .ctas_per_sm = 4, .buffering = kDouble, .warps_n = 2,
          .result = 512},
        Traits{.saturating_ctas = 4, .mla = true}>(),
    split_kv<T, T, 128,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 1, .buffering = kDouble, .warps_n = 4},
        Traits{.saturating_ctas = 1}>(0.9),
    split_kv<T, T, 256,
        S{.warps = 2, .block_n = 32, .ctas_per_sm = 1, .buffering = kDouble, .warps_n = 2},
        Traits{.saturating_ctas = 1}>(0.9),
    split_kv<T, T, 64,
        S{.warps = 4, .m_tiles = 2, .block_n = 64, .ctas_per_sm = 2, .buffering = kDouble},
        kLarge>(0.6),
    split_kv<T, T, 128,
        S{.warps = 4, .m_tiles = 2, .block_n = 48, .ctas_per_sm = 2, .buffering = kSliced},
        kLarge>(0.6),
    split_kv<T, T, 256,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kSliced}, kLarge>(0.6),
    split_kv<T, fp8, 64,
        S{.warps = 4, .m_tiles = 2, .block_n = 64, .ctas_per_sm = 2, .buffering = kDouble},
        kLarge>(0.6),
    split_kv<T, fp8, 128,
        S{.warps = 4, .m_tiles = 2, .block_n = 32, .ctas_per_sm = 2, .buffering = kDouble},
        kLarge>(0.6),
    split_kv<T, fp8, 256,
        S{.warps = 4, .block_n = 16, .ctas_per_sm = 2, .buffering = kDouble}, kLarge>(0.6),
    sparse<T, T, 128, S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kSliced}>(0.6),
};

template <class T>
constexpr core::Kernel kSparseKernels[] = {
    sparse<T, T, 128,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 3, .buffering = kDouble, .warps_n = 4}>(),
    sparse<T, T, 256,
        S{.warps = 2, .block_n = 32, .ctas_per_sm = 3, .buffering = kDouble, .warps_n = 2}>(),
    sparse<T, T, 576,
        S{.warps = 4, .block_n = 16, .ctas_per_sm = 2, .buffering = kDouble, .warps_n = 4,
          .result = 512}>(),
    sparse<T, fp8, 256,
        S{.warps = 2, .block_n = 32, .ctas_per_sm = 2, .buffering = kDouble, .warps_n = 2}>(),
    sparse<T, fp8, 576,
        S{.warps = 2, .block_n = 16, .ctas_per_sm = 2, .buffering = kDouble, .warps_n = 2,
          .result = 512}>(),
};

template <class T>
constexpr core::Kernel kFloat32SplitKvKernels[] = {
    split_kv<T, T, 64,
        S{.warps = 4, .block_n = 64, .ctas_per_sm = 2, .buffering = kSliced}, kLarge>(),
    split_kv<T, T, 128,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kSliced, .slice = 64}, kLarge>(),
    split_kv<T, T, 256,
        S{.warps = 4, .block_n = 32, .ctas_per_sm = 2, .buffering = kSliced, .slice = 32}, kLarge>(),
    sparse<T, T, 256,
        S{.warps = 2, .block_n = 32, .ctas_per_sm = 2, .buffering = kSliced, .slice = 32}>(),
};
#endif
// clang-format on

}  // namespace anyattn::portable

// How a portable kernel spends its registers and shared memory, and what it is launched with.
//
// As on Hopper, a CTA holds a tile of one side's rows and streams the other side's past them, and
// tensors are named for their part in the products. See attention/parts.cuh.
#pragma once

#include <cstddef>
#include <numbers>
#include <type_traits>

#include "attention/accum.cuh"
#include "attention/bias_gradient.cuh"
#include "attention/descales.cuh"
#include "attention/gradient.cuh"
#include "attention/parts.cuh"
#include "tile/products.cuh"
#include "tile/swizzled.cuh"

#ifndef ANYATTN_WITH_HIP
#include "attention/bias_stage.cuh"
#endif

namespace anyattn::portable {

using attention::Part;
using attention::Scoring;
using core::Span;

template <class T, core::Side kSide, int kColumns>
#ifdef ANYATTN_WITH_HIP  // where no copy runs ahead, and shared memory is short
using BiasFor = attention::DirectBias<kSide, kColumns>;
#else
using BiasFor = attention::BiasStage<T, kSide, kColumns>;
#endif

/// How the factors reach shared memory. See loaders.cuh.
enum class Buffering {
  kSingle,    ///< Whole blocks of columns, into one buffer
  kDouble,    ///< The same, into one more for each block that is fetched ahead
  kSliced,    ///< One tensor's slice of a block at a time
  kStreamed,  ///< The same, and the rows' slice comes again with each. It takes any head size.
};

struct Shape {
  int warps;
  int m_tiles = 1;  ///< A warp has this many times 16 rows
  int block_n;      ///< The columns in a block
  int ctas_per_sm;  ///< The CTAs that a multiprocessor's registers must hold
  Buffering buffering;
  /// The warps that share rows. They divide the columns to make the scores, and then the head to
  /// sum over them, so the scores pass between them through shared memory.
  int warps_n = 1;
  int slice = 0;   ///< Of the head, if not all of it
  int result = 0;  ///< Likewise: what a CTA computes. Others recompute its scores for the rest.
  int ahead = 1;   ///< With kDouble, the blocks in flight. More need a mainloop that skips none.
};

/// The forward pass, in the terms of attention::Computing.
struct Attending {
  static constexpr bool kOfKeys = false, kNeedsDs = false, kValues = true, kAddsDq = false;
  static constexpr core::Side kSide = core::Side::kQueries;
};

/// Forward mode.
struct Tangents : Attending {};

/// The forward pass for packed rows and split keys. The `warps_n` warps that share rows then each
/// attend to their own columns, and pool their results at the end. If those are too wide for that,
/// each makes all the scores and part of them.
struct Decoding : Attending {};

/// MLA: v is the start of k, and is not copied again.
struct Mla : Decoding {};

/// The backward pass of sequences that fit one tile. dQ is then whole, and is stored.
struct WholeSequences : attention::Computing<attention::Gradients::kKV> {};

/// What a kernel is launched with. No AMD card would take more than 64 KiB.
template <class Memory>
constexpr size_t shared_bytes_for() {
#ifdef ANYATTN_WITH_HIP
  static_assert(sizeof(Memory) <= 64 * 1024);
#endif
  return sizeof(Memory);
}

template <bool kExists, class Member>
using If = std::conditional_t<kExists, Member, std::byte>;

/// Whether each Part of a paged cache can be copied as it lies, in 16-byte vectors. Any other
/// tensor is first made so.
template <class Stored>
struct Vectorized {
  bool parts[2];

  explicit Vectorized(const core::Problem& p) {
    const bool as_stored = p.k.dtype == attention::kDTypeOf<Stored>;
    parts[Part::kQk] = as_stored && p.k.is_vectorized(p.dim);
    parts[Part::kVDo] = as_stored && p.v.is_vectorized(p.value_dim);
  }
};

template <class Element, int kHeadDim, class Results, Shape kShape, Scoring kScoring>
struct KernelConfig : Results {
  using T = Element;
  using Stored = T;  ///< What the columns are copied as
  using Results::kOfKeys, Results::kNeedsDs, Results::kValues, Results::kAddsDq, Results::kSide;
  static constexpr bool kForward = std::is_base_of_v<Attending, Results>;
  static constexpr bool kDecodes = std::is_base_of_v<Decoding, Results>;
  static constexpr bool kJvp = std::is_same_v<Results, Tangents>;
  static constexpr bool kStoresDq = std::is_same_v<Results, WholeSequences>;
  static constexpr bool kSparse = false;  ///< See SplitKv
  static constexpr bool kGeneral = kScoring == attention::kGeneral;
  static constexpr Buffering kBuffering = kShape.buffering;
  static constexpr int kAhead = kShape.ahead;
  static constexpr int kWarps = kShape.warps, kThreads = kWarps * isa::kLanes;
  static constexpr int kMTiles = kShape.m_tiles, kWarpsN = kShape.warps_n,
                       kCtasPerSm = kShape.ctas_per_sm;
  static constexpr int kWarpRows = kMTiles * tile::kWarpRows, kRows = kWarps / kWarpsN * kWarpRows;
  static constexpr int kDim = kHeadDim, kSlice = kShape.slice > 0 ? kShape.slice : kDim;
  static constexpr int kResult = kShape.result > 0 ? kShape.result : kDim;
  static constexpr bool kPools = kDecodes && kWarpsN > 1 && kResult <= 256;
  static constexpr int kColumns = kShape.block_n;
  static constexpr int kWarpColumns = kDecodes && !kPools ? kColumns : kColumns / kWarpsN;
  static constexpr int kWarpResult = kPools ? kResult : kResult / kWarpsN;
  static constexpr bool kMakesDbias = kGeneral && !kForward && !kOfKeys;
  static constexpr bool kTakesPages = kDecodes || (kGeneral && kForward && !kJvp);
  static constexpr bool kValuesInKeys = std::is_same_v<Results, Mla>;
  static constexpr attention::AccumOrder kAccumOrder = attention::AccumOrder::kByValue;
  static_assert(!kGeneral || (kMTiles == 1 && kWarpsN == 1));
  static_assert(kAhead == 1 || kDecodes);

  using Bias = std::conditional_t<kAddsDq, attention::NoBias, BiasFor<T, kSide, kColumns>>;
  using Terms = attention::PolicyFor<kScoring, T, kSide, kRows, kColumns, Bias>;
  using Policy = std::conditional_t<kForward && !kJvp, attention::WithDescales<Terms>, Terms>;
  using Work = typename Policy::Work;
  using Scheduler = std::conditional_t<kMakesDbias, attention::OrderedTileScheduler<kRows>,
                                       attention::TileScheduler<kSide, kRows>>;
  using Scores = tile::Accumulator<kWarpColumns>[kMTiles];
  using Operand = tile::Fragment<T, kWarpColumns>[kMTiles];
  using Result = tile::Accumulator<kWarpResult>[kMTiles];

  /// One thread works it out, and the others read it from shared memory as they need it.
  struct Job {
    Work work;
    Span seen;  ///< The work's columns that are not padding
    /// The first token of the sequence, or of a paged cache, in each Part.
    const T* rows[2];
    const void* columns[2];
    const attention::LseDelta* lse_delta;
    attention::AccumFragment* dq;  ///< That of the first block
    bool last;                     ///< Of the CTA's sources
  };

  struct Params {
    core::Problem problem;
    Scheduler scheduler;
    attention::BiasGradient<T> dbias;
    typename Policy::Params policy{problem};
    attention::Scale softmax_scale = attention::Scale::of(policy.scale);
    float scale = attention::narrowed(problem.scale);
    float scale_log2 = attention::narrowed(policy.scale * std::numbers::log2e);
    tile::Multiplier<T> multiplier{problem.tf32};
    Vectorized<T> vectorized{problem};

    explicit Params(const core::Launch& launch)
        : problem(launch.problem), scheduler(launch), dbias(launch) {}
  };

  /// This warp's first row, in sixteens and in ones, and its place among the warps that share those
  /// rows.
  ANYATTN_DEVICE static int first_share() { return threadIdx.x / isa::kLanes / kWarpsN * kMTiles; }
  ANYATTN_DEVICE static int first_row() { return first_share() * tile::kWarpRows; }
  ANYATTN_DEVICE static int warp_n() { return threadIdx.x / isa::kLanes % kWarpsN; }
  ANYATTN_DEVICE static int first_column() {
    return kWarpColumns < kColumns ? warp_n() * kWarpColumns : 0;
  }
  /// The first of the head's elements that this CTA computes.
  ANYATTN_DEVICE static int first_result() { return kResult < kDim ? blockIdx.y * kResult : 0; }

  static void launch(const core::Launch& launch);
};

}  // namespace anyattn::portable

// What the portable shared-bias kernels have in common. As on Hopper, a CTA holds a tile of rows
// for each sequence of a bias group, and a warp takes a step for each with one block of the bias.
// That comes from L2 straight to its registers.
#pragma once

#include <numbers>

#include "attention/accum.cuh"
#include "attention/bias_group.cuh"
#include "attention/gradient.cuh"
#include "attention/packed_bias.cuh"
#include "attention/parts.cuh"
#include "attention/real.cuh"
#include "attention/store.cuh"
#include "tile/copying.cuh"
#include "tile/products.cuh"

namespace anyattn::portable {

using attention::Part;
using attention::SharedBiasResults;

struct SharedBiasShape {
  int sequences;
  int m_tiles;  ///< A warp has this many times 16 rows
  int block_n;  ///< The columns in a block: 32 or 64
  int ctas_per_sm;
};

template <class Element, int kHeadDim, SharedBiasResults kComputed, SharedBiasShape kShape>
struct SharedBias : attention::SharedBiasPass<kComputed> {
  using T = Element;
  using Pass = attention::SharedBiasPass<kComputed>;
  using Pass::kResults, Pass::kForward, Pass::kOfKeys, Pass::kSide;
  static constexpr int kDim = kHeadDim, kSequences = kShape.sequences, kMTiles = kShape.m_tiles;
  static constexpr int kWarps = 4, kThreads = kWarps * isa::kLanes, kCtasPerSm = kShape.ctas_per_sm;
  static constexpr int kRows = kWarps * kMTiles * tile::kWarpRows, kColumns = kShape.block_n;
  static constexpr attention::AccumOrder kAccumOrder = attention::AccumOrder::kByValue;

  using Scheduler = attention::BiasGroupScheduler<kSide, kRows, kSequences>;

  /// One sequence's part of one side. The forward pass needs only Q of the queries.
  template <int kTokens, bool kQueries>
  struct Tiles {
    static constexpr int kParts = kForward && kQueries ? 1 : 2;
    static constexpr bool kHasLseDelta = kQueries && !kForward;

    tile::Swizzled<T, kTokens, kDim> parts[kParts];
    attention::LseDelta lse_delta[kHasLseDelta ? kTokens : 1];
  };
  using RowTiles = Tiles<kRows, !kOfKeys>;
  using ColumnTiles = Tiles<kColumns, kOfKeys>;

  struct Shared {
    RowTiles rows[kSequences];
    ColumnTiles columns[2][kSequences];
    attention::BiasGroup<kSequences> bias_group;
    bool is_last;  ///< Of the CTA's bias groups
  };

  struct Params {
    core::Problem problem;
    Scheduler scheduler;
    attention::BiasLayout bias{problem, kSide, kColumns};
    float scale = attention::narrowed(problem.scale);
    float scale_log2 = attention::narrowed(problem.scale * std::numbers::log2e);
  };

  static void launch(const core::Launch& launch);
};

template <class Config>
class SharedBiasCta {
 protected:
  using T = typename Config::T;
  using ColumnTiles = typename Config::ColumnTiles;
  static constexpr int kSequences = Config::kSequences, kMTiles = Config::kMTiles;
  static constexpr int kColumns = Config::kColumns, kDim = Config::kDim;
  using Scores = tile::Accumulator<kColumns>[kMTiles];
  using Operand = tile::Fragment<T, kColumns>[kMTiles];
  using Result = tile::Accumulator<kDim>[kMTiles];

 public:
  ANYATTN_DEVICE SharedBiasCta(const typename Config::Params& p, typename Config::Shared& shared)
      : p_(p), shared_(shared), group_(shared.bias_group) {}

 protected:
  struct Block {
    const ColumnTiles* columns;  ///< Of each sequence
    uint32_t first;
    Scores bias;
  };

  /// Calls visit(block, read_next_bias) for each block that any sequence sees, if the warp has
  /// rows. It must call that as soon as it has no more use for the bias.
  template <class Visit>
  ANYATTN_DEVICE void for_each_block(Visit visit) const {
    const core::Problem& problem = p_.problem;
    const uint32_t count = Config::kOfKeys ? problem.queries : problem.keys;
    const auto next_seen = [&](uint32_t from) {
      return group_.template next_seen<Config::kSide, kColumns>(from, problem);
    };
    uint32_t first = next_seen(0);
    if (first >= count || !has_seen_rows()) return;
    copy(shared_.rows, Config::kOfKeys, group_.rows.begin);
    copy(shared_.columns[0], !Config::kOfKeys, first);
    const bool has_rows = isa::uniform(first_row() < group_.rows.size());
    const uint4* bias =
        reinterpret_cast<const uint4*>(problem.packed_bias.row(group_.batch(0), 0, group_.head)) +
        isa::lane_index();
    PackedBias packed;
    if (has_rows) read(bias, first, packed);
#pragma unroll 1
    for (int stage = 0; first < count; stage ^= 1) {
      const uint32_t next = next_seen(first + kColumns);
      isa::wait_for_committed<0>();
      __syncthreads();
      if (next < count) copy(shared_.columns[stage ^ 1], !Config::kOfKeys, next);
      if (has_rows) {
        Block block{shared_.columns[stage], first};
#pragma unroll
        for (int i = 0; i < kMTiles; ++i) {
          const auto vector = [&](int plane, int patch) -> const uint4& {
            return packed[plane][i][patch];
          };
          attention::unpack_bias<T>(p_.bias.planes == 2, vector, block.bias[i]);
        }
        visit(block, [&] { read(bias, next < count ? next : first, packed); });
      }
      first = next;
    }
  }

  /// The rows' part times the columns'.
  ANYATTN_DEVICE void score(Scores& scores, const Block& block, int sequence, Part part) const {
    tile::Multiplier<T>::template add_rounded<kDim, kColumns>(
        scores, tile::left_in(shared_.rows[sequence].parts[part], first_row()),
        tile::right_in_transposed(block.columns[sequence].parts[part]));
  }

  ANYATTN_DEVICE static void sum(Result& result, const Operand& left, const Block& block,
                                 int sequence, Part part) {
    tile::Multiplier<T>::template add_rounded<kColumns, kDim>(
        result, tile::left_in(left), tile::right_in(block.columns[sequence].parts[part]));
  }

  /// From Q K^T to base-2 exponents.
  ANYATTN_DEVICE void add_bias(Scores& scores, const Block& block) const {
#pragma unroll
    for (int i = 0; i < kMTiles; ++i)
      scores[i].transform([&](float x, int half, int n) {
        return fmaf(x, p_.scale_log2, block.bias[i].at(half, n));
      });
  }

  /// On the query side.
  ANYATTN_DEVICE void mask(Scores& scores, uint64_t keys, float filler) const {
    if (isa::all_lanes(keys == UINT64_MAX >> (64 - kColumns))) return;
    uint32_t words[kColumns / 32];
#pragma unroll
    for (int i = 0; i < kColumns / 32; ++i) words[i] = keys >> 32 * i;
    const auto shown = attention::Mask<kColumns>::of_columns(words);
#pragma unroll
    for (int i = 0; i < kMTiles; ++i) shown.apply(scores[i], filler);
  }

  ANYATTN_DEVICE static int first_row(int m_tile = 0) {
    return (isa::warp_index() * kMTiles + m_tile) * tile::kWarpRows;
  }

  /// It has no rows past the last.
  ANYATTN_DEVICE tile::TileCoord rows_of(int sequence, int m_tile) const {
    const int first = group_.rows.begin + first_row(m_tile);
    return {group_.batch(sequence), first, group_.head,
            sequence < group_.size ? min(group_.rows.end - first, tile::kWarpRows) : 0};
  }

  const typename Config::Params& p_;
  typename Config::Shared& shared_;
  const attention::BiasGroup<kSequences>& group_;

 private:
  static constexpr int kPatches = kColumns / attention::BiasLayout::kPatch;
  using PackedBias = uint4[2][kMTiles][kPatches];

  ANYATTN_DEVICE bool has_seen_rows() const {
    bool seen = !Config::kOfKeys;
    for (int first = group_.rows.begin; !seen && first < group_.rows.end;
         first += attention::kMaskBlock)
      seen = group_.template sees_any<attention::kMaskBlock>(first);
    return seen;
  }

  ANYATTN_DEVICE void read(const uint4* bias, uint32_t column, PackedBias& to) const {
    const uint4* from =
        isa::in_global(bias) + p_.bias.place(group_.rows.begin + first_row(), column);
#pragma unroll
    for (int plane = 0; plane < 2; ++plane, from += p_.bias.plane_size) {
      const bool exists = plane == 0 || sizeof(T) == sizeof(float) || p_.bias.planes == 2;
#pragma unroll
      for (int i = 0; i < kMTiles * kPatches; ++i)
        to[plane][i / kPatches][i % kPatches] = exists ? from[i * isa::kLanes] : uint4{};
    }
  }

  /// The sequences that the bias group lacks arrive as zeros.
  template <class Tiles>
  ANYATTN_DEVICE void copy(Tiles (&to)[kSequences], bool keys, int first) const {
    const core::Problem& problem = p_.problem;
    const int head = keys ? group_.kv_head : group_.head;
#pragma unroll
    for (int m = 0; m < kSequences; ++m) {
      const int count = m < group_.size ? (keys ? problem.keys : problem.queries) - first : 0;
#pragma unroll
      for (int part = 0; part < Tiles::kParts; ++part) {
        const core::Operand& from = attention::tensor_of(problem, keys, Part(part));
        tile::start_copy<Config::kThreads>(
            to[m].parts[part], from.row_of<const T>(group_.batch(m), first, head),
            from.strides.token, {0, count}, attention::width_of(problem, Part(part)),
            isa::shuffle_xor(threadIdx.x, 0));
      }
      if constexpr (Tiles::kHasLseDelta) {
        const auto* from = problem.lse_delta.row_of<const float>(group_.batch(m), first, head);
        tile::start_copy<Config::kThreads>(
            to[m].lse_delta, reinterpret_cast<const attention::LseDelta*>(from), count);
      }
    }
    isa::commit_copies();
  }
};

}  // namespace anyattn::portable

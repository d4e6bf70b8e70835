// What a sparse backward kernel keeps in shared memory, and what it is launched with.
//
// The query side's tokens are packed: each query with the heads that share its list and its KV
// head. They are the rows of the dq kernel, whose columns are gathered through their list. They are
// the columns of the dk and dv kernels, gathered through the transposed lists.
#pragma once

#include <numbers>

#include "attention/key_list.cuh"
#include "attention/packed_rows.cuh"
#include "attention/transposed_lists.cuh"
#include "portable/config.cuh"

namespace anyattn::portable {

/// A row or a column.
struct alignas(8) Token {
  static constexpr int kNone = -1;  ///< For padding, which is never read

  int32_t index;  ///< Within its sequence
  int32_t head;
};

template <int kCount>
struct Tokens {
  Token at[kCount];
  float slopes[kCount];  ///< ALiBi's, if the call has them and these are queries
};

template <class Element, int kHeadDim, attention::Gradients kGradients, Shape kShape>
struct SparseBackward
    : KernelConfig<Element, kHeadDim, attention::Computing<kGradients>, kShape, attention::kPlain> {
  using Base =
      KernelConfig<Element, kHeadDim, attention::Computing<kGradients>, kShape, attention::kPlain>;
  using T = Element;
  static constexpr int kRows = Base::kRows, kColumns = Base::kColumns;
  static constexpr bool kOfKeys = Base::kOfKeys;
  static_assert(kRows <= 64 && kColumns <= Base::kThreads && Base::kMTiles == 1);
  static constexpr bool kMakesDbias = !kOfKeys;

  struct Columns : Tokens<kColumns> {
    uint64_t seen_by[kColumns];  ///< A bit for each row
  };

  /// One source of a tile.
  struct Job {
    /// A block's columns are listed a step early, while a slow warp may still be a step behind.
    static constexpr uint32_t kListed = 3;

    attention::PackedRows results;  ///< The tile's rows, padding included
    core::Sequence sequence;        ///< Seen from the columns' side
    int32_t column_head;            ///< The first
    attention::KeyList list;        ///< On the query side
    uint32_t first_item, places;    ///< On the key side: its columns, end to end
    uint32_t hidden_rows[2];        ///< Likewise: a bit for each key that a mask of keys hides
    Tokens<kRows> rows;
    Columns listed[kListed];

    ANYATTN_DEVICE const Columns& columns(uint32_t block) const { return listed[block % kListed]; }
  };

  struct Params {
    core::Problem problem;
    attention::TransposedLists lists;
    uint32_t first_tile = 0;
    attention::Terms terms{problem};
    bool has_terms = terms.capped || problem.bias.present || problem.alibi_slopes.present;
    /// Whether something that `Columns::seen_by` leaves out hides scores.
    bool hides_by_score = (problem.mask.present && !core::masks_only_keys(problem)) ||
                          (!kOfKeys && problem.has_key_range());
    float scale = attention::narrowed(problem.scale);
    float scale_log2 = attention::narrowed(terms.scale * std::numbers::log2e);
    tile::Multiplier<T> multiplier{problem.tf32};
    core::Divisor key_block{core::block_tokens(problem, core::Side::kKeys)};
    core::Divisor list_rows{core::block_tokens(problem, core::Side::kQueries) *
                            lists.share.value()};

    // The query side's tile indices count through these, fastest first, and then the batch.
    core::Divisor tiles_per_list{core::ceil_div<int64_t>(list_rows.value(), kRows)};
    core::Divisor query_blocks{lists.most_lists};
    core::Divisor head_sets{problem.heads / lists.share.value()};
    core::Divisor batch_inner{problem.batch.inner};

    explicit Params(const core::Launch& launch) : problem(launch.problem), lists(launch) {}
  };

  static void launch(const core::Launch& launch);
};

}  // namespace anyattn::portable

// The options that change or hide scores, where each row and each column has a position of its own.
#pragma once

#include "attention/bias.cuh"
#include "attention/mask.cuh"
#include "portable/sparse/config.cuh"

namespace anyattn::portable {

/// For a warp's part of one block.
template <class Config>
class ListedScores {
  using T = typename Config::T;
  using Scores = tile::Accumulator<Config::kWarpColumns>;
  using Mask = attention::Mask<Config::kWarpColumns>;
  static constexpr bool kOfKeys = Config::kOfKeys;

 public:
  ANYATTN_DEVICE ListedScores(const typename Config::Params& p, const typename Config::Job& job,
                              int block)
      : p_(p), job_(job), columns_(job.columns(block)) {}

  // What attention::apply_policy asks for.

  ANYATTN_DEVICE void undrop(Scores&) const {}

  /// Softcap, then the bias and ALiBi. Any `dp` is multiplied by the softcap's derivative.
  template <class... Dp>
  ANYATTN_DEVICE void add_terms(Scores& scores, Dp&... dp) const {
    if (!p_.has_terms) return;
    if (p_.terms.capped) {
      // The bias comes after the cap, so its gradient does not pass through it.
      const float bend = Config::kMakesDbias && p_.problem.dbias.present ? 0 : 1;
      scores.transform([&](float x, int half, int n) {
        const float t = attention::tanh_for<T>(x * p_.terms.into_cap);
        ((dp.at(half, n) *= fmaf(-bend * t, t, 1)), ...);
        return t;
      });
    }
    if (p_.problem.bias.present) add_bias(scores);
    if (p_.problem.alibi_slopes.present) add_alibi(scores);
  }

  /// Calls use(mask) if the block has scores to hide. All lanes must.
  template <class Use>
  ANYATTN_DEVICE void with_mask(Use use) const {
    static_assert(Config::kWarpColumns <= 2 * isa::kLanes);
    constexpr uint32_t kLast = Config::kWarpColumns - 1, kAllRows = (1 << tile::kWarpRows) - 1;
    const uint32_t lane = isa::lane_index() % Config::kWarpColumns;
    const uint32_t seeing_both = rows_seeing(lane) & rows_seeing(kLast - lane);
    if (!p_.hides_by_score && isa::all_lanes(seeing_both == kAllRows)) return;
    Mask mask{};
#pragma unroll
    for (int n = 0; n < Scores::kPerRow; ++n) {
      const uint32_t rows = rows_seeing(tile::column_of(n)) >> tile::row_of(0);
#pragma unroll
      for (int half = 0; half < tile::kHalves; ++half)
        mask.visible[half] |= (rows >> tile::down(half) & 1) << n;
    }
    if (p_.hides_by_score) {
#pragma unroll
      for (int half = 0; half < tile::kHalves; ++half) {
#pragma unroll 1
        for (int n = 0; n < Scores::kPerRow; ++n) {
          if (mask.shows(half, n) && is_hidden(score_at(half, n))) mask.visible[half] ^= 1U << n;
        }
      }
    }
    use(mask);
  }

  /// Adds dS to the float32 sum of the bias's gradient. Like `add_bias`, it is a rolled loop.
  ANYATTN_DEVICE void add_to_dbias(const Scores& ds) const {
    const core::Operand& dbias = p_.problem.dbias;
    if (!dbias.present || Config::first_result() != 0) return;
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
#pragma unroll 1
      for (int i = 0; i < Scores::kPerRow; ++i) {
        const Score score = score_at(half, i);
        float term = 0;
#pragma unroll
        for (int n = 0; n < Scores::kPerRow; ++n) term = n == i ? ds.at(half, n) : term;
        if (term == 0 || !score.exists()) continue;
        float* row =
            dbias.row_of<float>(job_.results.batch, token_of(score.query), score.query.head);
        isa::add_to_global(row + score.key * dbias.strides.column, term);
      }
    }
  }

 private:
  struct Score {
    Token query;
    int key;
    float slope;

    ANYATTN_DEVICE bool exists() const { return (query.index | key) >= 0; }
  };

  ANYATTN_DEVICE Score score_at(int half, int n) const {
    const int row = Config::first_row() + tile::row_of(half);
    const int column = Config::first_column() + tile::column_of(n);
    if (kOfKeys) return {columns_.at[column], job_.rows.at[row].index, columns_.slopes[column]};
    return {job_.rows.at[row], columns_.at[column].index, job_.rows.slopes[row]};
  }

  /// A bit for each of this warp's rows.
  ANYATTN_DEVICE uint32_t rows_seeing(uint32_t column) const {
    const auto* words = &columns_.seen_by[Config::first_column() + column];
    return reinterpret_cast<const uint16_t*>(words)[Config::first_share()];
  }

  ANYATTN_DEVICE int token_of(Token query) const {
    return (kOfKeys ? job_.sequence.rows : job_.sequence.columns).first + query.index;
  }

  ANYATTN_DEVICE bool is_hidden(const Score& score) const {
    const core::Problem& p = p_.problem;
    if (!score.exists()) return true;
    const core::Batch batch = job_.results.batch;
    const int token = token_of(score.query);
    if (!kOfKeys && p.has_key_range() && !p.key_range(batch, token).contains(score.key))
      return true;
    return p.mask.present &&
           p.mask.row_of<const uint8_t>(batch, token,
                                        score.query.head)[score.key * p.mask.strides.column] == 0;
  }

  /// The loop stays rolled, to keep the kernel small, so each term finds its register by selection.
  ANYATTN_DEVICE void add_bias(Scores& scores) const {
    const core::Problem& p = p_.problem;
    scores.scale(p_.terms.into_bias);
#pragma unroll 1
    for (int i = 0; i < Scores::kPerRow; ++i) {
      const auto terms = tile::for_each_row([&](int half) {
        const Score score = score_at(half, i);
        if (!score.exists()) return 0.F;
        const int64_t at =
            p.bias.offset(job_.results.batch, token_of(score.query), score.query.head) +
            (p.flat_bias ? 0 : score.key);
        return attention::effective(
            p.bias.dtype == core::DType::kFloat32
                ? reinterpret_cast<const float*>(p.bias.data)[at]
                : static_cast<float>(reinterpret_cast<const T*>(p.bias.data)[at]));
      });
      scores.transform([&](float x, int half, int n) { return n == i ? x + terms[half] : x; });
    }
  }

  ANYATTN_DEVICE void add_alibi(Scores& scores) const {
    const int64_t shift = kOfKeys ? job_.sequence.shift : -job_.sequence.shift;
    scores.transform([&](float x, int half, int n) {
      const Score score = score_at(half, n);
      const auto distance = static_cast<float>(shift + (score.query.index - int64_t{score.key}));
      return fmaf(fabsf(distance), -score.slope, x * p_.terms.into_alibi);
    });
  }

  const typename Config::Params& p_;
  const typename Config::Job& job_;
  const typename Config::Columns& columns_;
};

}  // namespace anyattn::portable

// What happens to a block of scores between the product and the softmax, in either pass.
//
// A kernel is built with one of four policies, each of which extends the one before. The plain one
// does nothing. The masked one has `chunk`, `key_range` and `mask`, and the biased one `bias`. The
// general one does whatever the call asks for. Each option is a pass over the registers, behind a
// branch that all warps take alike. Those that are skipped still cost up to a quarter of the time,
// in misses of the instruction cache. Each math warp makes a policy for each Work, and for each
// block calls `open`, then whichever of the other steps its pass has.
#pragma once

#include <cmath>
#include <cstdint>
#include <tuple>
#include <type_traits>
#include <utility>

#include "attention/bias.cuh"
#include "attention/block_mask.cuh"
#include "attention/real.cuh"

namespace anyattn::attention {

struct PlainScores {
  static constexpr bool kMasked = false, kBiased = false, kGeneral = false;
  using Work = attention::Work;
  using Memory = NoBias;

  struct Params {
    static constexpr float gain = 1;  ///< Dropout's
    double scale;                     ///< What the softmax must still multiply the scores by

    explicit Params(const core::Problem& p) : scale(p.scale) {}
  };

  /// The query heads that one Work of the key side may have.
  ANYATTN_DEVICE static int most_heads(const core::Problem&) { return INT32_MAX; }
  ANYATTN_DEVICE static void complete(Work&, const core::Problem&) {}
  ANYATTN_DEVICE static int gap_below(int, const Work&, const core::Problem&) { return 0; }
  ANYATTN_DEVICE static bool has_gaps(const core::Problem&) { return false; }
  ANYATTN_DEVICE static auto scale_of(const Work&, auto calls) { return calls; }
  ANYATTN_DEVICE static float gain_of(const Work&, const auto&) { return 1; }

  template <class... Arguments>
  ANYATTN_DEVICE explicit PlainScores(const Arguments&...) {}
  ANYATTN_DEVICE int open(int, int) { return 0; }
  ANYATTN_DEVICE void add_terms(auto&...) {}
  ANYATTN_DEVICE void with_mask(auto) const {}
  ANYATTN_DEVICE void drop(auto&) const {}
  ANYATTN_DEVICE void undrop(auto&) const {}
  ANYATTN_DEVICE void clear_padding(const auto&...) const {}
};

template <core::Side kSide, int kRows, int kColumns>
class MaskedScores : public PlainScores {
 public:
  static constexpr bool kMasked = true;

  struct Work : attention::Work {
    BlockMask<kSide, kRows, kColumns> block_mask;
    int32_t first_seen;  ///< The first block's columns before it may be padding
  };

  ANYATTN_DEVICE static int most_heads(const core::Problem& p) {
    return p.mask.present && p.mask.strides.head != 0 ? 1 : INT32_MAX;
  }

  /// Fills in what the tile scheduler has not. It may find that no column is left.
  ANYATTN_DEVICE static void complete(Work& work, const core::Problem& p) {
    if (!work.columns.empty()) trim(work, p.sequence(kSide, work.batch()), p);
  }

  /// Blocks go from last to first. This many of those just below one are skipped.
  ANYATTN_DEVICE static int gap_below(int block, const Work& work, const core::Problem& p) {
    return work.block_mask.gap_below(block, work, p);
  }
  ANYATTN_DEVICE static bool has_gaps(const core::Problem& p) { return p.mask.present; }

  /// `rows` are the warp's that are not padding, or else the last that is not.
  ANYATTN_DEVICE MaskedScores(const core::Problem& p, const auto&, const Work& work, Span rows, int,
                              const auto&)
      : p_(p), work_(work), rows_(rows) {}

  /// Does what needs no scores, so call it while they are computed. Returns the gap below.
  ANYATTN_DEVICE int open(int block, int, bool has_masks = true) {
    block_ = block;
    mixed_ = false;
    if (!has_masks || isa::uniform(work_.block_mask.is_amid_clear(block))) return 0;
    const int gap = isa::uniform(gap_below(block, work_, p_));
    mixed_ = !isa::uniform(work_.block_mask.is_clear(rows_, columns_of(block), p_));
    if (mixed_) visible_ = work_.block_mask.mask(rows_, columns_of(block), p_);
    return gap;
  }

  /// Calls use(mask) if the block has scores to hide, besides those outside the band.
  template <class Use>
  ANYATTN_DEVICE void with_mask(Use use) const {
    if (mixed_) use(visible_);
  }

  /// Zeroes the padding that the first block starts with, which a weight of 0 would not keep out of
  /// a product. Call it for the last block opened, before its tiles are summed over.
  template <class... Tiles>
  ANYATTN_DEVICE void clear_padding(const Tiles&... tiles) const {
    const int count = isa::uniform(work_.first_seen - columns_of(block_).begin);
    if (count > 0) (tiles.clear_rows(count), ...);
  }

 protected:
  ANYATTN_DEVICE static void trim(Work& work, const core::Sequence& sequence,
                                  const core::Problem& p) {
    work.first_seen = work.columns.begin;
    work.block_mask.trim(work, sequence.chunks, p);
  }

  ANYATTN_DEVICE Span columns_of(int block) const {
    const int start = Blocks<kColumns>{work_.columns}.start_of(block);
    return {start, start + min(kColumns, work_.columns.end - start)};
  }

  const core::Problem& p_;
  const Work& work_;
  const Span rows_;
  int block_;

 private:
  bool mixed_;
  Mask<kColumns> visible_;
};

/// Each term multiplies the scores by whatever factor is still due as it is added.
struct Terms {
  float into_cap = 0, into_bias = 0, into_alibi = 0;
  double scale;  ///< What the softmax must still multiply the scores by
  bool capped, drops, masked;
  uint32_t threshold;
  float gain;

  explicit Terms(const core::Problem& p)
      : scale(p.scale),
        capped(p.softcap != 0),
        drops(p.dropout.rate > 0),
        masked(p.has_masks()),
        threshold(p.dropout.threshold()),
        gain(narrowed(p.dropout.gain())) {
    if (capped) into_cap = narrowed(std::exchange(scale, p.softcap) / p.softcap);
    if (p.bias.present) into_bias = narrowed(std::exchange(scale, 1));
    if (p.alibi_slopes.present) into_alibi = narrowed(std::exchange(scale, 1));
  }
};

template <class T, core::Side kSide, int kRows, int kColumns, class Bias>
class BiasedScores : public MaskedScores<kSide, kRows, kColumns> {
  using Base = MaskedScores<kSide, kRows, kColumns>;
  static constexpr bool kTakesBias = !std::is_same_v<Bias, NoBias>;

 public:
  static constexpr bool kBiased = true;
  using Memory = Bias;  ///< A warp's own, in shared memory
  using Params = Terms;

  struct Work : Base::Work {
    float slope;  ///< The general policy's, in what would be padding: shared memory is that full
    const std::byte* bias;
  };

  ANYATTN_DEVICE static int most_heads(const core::Problem&) { return 1; }

  ANYATTN_DEVICE static void complete(Work& work, const core::Problem& p) {
    if (!work.columns.empty()) complete(work, p.sequence(kSide, work.batch()), p);
  }

  ANYATTN_DEVICE BiasedScores(const core::Problem& p, const Terms& terms, const Work& work,
                              Span rows, int first_block, Memory& memory)
      : Base(p, terms, work, rows, first_block, memory), terms_(terms), memory_(memory) {
    fetch_bias(first_block);
  }

  ANYATTN_DEVICE int open(int block, int last_block) {
    const int gap = Base::open(block, last_block, terms_.masked);
    next_ = block - 1 - gap >= last_block ? block - 1 - gap : -1;
    return gap;
  }

  ANYATTN_DEVICE void add_terms(tile::Accumulator<kColumns>& scores, auto&...) {
    with_bias([&]<class Element>(Element) {
      memory_.template read<Element>(patch(block_), p_, [&](float bias, int half, int n) {
        scores.at(half, n) = fmaf(scores.at(half, n), terms_.into_bias, bias);
      });
    });
    if (next_ >= 0) fetch_bias(next_);
  }

 protected:
  using Base::p_, Base::rows_, Base::block_, Base::columns_of;

  ANYATTN_DEVICE static void complete(Work& work, const core::Sequence& sequence,
                                      const core::Problem& p) {
    if (p.has_masks()) {
      Base::trim(work, sequence, p);
    } else {  // the same result, without a microsecond of misses in the instruction cache
      work.first_seen = work.columns.begin;
      work.columns.begin &= -kColumns;
    }
    if (kTakesBias && p.bias.present)
      work.bias = p.bias.row(work.batch(), 0, work.template query_head<kSide>());
  }

  const Terms& terms_;

 private:
  ANYATTN_DEVICE BiasPatch patch(int block) const {
    const std::byte* head = static_cast<const Work&>(Base::work_).bias;
    if constexpr (kSide == core::Side::kKeys) {
      return {head, columns_of(block), {rows_.begin & -tile::kWarpRows, rows_.end}};
    } else {
      return {head, rows_, columns_of(block)};
    }
  }

  /// Calls use(Element{}) if there is a bias.
  template <class Use>
  ANYATTN_DEVICE void with_bias(Use use) const {
    if (!p_.bias.present) return;
    sizeof(T) == sizeof(float) || p_.bias.dtype == core::DType::kFloat32 ? use(float{}) : use(T{});
  }

  ANYATTN_DEVICE void fetch_bias(int block) {
    with_bias([&]<class Element>(Element) { memory_.template fetch<Element>(patch(block), p_); });
  }

  Memory& memory_;
  int next_;
};

/// The quick one is as accurate as 16 bits need.
template <class T>
ANYATTN_DEVICE float tanh_for(float x) {
  return sizeof(T) == sizeof(float) ? tanhf(x) : isa::tanh(x);
}

template <class T, core::Side kSide, int kRows, int kColumns, class Bias>
class GeneralScores : public BiasedScores<T, kSide, kRows, kColumns, Bias> {
  using Base = BiasedScores<T, kSide, kRows, kColumns, Bias>;
  using Base::p_, Base::rows_, Base::block_, Base::columns_of, Base::terms_;
  static constexpr bool kOfKeys = kSide == core::Side::kKeys;
  using Scores = tile::Accumulator<kColumns>;

 public:
  static constexpr bool kGeneral = true;

  struct Work : Base::Work {
    int64_t shift;
    core::DropoutHead dropout;
  };

  ANYATTN_DEVICE static void complete(Work& work, const core::Problem& p) {
    if (work.columns.empty()) return;
    const int head = work.template query_head<kSide>();
    const core::Sequence sequence = p.sequence(kSide, work.batch());
    work.shift = sequence.shift;
    Base::complete(work, sequence, p);
    if (p.alibi_slopes.present) work.slope = real_of(p.alibi_slopes, work.batch(), head);
    if (p.dropout.rate > 0) work.dropout = p.dropout_of(work.batch(), head);
  }

  using Base::Base;

  ANYATTN_DEVICE int open(int block, int last_block) {
    const int gap = Base::open(block, last_block);
    if (terms_.drops) kept_ = draw();
    return gap;
  }

  /// Softcap, then the bias and ALiBi. Any `dp` is multiplied by the softcap's derivative.
  template <class... Dp>
  ANYATTN_DEVICE void add_terms(Scores& scores, Dp&... dp) {
    if (terms_.capped) {
      // The bias comes after the cap, so its gradient does not pass through it.
      const float bend = !kOfKeys && p_.dbias.present ? 0 : 1;
      scores.transform([&](float x, int half, int n) {
        const float t = tanh_for<T>(x * terms_.into_cap);
        ((dp.at(half, n) *= fmaf(-bend * t, t, 1)), ...);
        return t;
      });
    }
    Base::add_terms(scores);
    if (p_.alibi_slopes.present) add_alibi(scores);
  }

  /// The weights that are kept are not scaled up. That is left to whoever stores their product.
  ANYATTN_DEVICE void drop(tile::Fragment<T, kColumns>& weights) const {
    if (terms_.drops) kept_.apply(weights);
  }

  /// From the gradient of the weights after dropout, to that before it.
  ANYATTN_DEVICE void undrop(Scores& dp) const {
    if (!terms_.drops) return;
    dp.scale(terms_.gain);
    kept_.apply(dp, 0);
  }

 private:
  ANYATTN_DEVICE const Work& work() const { return static_cast<const Work&>(Base::work_); }

  ANYATTN_DEVICE void add_alibi(Scores& scores) const {
    const int64_t ahead = work().shift + rows_.begin - columns_of(block_).begin;
    const float first = static_cast<float>(ahead + (tile::row_of(0) - tile::column_of(0)));
    const float slope = work().slope;
    scores.transform([&](float x, int half, int n) {
      const float distance = first + (tile::down(half) - tile::across(n));
      return fmaf(fabsf(distance), -slope, x * terms_.into_alibi);
    });
  }

  ANYATTN_DEVICE Mask<kColumns> draw() const {
    const core::DropoutWords<> rows = kOfKeys ? work().dropout.keys : work().dropout.queries;
    const core::DropoutWords<> columns = kOfKeys ? work().dropout.queries : work().dropout.keys;
    const uint32_t first_row = rows_.begin, first_column = columns_of(block_).begin;
    const auto mine = tile::for_each_row<uint32_t>(
        [&](int half) { return rows[first_row + tile::row_of(half)]; });
    const tile::PerColumn<kColumns> theirs([&](int i) { return columns[first_column + i]; });
    Mask<kColumns> kept{};
#pragma unroll
    for (int n = Scores::kPerRow - 1; n >= 0; --n) {
      const uint32_t word = theirs[n];
#pragma unroll
      for (int half = 0; half < tile::kHalves; ++half) {
        kept.visible[half] =
            isa::shift_in_greater(kept.visible[half], mine[half] * word, terms_.threshold);
      }
    }
    return kept;
  }

  Mask<kColumns> kept_;
};

enum Scoring { kPlain, kMasked, kBiased, kGeneral };

template <Scoring kScoring, class T, core::Side kSide, int kRows, int kColumns, class Bias>
using PolicyFor =
    std::tuple_element_t<kScoring, std::tuple<PlainScores, MaskedScores<kSide, kRows, kColumns>,
                                              BiasedScores<T, kSide, kRows, kColumns, Bias>,
                                              GeneralScores<T, kSide, kRows, kColumns, Bias>>>;

}  // namespace anyattn::attention

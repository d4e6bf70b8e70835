// What a math warp computes in a step, in the forward pass and in the backward.
//
// A step goes: `start_scores`, `weigh`, `start_results`. The results run on into the next step,
// whose `weigh` calls idle() once they have ended.
#pragma once

#include "attention/biased_softmax.cuh"
#include "attention/mask.cuh"
#include "hopper/strips/config.cuh"

namespace anyattn::hopper {

/// A step's mask on the query side.
template <class Config>
class KeyMask {
 public:
  ANYATTN_DEVICE explicit KeyMask(const typename Config::Step& step) : step_(step) {
    uint32_t all = UINT32_MAX;
    for (const uint32_t word : step.keys) all &= word;
    clear_ = ptx::all_lanes(all == UINT32_MAX);
  }

  ANYATTN_DEVICE void apply(tile::Accumulator<Config::kColumns>& scores, float filler) const {
    if (!clear_) attention::Mask<Config::kColumns>::of_columns(step_.keys).apply(scores, filler);
  }

 private:
  const typename Config::Step& step_;
  bool clear_;
};

/// Where a warp stands in a kernel.
template <class Config>
struct StripSeat {
  const typename Config::Params& p;
  typename Config::Shared& shared;
  const int warp;

  ANYATTN_DEVICE int group() const { return warp / tile::kGroupWarps; }
  ANYATTN_DEVICE typename Config::Own& own() const { return shared.own[warp]; }
  ANYATTN_DEVICE bool has_rows(const typename Config::Strip& strip) const {
    return ptx::uniform(warp * tile::kWarpRows < strip.rows.size());
  }
  ANYATTN_DEVICE tile::Corner rows_of(const typename Config::Strip& strip, int member) const {
    const int first = strip.rows.begin + warp * tile::kWarpRows;
    return {strip.batch(member), first, strip.head, min(strip.rows.end - first, tile::kWarpRows)};
  }
};

/// Which member's step it is, and the slots that hold its rows and its columns.
struct StripTurn {
  int member;
  uint32_t row_slot, column_slot;
};

template <class Config>
class StripForward {
  using Softmax = attention::BiasedSoftmax<typename Config::T, Config::kColumns>;
  using Scores = typename Softmax::Scores;
  using ColumnTiles = typename Config::ColumnTiles;

 public:
  struct Member {
    tile::Accumulator<Config::kValueDim> out{};
    Softmax softmax;

    ANYATTN_DEVICE void finish() { tile::finish(out); }
  };

  ANYATTN_DEVICE explicit StripForward(const StripSeat<Config>& seat) : seat_(seat) {}

  ANYATTN_DEVICE void start_scores(const typename Config::RowTiles& q, const ColumnTiles& kv) {
    tile::start_times_transposed(scores_, q.scored, kv.scored);
  }

  template <class Idle>
  ANYATTN_DEVICE void weigh(Member& member, StripTurn turn, const Scores& bias, Idle idle) {
    const KeyMask<Config> mask(seat_.shared.steps[turn.column_slot]);
    tile::finish(scores_), tile::pin(member.out);
    idle();
    const auto hide = [&](Scores& scores) { mask.apply(scores, -INFINITY); };
    member.softmax.advance(scores_, seat_.p.scale_log2, bias, hide, weights_, member.out);
  }

  ANYATTN_DEVICE void start_results(Member& member, const ColumnTiles& kv) {
    tile::start_add_times(member.out, weights_, kv.paired);
  }

  ANYATTN_DEVICE void store(Member& member, const typename Config::Strip& strip, int index) const {
    const core::Problem& problem = seat_.p.problem;
    const attention::RowTotals totals = member.softmax.finish();
    const tile::Corner at = seat_.rows_of(strip, index);
    member.out.scale_rows(totals.inverse);
    seat_.p.values.template store<core::Pass::kForward>(member.out, problem.out, problem.value_dim,
                                                        at, seat_.own().box, index);
    if (problem.lse.present) attention::Rows{problem.lse, at}.store(totals.lse);
  }

 private:
  const StripSeat<Config> seat_;
  Scores scores_;
  typename Softmax::Weights weights_;
};

/// Either side's. On the key side the mask hides rows, which is left until they are stored.
template <class Config>
class StripBackward {
  using Scores = tile::Accumulator<Config::kColumns>;
  using Operand = tile::Fragment<typename Config::T, Config::kColumns>;
  using ColumnTiles = typename Config::ColumnTiles;
  using Strip = typename Config::Strip;
  static constexpr bool kOfKeys = Config::kOfKeys;

 public:
  struct Member {
    tile::Accumulator<Config::kDim> d_scored{};  // dQ or dK
    std::conditional_t<kOfKeys, tile::Accumulator<Config::kValueDim>, std::byte> dv{};

    ANYATTN_DEVICE void finish() {
      tile::finish(d_scored);
      if constexpr (kOfKeys) tile::pin(dv);
    }
  };

  ANYATTN_DEVICE explicit StripBackward(const StripSeat<Config>& seat) : seat_(seat) {}

  ANYATTN_DEVICE void start_scores(const typename Config::RowTiles& rows,
                                   const ColumnTiles& columns) {
    tile::start_times_transposed(scores_, rows.scored, columns.scored);
    tile::start_times_transposed(slopes_, rows.paired, columns.paired);
  }

  template <class Idle>
  ANYATTN_DEVICE void weigh(Member&, StripTurn turn, const Scores& bias, Idle idle) {
    typename Config::Shared& shared = seat_.shared;
    if constexpr (kOfKeys) {
      differentiate(attention::ColumnStatistics{shared.statistics[turn.column_slot].items}, bias,
                    idle);
      p_.set(scores_);
    } else {
      const KeyMask<Config> mask(shared.steps[turn.column_slot]);
      const attention::RowStatistics statistics(
          shared.row_statistics(turn.row_slot, turn.member, seat_.group()).items +
          seat_.warp % tile::kGroupWarps * tile::kWarpRows);
      differentiate(statistics, bias, idle);
      mask.apply(slopes_, 0);
      if (turn.member == 0) {
        dbias_ = slopes_;
      } else if (seat_.p.problem.dbias.present) {
        dbias_.transform([&](float sum, int half, int n) { return sum + slopes_.at(half, n); });
      }
    }
    ds_.set(slopes_);
  }

  ANYATTN_DEVICE void start_results(Member& member, const ColumnTiles& columns) {
    tile::start_add_times(member.d_scored, ds_, columns.scored);
    if constexpr (kOfKeys) tile::start_add_times(member.dv, p_, columns.paired);
  }

  ANYATTN_DEVICE void add_dbias(const Strip& strip, const typename Config::Step& step) const {
    using Piece = attention::SumPiece;
    const core::Problem& problem = seat_.p.problem;
    if (!problem.dbias.present) return;
    const tile::Corner at = seat_.rows_of(strip, 0);
    const uint32_t first_key = step.first_column;
    const int pieces = (problem.keys - first_key + Piece::kColumns - 1) / Piece::kColumns;
    const attention::Addition<Config::kSumPieces> addition(
        attention::first_piece(problem.dbias_sums, at.batch, at.token, strip.sums_head) +
            first_key / Piece::kColumns,
        ptx::uniform(at.rows > 0 ? pieces : 0), seat_.own().dbias);
    addition.add(dbias_);
    addition.send();
  }

  ANYATTN_DEVICE void store(Member& member, const Strip& strip, int index) const {
    const core::Problem& problem = seat_.p.problem;
    const tile::Corner at = seat_.rows_of(strip, index);
    const uint32_t seen =
        kOfKeys ? strip.keys(index, at.token / 32U, problem) >> at.token % 32U : UINT32_MAX;
    const auto put = [&](auto& values, float factor, const auto& destination,
                         const core::Operand& tensor, int columns) {
      if (!tensor.present) return;
      values.transform([&](float x, int half, int) {
        return !kOfKeys || seen >> tile::row_of(half) & 1 ? x * factor : 0;
      });
      destination.template store<core::Pass::kBackward>(values, tensor, columns, at,
                                                        seat_.own().box);
    };
    // The next strip of an ordered run adds to the same sums.
    if (!kOfKeys && problem.deterministic && index == 0) ptx::complete_tma_stores();
    put(member.d_scored, seat_.p.scale, seat_.p.d_scored, kOfKeys ? problem.dk : problem.dq,
        problem.dim);
    if constexpr (kOfKeys) put(member.dv, 1, seat_.p.values, problem.dv, problem.value_dim);
  }

 private:
  /// From S and dP, both started, to P and dS.
  template <class Statistics, class Idle>
  ANYATTN_DEVICE void differentiate(const Statistics& statistics, const Scores& bias, Idle idle) {
    tile::finish<1>(scores_);
    const float scale = seat_.p.scale_log2;
    scores_.transform([&](float x, int half, int n) { return fmaf(x, scale, bias.at(half, n)); });
    attention::to_weights(scores_, 1, statistics);
    tile::finish(slopes_);
    idle();
    attention::centre(slopes_, statistics);
    attention::weigh(slopes_, scores_);
  }

  const StripSeat<Config> seat_;
  Scores scores_, slopes_, dbias_;
  Operand p_, ds_;
};

}  // namespace anyattn::hopper

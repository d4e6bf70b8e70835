// The forward pass on a strip.
//
// With small heads the exponential unit is the limit, and it idles whenever all its warps are
// between steps. So a strip starts in a loop that has no mask and subtracts nothing. It moves on to
// one with masks, and then to one that subtracts a reference, only if it must.
#pragma once

#include "attention/biased_softmax.cuh"
#include "hopper/strips/block.cuh"

namespace anyattn::hopper {

template <class Config>
class StripForward {
  using Seat = StripSeat<Config>;
  using Strip = typename Config::Strip;
  using Block = StripBlock<Config>;
  using Softmax = attention::BiasedSoftmax<typename Config::T, Config::kColumns>;
  using Scores = typename Softmax::Scores;
  using Weights = typename Softmax::Weights;
  static constexpr int kMembers = Config::kMembers;
  static_assert(kMembers <= 4);

 public:
  struct Member {
    tile::Accumulator<Config::kValueDim> out{};
    Softmax softmax;

    ANYATTN_DEVICE void pin() { tile::pin(out); }
  };

  /// open(holds_earlier) gives the next block, or else the one that is held.
  template <class Open>
  ANYATTN_DEVICE static void attend(Open open, const Strip&, Member (&members)[kMembers]) {
    int stop = unshifted<false>(open, members);
    if (stop == kAtMask) stop = unshifted<true>(open, members);
    if (stop != kAtEnd) shifted(open, members, stop);
  }

  ANYATTN_DEVICE static void store(const Seat& seat, const Strip& strip,
                                   Member (&members)[kMembers]) {
    const core::Problem& problem = seat.p.problem;
    tile::PerRow lse;  // each lane of a quad takes one member's
#pragma unroll
    for (int m = 0; m < kMembers; ++m) {
      const attention::RowTotals totals = members[m].softmax.finish();
      members[m].out.scale_rows(totals.inverse);
      if (m == 0 || m == tile::quad_lane()) lse = totals.lse;
    }
    if (problem.lse.present && tile::quad_lane() < strip.size)
      attention::Rows{problem.lse, seat.rows_of(strip, tile::quad_lane())}.store_both(lse);
    __syncwarp();

    if constexpr (Config::kStoresAtOnce) {
      if (seat.p.values.is_mapped) return store_at_once(seat, strip, members);
    }
    store_each(members, strip.size, [&](Member& member, int m) {
      seat.p.values.template store<core::Pass::kForward>(member.out, problem.out, problem.value_dim,
                                                         seat.rows_of(strip, m), seat.own().box);
    });
  }

 private:
  /// Where a loop may stop, besides at the member whose sums left their range.
  static constexpr int kAtEnd = -1, kAtMask = -2;

  ANYATTN_DEVICE static void store_at_once(const Seat& seat, const Strip& strip,
                                           const Member (&members)[kMembers]) {
    typename Config::Outbox& box = seat.own().box;
    box.drain();
#pragma unroll
    for (int m = 0; m < kMembers; ++m) box.slots[m].write(0, members[m].out);
    ptx::expose_to_async_units();
    __syncwarp();
    if (!ptx::elect_one()) return;
#pragma unroll
    for (int m = 0; m < kMembers; ++m) box.slots[m].start_store(seat.p.out, seat.rows_of(strip, m));
  }

  ANYATTN_DEVICE static Scores start_scores(const Block& block, int m) {
    Scores scores;
    tile::start_times_transposed(scores, block.rows(m).scored, block.columns(m).scored);
    return scores;
  }

  /// Returns where it stopped. If that is not the end, it holds only that block.
  template <bool kMasked, class Open>
  ANYATTN_DEVICE static int unshifted(Open open, Member (&members)[kMembers]) {
    for (bool first = true;; first = false) {
      const Block block = open(!first);
      const float scale = block.p.scale_log2;
      Scores bias, scores = start_scores(block, 0);
      block.read_bias(bias);
      const bool is_masked = !kMasked && block.is_masked();
      tile::finish(scores);
      block.release_earlier();
      if (is_masked) return kAtMask;
#pragma unroll
      for (int m = 0; m < kMembers; ++m) {
        if (m > 0) tile::finish(scores);
        if (kMasked) block.hide(m, scores, -INFINITY);
        const auto exponent = [&](int half, int n) {
          return fmaf(scores.at(half, n), scale, bias.at(half, n));
        };
        Weights weights;
        if (!members[m].softmax.try_unshifted(weights, exponent)) return m;
        tile::start_add_times(members[m].out, weights, block.columns(m).paired);
        if (m + 1 < kMembers) scores = start_scores(block, m + 1);
        if (m == 0) block.release_bias();
      }
      if (block.is_last()) return kAtEnd;
    }
  }

  /// In the block that is held, some members are `done`. For them it counts as masked.
  template <class Open>
  ANYATTN_DEVICE static void shifted(Open open, Member (&members)[kMembers], int done) {
#pragma unroll
    for (Member& member : members) member.softmax.start_shifting();
    for (bool first = true;; first = false, done = 0) {
      const Block block = open(!first);
      const float scale = block.p.scale_log2;
      Scores bias;
#pragma unroll
      for (int m = 0; m < kMembers; ++m) {
        Scores scores = start_scores(block, m);
        if (m == 0) block.read_bias(bias, done > 0);
        tile::finish(scores), members[m].pin();
        if (m == 0) block.release_earlier();
        Scores exponents = scores;
        exponents.transform(
            [&](float x, int half, int n) { return fmaf(x, scale, bias.at(half, n)); });
        block.hide(m, exponents, -INFINITY, m < done);  // after the bias, which may be NaN there
        Weights weights;
        members[m].softmax.advance_shifted(exponents, weights, members[m].out);
        tile::start_add_times(members[m].out, weights, block.columns(m).paired);
        if (m == 0 && done == 0) block.release_bias();
      }
      if (block.is_last()) return;
    }
  }
};

}  // namespace anyattn::hopper

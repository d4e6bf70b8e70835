// The dense forward kernel on Hopper. A persistent CTA takes tiles of one head's queries from the
// tile scheduler, and the loader thread feeds Q, K and V through TMA.
#pragma once

#include <cstdint>

#include "attention/forward.cuh"
#include "hopper/forward/config.cuh"
#include "hopper/forward/loader.cuh"
#include "hopper/forward/mainloop.cuh"

namespace anyattn::hopper {

/// A math warp.
template <class Config>
class ForwardWarp : ForwardMainloop<Config> {
  using Base = ForwardMainloop<Config>;
  using Base::pass_over, Base::queries_;
  using typename Base::Output, typename Base::Softmax;
  using Policy = typename Config::Policy;
  using Work = typename Config::Work;

 public:
  ANYATTN_DEVICE ForwardWarp(const typename Config::Params& p, typename Config::Shared& shared,
                             int warp)
      : Base(shared, warp / tile::kGroupWarps),
        p_(p),
        warp_(warp),
        works_(shared.work, shared.work_barriers),
        own_(shared.own[warp]) {}

  ANYATTN_DEVICE void run() {
    while (!ptx::uniform(works_.wait().rows.empty())) {
      const Work& work = works_.front();
      Softmax softmax(scale(work).log2);
      Output out{};
      if (!ptx::uniform(work.columns.empty())) mainloop(work, softmax, out);
      store(work, softmax.finish(), out);
      __syncwarp();  // also keeps ptxas from taking this loop for divergent
      works_.release();
    }
    own_.output.drain();
  }

 private:
  ANYATTN_DEVICE int group() const { return warp_ / tile::kGroupWarps; }
  ANYATTN_DEVICE attention::Scale scale(const Work& work) const {
    return Policy::scale_of(work, p_.scale);
  }

  /// Goes through the tile's blocks, and attends to those that this warpgroup sees.
  ANYATTN_DEVICE void mainloop(const Work& work, Softmax& softmax, Output& out) {
    const auto [mine, before, after] = share_of<Config>(work, group(), p_.problem);
    if (mine.empty()) queries_.skip();
    pass_over(before);
    if (mine.empty()) return;
    if (Policy::kBiased && p_.problem.bias.present) own_.output.drain();
    Policy policy(p_.problem, p_.policy, work, live_rows(work), mine.end - 1, own_.policy);
    if constexpr (Config::kQInRegisters) {
      tile::Fragment<typename Config::QTile::T, Config::kDim> q;
      // The shuffle keeps ptxas from working out the addresses in advance, and spilling one.
      const int warp = Policy::kMasked && Config::kHalvesValues ? ptx::uniform(warp_) : warp_;
      queries_.wait().read(warp % tile::kGroupWarps * tile::kWarpRows, q);
      attend(work, mine, q, policy, softmax, out);
    } else {
      attend(work, mine, queries_.wait(), policy, softmax, out);
    }
    pass_over(after);
  }

  template <class Q>
  ANYATTN_DEVICE void attend(const Work& work, Span blocks, const Q& q, Policy& policy,
                             Softmax& softmax, Output& out) {
    // A general kernel notes the largest scores on the slow path, so that other calls pay nothing.
    const bool notes_max = Policy::kGeneral && p_.problem.row_max.present;
    const Span ready = notes_max ? Span{}
                                 : attention::ready_blocks<Config::kColumns, Policy::kMasked>(
                                       work, live_rows(work), scale(work));
    const auto note_max = [&](const auto& scores) {
      attention::note_max(scores, work, warp_, scale(work), p_.problem);
    };
    tile::Accumulator<8> largest;  // of this lane's scores
    largest.transform([](float, int, int) { return -INFINITY; });
    const auto hide = [&](typename Softmax::Scores& scores, int block, bool) {
      const auto apply = [&](const auto& mask) { mask.apply(scores, -INFINITY); };
      if (!ready.contains(block)) {
        attention::scale_and_mask(scores, work, warp_, block, scale(work));
        if (notes_max) policy.with_mask(apply), note_max(scores);
      }
      policy.with_mask(apply);
      if constexpr (Config::kKeepsMax) {
        largest.transform(
            [&](float x, int half, int n) { return n == 0 ? fmaxf(x, scores.lane_max(half)) : x; });
      }
    };
    Base::attend(blocks, q, policy, hide, [](int) { return false; }, softmax, out);
    if constexpr (Config::kKeepsMax) note_max(largest);
  }

  ANYATTN_DEVICE Span live_rows(const Work& work) const {
    return work.live_share(warp_, tile::kWarpRows);
  }

  ANYATTN_DEVICE void store(const Work& work, attention::RowTotals totals, Output& out) {
    const core::Problem& problem = p_.problem;
    const Span mine = work.share(warp_, tile::kWarpRows);
    if (ptx::uniform(mine.empty())) return;
    const tile::PerRow lse =
        attention::normalise(out, totals, Policy::gain_of(work, p_.policy), work, mine, problem);
    const tile::TileCoord at = work.coord_of_results(mine);
    p_.out.template store<core::Pass::kForward>(out, problem.out, problem.value_dim, at,
                                                own_.output);
    if (problem.lse.present) attention::Rows{problem.lse, at}.store(lse);
  }

  const typename Config::Params& p_;
  const int warp_;
  tile::Ring<Work, kWorkStages> works_;
  typename Config::Own& own_;
};

template <class Element, ForwardShape kShape>
ANYATTN_DEVICE void Forward<Element, kShape>::compute(const Params& p, Shared& shared, int warp) {
  ForwardWarp<Forward>(p, shared, warp).run();
}

}  // namespace anyattn::hopper

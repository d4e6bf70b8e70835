// A math warp of a kernel that works in strips: the order of its steps, which all sweeps share.
// The warpgroups do not take turns. With heads this small that was slower.
#pragma once

#include <type_traits>

#include "hopper/strips/loader.cuh"
#include "hopper/strips/math.cuh"

namespace anyattn::hopper {

template <class Config>
class StripWarp {
  using Math = std::conditional_t<Config::kForward, StripForward<Config>, StripBackward<Config>>;
  using Member = typename Math::Member;
  using Strip = typename Config::Strip;
  using Bias = tile::Accumulator<Config::kColumns>;
  static constexpr int kMembers = Config::kMembers;

 public:
  ANYATTN_DEVICE explicit StripWarp(const StripSeat<Config>& seat)
      : seat_(seat),
        strips_(seat.shared.strips, seat.shared.strip_barriers),
        rows_(seat.shared.rows, seat.shared.row_barriers),
        columns_(seat.shared.columns, seat.shared.column_barriers),
        bias_(seat.shared.bias, seat.shared.bias_barriers) {}

  ANYATTN_DEVICE void run() {
    while (!ptx::uniform(strips_.wait().rows.empty())) {
      const Strip& strip = strips_.front();
      const uint32_t live = ptx::uniform(strip.live_groups);
      Math math(seat_);
      Member members[kMembers];
      if (live >> seat_.group() & 1) {
        attend(strip, math, members);
      } else if (live != 0) {
        pass_over();
      }
      if (seat_.has_rows(strip)) store(strip, math, members);
      __syncwarp();
      strips_.release();
    }
    ptx::wait_for_tma_stores();
  }

 private:
  ANYATTN_DEVICE const typename Config::Step& step() const {
    return seat_.shared.steps[columns_.slot()];
  }

  /// A step's columns are held until its results have ended, well into the next step.
  ANYATTN_DEVICE void attend(const Strip& strip, Math& math, Member (&members)[kMembers]) {
    const typename Config::Rows& rows = rows_.wait();
    bool first = true, last;
    do {
      Bias bias;
#pragma unroll
      for (int m = 0; m < kMembers; ++m) {
        const bool holds_earlier = m > 0 || !first;
        const auto columns = columns_.next(holds_earlier);
        math.start_scores(rows.of[m][seat_.group()], columns.wait());
        if (m == 0) read(bias);
        math.weigh(members[m], {m, rows_.slot(), columns.slot()}, bias, [&] {
          if (holds_earlier) columns_.release();
        });
        math.start_results(members[m], columns.front());
        if (m == 0) release_bias();  // only now has all of it been used
      }
      if constexpr (Config::kResults == StripResults::kDq) math.add_dbias(strip, step());
      first = false, last = ptx::all_lanes(step().is_last);
    } while (!last);
    rows_.release();
#pragma unroll
    for (Member& member : members) member.finish();
    columns_.release();
  }

  ANYATTN_DEVICE void read(Bias& bias) const {
    if (seat_.p.bias.planes == 1) {
      bias_.wait().template read_pairs<typename Config::T>(seat_.warp, bias);
    } else {
      bias_.wait().template read_floats<0>(seat_.warp, bias);
      bias_.next().wait().template read_floats<1>(seat_.warp, bias);
    }
  }

  ANYATTN_DEVICE void release_bias() {
    bias_.release();
    if (seat_.p.bias.planes == 2) bias_.release();
  }

  ANYATTN_DEVICE void pass_over() {
    rows_.skip();
    for (bool last = false; !last;) {
      bias_.next(seat_.p.bias.planes == 2).wait(), bias_.wait();
      release_bias();
#pragma unroll 1
      for (int m = 0; m < kMembers; ++m) {
        columns_.wait();
        last = ptx::all_lanes(step().is_last);
        columns_.release();
      }
    }
  }

  /// The members move up, so that there is one copy of the code.
  ANYATTN_DEVICE void store(const Strip& strip, const Math& math, Member (&members)[kMembers]) {
    const int size = ptx::uniform(strip.size);
#pragma unroll 1
    for (int index = 0; index < size; ++index) {
      math.store(members[0], strip, index);
#pragma unroll
      for (int m = 1; m < kMembers; ++m) members[m - 1] = members[m];
      __syncwarp();
    }
  }

  const StripSeat<Config> seat_;
  tile::Ring<Strip, kWorkStages> strips_;
  tile::Ring<typename Config::Rows, Config::kRowStages> rows_;
  tile::Ring<typename Config::ColumnTiles, Config::kStages> columns_;
  tile::Ring<typename Config::BiasPlane, Config::kBiasStages> bias_;
};

template <class T, int kDim, StripResults kResults, StripShape kShape>
ANYATTN_DEVICE void Strips<T, kDim, kResults, kShape>::load(const Params& p, Shared& shared) {
  StripLoader<Strips>(p, shared).run();
}

template <class T, int kDim, StripResults kResults, StripShape kShape>
ANYATTN_DEVICE void Strips<T, kDim, kResults, kShape>::compute(const Params& p, Shared& shared,
                                                               int warp) {
  StripWarp<Strips>({p, shared, warp}).run();
}

}  // namespace anyattn::hopper

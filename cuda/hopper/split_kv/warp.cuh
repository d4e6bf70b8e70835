// The split-KV kernel on Hopper: the forward pass's mainloop, over tiles of packed rows.
#pragma once

#include <cstdint>

#include "hopper/forward/mainloop.cuh"
#include "hopper/split_kv/loader.cuh"

namespace anyattn::hopper {

/// Turns a warp's rows of bfloat16 into float16, which has more digits but less range. So each is
/// first multiplied by the power of 2 that takes its largest element to 2^14. Returns the inverses.
template <int kColumns>
ANYATTN_DEVICE tile::PerRow to_float16(tile::Fragment<fp16, kColumns>& rows) {
  constexpr int kBias = 127, kTop = kBias + 14;
  tile::PerRow inverses;
#pragma unroll
  for (int half = 0; half < tile::kHalves; ++half) {
    float largest = 0;
#pragma unroll
    for (int n = 0; n < kColumns / 4; n += 2) {
      const float2 x = ptx::unpack<bf16>(rows.values[tile::pair_of(half, n)]);
      largest = fmaxf(largest, fmaxf(fabsf(x.x), fabsf(x.y)));
    }
    largest = tile::row_max(largest);
    const int shift = largest == 0 ? 0 : min(kTop - (ptx::bits_of(largest) >> 23), kBias - 1);
    const float factor = __int_as_float(kBias + shift << 23);
#pragma unroll
    for (int n = 0; n < kColumns / 4; n += 2) {
      const float2 x = ptx::unpack<bf16>(rows.values[tile::pair_of(half, n)]);
      rows.set_pair(half, n, x.x * factor, x.y * factor);
    }
    inverses[half] = __int_as_float(kBias - shift << 23);
  }
  return inverses;
}

/// A math warp.
template <class Config>
class SplitKvWarp : ForwardMainloop<Config> {
  using Base = ForwardMainloop<Config>;
  using typename Base::Output, typename Base::Softmax;
  using T = typename Config::T;
  using Work = typename Config::Work;
  using Fragment = tile::Fragment<T, Config::kDim>;
  using Result = attention::PackedResult<Config::kValueDim>;

 public:
  ANYATTN_DEVICE SplitKvWarp(const typename Config::Params& p, typename Config::Shared& shared,
                             int warp)
      : Base(shared, warp / tile::kGroupWarps), p_(p), shared_(shared), warp_(warp) {}

  ANYATTN_DEVICE void take(const Work& work) {
    // A warpgroup before the first is past the last.
    first_row_ =
        ptx::uniform((warp_ - work.first_group * tile::kGroupWarps) * tile::kWarpRows) & INT32_MAX;
    Base::take_turns(ptx::uniform(work.live_rows) > tile::kGroupRows);
    Output out;
    Result result{out, {}, tile::in_each_row(1.F), first_row()};
    const int blocks = Config::blocks_of(work);
    if (blocks > 0 && (first_row() & -tile::kGroupRows) < ptx::uniform(work.live_rows)) {
      mainloop(work, blocks, result);
    } else {
      Base::pass_over(blocks);
      out = {};
    }
    if (first_row() >= ptx::uniform(work.packed.rows)) return;
    if (ptx::uniform(work.resumes)) p_.partials.resume(work, result);
    __syncwarp();
    if constexpr (Config::kFloat8) {
      Config::template finish<bf16, fp16>(p_, work, result);
    } else {
      Config::template finish<T>(p_, work, result);
    }
  }

 private:
  ANYATTN_DEVICE int group() const { return warp_ / tile::kGroupWarps; }
  ANYATTN_DEVICE int first_row() const { return first_row_; }

  ANYATTN_DEVICE float* own_factors() const { return shared_.q_factors + warp_ * tile::kWarpRows; }

  ANYATTN_DEVICE void mainloop(const Work& work, int blocks, Result& result) {
    const typename Config::QTile& queries = Base::queries_.wait();
    const int row = first_row() % tile::kGroupRows;
    const bool converts = Config::kFloat8 && p_.problem.q.dtype == core::DType::kBFloat16;
    if (Config::kFloat8 && !converts) keep_factors(tile::in_each_row(1.F));
    if constexpr (Config::kQInRegisters) {
      Fragment q;
      queries.read(row, q);
      if constexpr (Config::kFloat8) {
        if (converts) keep_factors(to_float16(q));
      }
      attend(work, blocks, q, result);
    } else {
      if constexpr (Config::kFloat8) {
        if (converts) convert_in_place(const_cast<typename Config::QTile&>(queries), row);
      }
      attend(work, blocks, queries, result);
    }
  }

  ANYATTN_DEVICE void keep_factors(tile::PerRow factors) const {
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half)
      own_factors()[tile::row_of(half)] = factors[half];
  }

  ANYATTN_DEVICE void convert_in_place(typename Config::QTile& queries, int row) const {
    Fragment q;
    queries.read(row, q);
    keep_factors(to_float16(q));
    queries.write(row, q);
    ptx::expose_to_async_units();
    ptx::barrier_sync(Config::kOwnBarrier + group(), tile::kGroupThreads);
  }

  template <class Q>
  ANYATTN_DEVICE void attend(const Work& work, int blocks, const Q& q, Result& result) {
    const attention::PackedScores<T, Config::kColumns, Config::kFloat8,
                                  typename Config::Scheduler::Work>
        options(p_.problem, p_.terms, work, first_row(), Config::kFloat8 ? own_factors() : nullptr);
    const auto ready = options.ready();
    const auto hide = [&](typename Softmax::Scores& scores, int block, bool late) {
      if (late && !ready.contains(block)) [[unlikely]]
        options.apply(scores, block,
                      attention::Blocks<Config::kColumns>{work.columns}.start_of(block));
    };
    Softmax softmax(options.log2(), p_.problem.batch_invariant);
    attention::PlainScores policy;
    result.out = {};
    Base::attend(
        {0, blocks}, q, policy, hide, [&](int block) { return !ready.contains(block); }, softmax,
        result.out);
    result.partials = softmax.partials(), result.scales = options.log2();
  }

  const typename Config::Params& p_;
  typename Config::Shared& shared_;
  const int warp_;
  int first_row_;  // of the work's
};

template <class Cached, SplitKvShape kShape, class Base>
ANYATTN_DEVICE void SplitKv<Cached, kShape, Base>::compute(const Params& p, Shared& shared,
                                                           int warp) {
  Base::find_share(p, shared);
  SplitKvWarp<SplitKv> math(p, shared, warp);
  Base::for_each_work(shared, [&](const auto& work) { math.take(work); });
}

}  // namespace anyattn::hopper

// The backward pass for MLA with `indices`, in five products.
//
// A key that one query chose meets all of that query's heads, and hardly anything else. So this is
// the mirror image of the fused backward kernel: a CTA holds Q and dO for 64 rows that share a
// list, and gathers the keys as the forward pass does. dQ stays in registers, and each block's
// gradient, dK with dV added in, is scattered into float32 sums. Those additions are the limit, and
// the next block is gathered meanwhile.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "attention/gradient.cuh"
#include "hopper/split_kv/blocks.cuh"

namespace anyattn::hopper {

template <class Element>
struct TopKBackward : SplitKvBase<attention::SingleCta<tile::kGroupRows>, 64, 2, 1, true> {
  using T = Element;
  static constexpr int kDim = 576, kValueDim = 512, kRows = tile::kGroupRows;
  static constexpr int kLoaders = 3;  ///< Warps, each with a part of the keys' columns

  using Registers = tile::RegisterSplit<2>;
  using Keys = tile::SharedTile<T, kColumns, kDim>;
  using Part = tile::SharedTile<T, kColumns, kDim / kLoaders>;
  using ScoreTile = tile::SharedTile<T, kRows, kColumns>;

  struct Shared {
    tile::SharedTile<T, kRows, kDim> q;
    tile::SharedTile<T, kRows, kValueDim> dout;
    Part parts[kLoaders][1];
    ScoreTile weights, ds;
    Work work[kWorkStages];
    Scheduler::State schedule;
    tile::RingBarriers<1> part_barriers[kLoaders];
    tile::RingBarriers<kWorkStages> work_barriers;

    ANYATTN_DEVICE void init(const core::Problem&) {
      for (auto& barriers : part_barriers) barriers.init(kMathWarps, ptx::kLanes);
      work_barriers.init(kWorkReaders);
    }
  };

  struct Params : SplitKvBase::Params {
    float scale = attention::narrowed(problem.scale);
    bool dq_is_vectorized = problem.dq.is_vectorized(problem.dim);

    explicit Params(const core::Launch& launch) : SplitKvBase::Params(launch, false, 0, 0) {}
  };

  ANYATTN_DEVICE static void produce(const Params& p, Shared& shared, int warp) {
    if (warp == 1) return schedule_works<false>(p, shared, [](const Work&) {});
    const int part = max(warp - 1, 0);
    tile::Ring ring(shared.parts[part], shared.part_barriers[part]);
    load_blocks_by<TopKBackward, false>(p, shared, false, [&](const auto& block) {
      block.push(ring, p.problem.k, p.k, part * Part::kColumns);
    });
    ptx::wait_for_copies();
  }

  ANYATTN_DEVICE static void compute(const Params& p, Shared& shared, int warp);
};

/// A math warp. Its warpgroup scores half of each block's keys, and has half of each gradient's
/// columns: 256 of the first 512, and 32 of the tail.
template <class Config>
class TopKWarp {
  using T = typename Config::T;
  using Work = typename Config::Work;
  static constexpr int kKeys = Config::kColumns / 2, kHalf = 256, kTail = 32, kPanel = 64;
  using Scores = tile::Accumulator<kKeys>;
  /// dS takes the scale if its type has the range. dV's product can then follow dK's at once.
  static constexpr bool kScalesDs = std::is_same_v<T, bf16>;

  /// In the form of attention::RowLseDelta.
  struct Statistics {
    tile::PerRow lses, deltas;

    ANYATTN_DEVICE float lse_log2(int half, int) const { return lses[half]; }
    ANYATTN_DEVICE float delta(int half, int) const { return deltas[half]; }
  };

 public:
  ANYATTN_DEVICE TopKWarp(const typename Config::Params& p, typename Config::Shared& shared,
                          int warp)
      : p_(p), shared_(shared), warp_(warp) {}

  ANYATTN_DEVICE void take(const Work& work) {
    tile::Accumulator<kHalf> dq = {};
    tile::Accumulator<kTail> dq_tail = {};
    int block = Config::blocks_of(work) - 1;
    if (block >= 0) load_rows(work);
#pragma unroll 1
    for (; block >= 0; --block, odd_ = !odd_) {
      const int start = attention::Blocks<Config::kColumns>{work.columns}.start_of(block);
      for (int i = 0; i < Config::kLoaders; ++i) part(i).wait();
      differentiate(work, block, start + group() * kKeys);
      tile::start_add_times(dq, shared_.ds, keys(), first_column());  // dQ += dS K
      tile::start_add_times(dq_tail, shared_.ds, keys(), first_of_tail());
      const auto rows =
          tile::for_each_row<float*>([&](int half) { return sums_of(work, start, half); });
      tile::finish(dq), tile::pin(dq_tail);
      for (int i = 0; i < Config::kLoaders; ++i) part(i).release();
#pragma unroll 1
      for (int column = 0; column < kHalf; column += kPanel)
        scatter<kPanel>(rows, first_column() + column);
      scatter<kTail>(rows, first_of_tail());
    }
    store(work, dq, first_column()), store(work, dq_tail, first_of_tail());
  }

 private:
  ANYATTN_DEVICE int group() const { return warp_ / tile::kGroupWarps; }
  ANYATTN_DEVICE int first_row() const { return warp_ % tile::kGroupWarps * tile::kWarpRows; }
  ANYATTN_DEVICE int first_column() const { return group() * kHalf; }
  ANYATTN_DEVICE int first_of_tail() const { return 2 * kHalf + group() * kTail; }
  /// Of the four columns in 16 that this lane adds to the sums.
  ANYATTN_DEVICE static int first_of_vector() {
    return ptx::quad_lane() % 2 * 8 + ptx::quad_lane() / 2 * 4;
  }

  ANYATTN_DEVICE auto part(int index) const {
    return tile::Ring(shared_.parts[index], shared_.part_barriers[index], odd_);
  }
  ANYATTN_DEVICE const auto& keys() const {
    return reinterpret_cast<const typename Config::Keys&>(shared_.parts);
  }
  ANYATTN_DEVICE static void meet() {
    ptx::barrier_sync(Config::kOwnBarrier, Config::kMathThreads);
  }

  /// Rows that are padding become zeros, and get an LSE that makes their weights 0.
  ANYATTN_DEVICE void load_rows(const Work& work) {
    const core::Problem& p = p_.problem;
    const int row = warp_ % 2 * ptx::kLanes;
    const auto copy = [&](auto& to, const core::Operand& tensor, int columns) {
      const int64_t offset = offset_of_row(tensor, work.packed, work.live(row + ptx::lane_index()));
#pragma unroll 1
      for (int i = warp_ / 2; i < to.kPanels; i += Config::kMathWarps / 2) {
        copy_rows<T, true>(const_cast<tile::SharedTile<T, Config::kRows, kPanel>&>(to.panel(i)),
                           row, tensor.data + i * kPanel * sizeof(T), offset, sizeof(T),
                           Span{0, work.live_rows}, columns - i * kPanel);
      }
    };
    meet();  // the last work's products have ended
    copy(shared_.q, p.q, p.dim), copy(shared_.dout, p.dout, p.value_dim);
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const int mine = first_row() + tile::row_of(half);
      const auto& item = *reinterpret_cast<const attention::LseDelta*>(
          reinterpret_cast<const float*>(p.lse_delta.data) +
          offset_of_row(p.lse_delta, work.packed, work.live(mine)));
      statistics_.lses[half] = mine < work.live_rows ? item.lse_log2[0] : INFINITY;
      statistics_.deltas[half] = mine < work.live_rows ? item.delta[0] : 0;
    }
    ptx::wait_for_copies();
    ptx::expose_to_async_units();
    meet();
  }

  /// Starts c = a K^T, for this warpgroup's keys and as many of their columns as a has.
  template <int kInner>
  ANYATTN_DEVICE void start_scores(Scores& c,
                                   const tile::SharedTile<T, Config::kRows, kInner>& a) const {
    const auto left = a.descriptors();
    auto right = keys().descriptors();
    right.low += group() * kKeys * Config::Keys::kRowBytes / 16;
    tile::forget(c);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kInner; i += 16)
      ptx::wgmma<T, ptx::RowPer::kOutputIndex>(c.values, left.at(0, i), right.at(0, i), i > 0);
    ptx::wgmma_commit();
  }

  /// Leaves the whole block's P and dS in shared memory.
  ANYATTN_DEVICE void differentiate(const Work& work, int block, int first_place) const {
    Scores scores, dp;
    start_scores(scores, shared_.q), start_scores(dp, shared_.dout);
    tile::finish(scores), tile::pin(dp);
    const attention::PackedScores<T, kKeys, false, attention::SparseWork> options(
        p_.problem, p_.terms, work, first_row());
    if (!options.ready().contains(block)) [[unlikely]]
      options.apply(scores, block, first_place);
    attention::to_weights(scores, p_.terms.softmax.log2, statistics_);
    attention::centre(dp, statistics_);
    attention::weigh(dp, scores);
    if (kScalesDs) dp.scale(p_.scale);
    meet();  // the last block's have been read
    write(shared_.weights, scores), write(shared_.ds, dp);
    ptx::expose_to_async_units();
    meet();
  }

  ANYATTN_DEVICE void write(typename Config::ScoreTile& to, const Scores& values) const {
    tile::Fragment<T, kKeys> rounded;
    rounded.set(values);
    const int lane = ptx::lane_index();
    const auto cursor = to.cursor(first_row() + lane % 16, group() * kKeys + lane / 16 * 8);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step)
      ptx::store_matrix(cursor.at(0, 16 * step), rounded.block(step));
  }

  /// This lane's place in the sums of one of its two keys, or null if there is no such key.
  ANYATTN_DEVICE float* sums_of(const Work& work, int start, int half) const {
    const int key = work.list.key_at(start + first_row() + tile::row_of(half), p_.problem);
    if (!work.seen.contains(key)) return nullptr;
    return p_.problem.dk.template row_of<float>(work.batch(), work.first_key + key, work.kv_head) +
           first_of_vector();
  }

  /// Starts c = a^T b, or adds that to c, for b's columns from the `first` on.
  template <int kColumns, class Right>
  ANYATTN_DEVICE static void start_transposed(tile::Accumulator<kColumns>& c,
                                              const typename Config::ScoreTile& a, const Right& b,
                                              int first, bool adds) {
    constexpr ptx::RowPer kSummed = ptx::RowPer::kSummedIndex;
    const auto left = a.descriptors();
    const auto right = b.descriptors_from(first);
    if (!adds) tile::forget(c);
    ptx::wgmma_fence();
#pragma unroll
    for (int row = 0; row < Config::kRows; row += 16)
      ptx::wgmma<T, kSummed, kSummed>(c.values, left.at(row, 0), right.at(row, 0), adds || row > 0);
    ptx::wgmma_commit();
  }

  template <int kColumns>
  ANYATTN_DEVICE void scatter(std::array<float*, tile::kHalves> rows, int first) const {
    tile::Accumulator<kColumns> terms;
    start_transposed(terms, shared_.ds, shared_.q, first, false);  // dK = dS^T Q
    if (!kScalesDs) tile::finish(terms), terms.scale(p_.scale), tile::pin(terms);
    if (kColumns == kPanel)
      start_transposed(terms, shared_.weights, shared_.dout, first, true);  // dV = P^T dO
    tile::finish(terms);
    // Neighbours trade pairs, since L2 takes as long over a request for 32 bytes as for 64.
    const bool odd = ptx::lane_index() % 2 != 0;
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const int end = rows[half] != nullptr ? p_.problem.dim - first - first_of_vector() : 0;
#pragma unroll
      for (int n = 0; n < terms.kPerRow; n += 4) {
        const auto at = [&](int i) { return terms.at(half, n + i); };
        const float x = ptx::shuffle_xor(odd ? at(0) : at(2), 1),
                    y = ptx::shuffle_xor(odd ? at(1) : at(3), 1);
        const float4 vector = odd ? float4{x, y, at(2), at(3)} : float4{at(0), at(1), x, y};
        if (4 * n < end)
          ptx::add_to_global(reinterpret_cast<float4*>(rows[half] + first + 4 * n), vector);
      }
    }
    __syncwarp();
  }

  template <int kColumns>
  ANYATTN_DEVICE void store(const Work& work, tile::Accumulator<kColumns>& dq, int first) const {
    if (first_row() >= ptx::uniform(work.packed.rows)) return;
    if (!kScalesDs) dq.scale(p_.scale);
    const attention::RowsAt<attention::PackedRows> rows{p_.problem.dq,
                                                        work.packed.from(first_row()), first};
    const int columns = core::clamp(p_.problem.dim - first, 0, kColumns);
    p_.dq_is_vectorized ? store_vectors<T>(rows, dq, columns) : rows.template store<T>(dq, columns);
    __syncwarp();
  }

  const typename Config::Params& p_;
  typename Config::Shared& shared_;
  const int warp_;
  bool odd_ = false;  // the blocks so far: a count would spill
  Statistics statistics_;
};

template <class Element>
ANYATTN_DEVICE void TopKBackward<Element>::compute(const Params& p, Shared& shared, int warp) {
  TopKWarp<TopKBackward> math(p, shared, warp);
  for_each_work(shared, [&](const Work& work) { math.take(work); });
}

}  // namespace anyattn::hopper

// Adding a warp's tile to float32 sums. See attention/accum.cuh.
#pragma once

#include "attention/accum.cuh"
#include "ptx/tma.cuh"

namespace anyattn::hopper {

/// One addition of a warp's tile, kByLane. The first `kStaged` fragments go through shared memory
/// and TMA, which does not hold the warp up. It comes in three steps, of which only `add` needs the
/// tile.
template <int kStaged>
class AccumAddition {
  using AccumFragment = attention::AccumFragment;

 public:
  /// Only the first `count` fragments are added, which may be none.
  ANYATTN_DEVICE AccumAddition(AccumFragment* to, int count, AccumFragment* staged)
      : to_(to), staged_(staged), count_(count) {
    if (kStaged == 0) return;
    ptx::wait_for_tma_stores();
    __syncwarp();
  }

  template <int kColumns>
  ANYATTN_DEVICE void add(const tile::Accumulator<kColumns>& terms) const {
    const int lane = ptx::lane_index();
#pragma unroll
    for (int i = 0; i < kColumns / AccumFragment::kColumns; ++i) {
      const float4 fragment{terms.values[4 * i], terms.values[4 * i + 1], terms.values[4 * i + 2],
                            terms.values[4 * i + 3]};
      if (i < kStaged) {
        staged_[i].lanes[lane] = fragment;
      } else if (i < count_) {
        ptx::add_to_global(&to_[i].lanes[lane], fragment);
      }
    }
  }

  ANYATTN_DEVICE void send() const {
    if (count_ <= 0) return;
    ptx::expose_to_async_units();
    __syncwarp();
    send_fenced();
  }

  /// The same, if the warp has exposed its stores and met since `add`.
  ANYATTN_DEVICE void send_fenced() const {
    if (kStaged > 0 && count_ > 0 && ptx::elect_one())
      ptx::tma_add_floats(to_, staged_, min(count_, kStaged) * sizeof(AccumFragment));
    __syncwarp();
  }

 private:
  AccumFragment *to_, *staged_;
  int count_;
};

}  // namespace anyattn::hopper

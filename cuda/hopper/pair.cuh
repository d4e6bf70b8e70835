// A cluster of two CTAs that divide a tile's rows. They stream the same columns, so each loads half
// of every block into both (TMA multicast), and L2 has half as much to send.
#pragma once

#include <cstdint>

#include "ptx/cluster.cuh"

namespace anyattn::hopper {

/// A worker, in the terms of attention::SingleCta. The launch says whether it is a pair or one CTA.
template <int kRowsInCta>
struct CtaOrPair {
  ANYATTN_DEVICE static int rows() { return kRowsInCta << (ptx::cluster_size() - 1); }
  ANYATTN_DEVICE static uint32_t index() { return ptx::cluster_index(); }
  ANYATTN_DEVICE static uint32_t count() { return ptx::cluster_count(); }
  ANYATTN_DEVICE static bool leads() { return ptx::cluster_rank() == 0; }

  /// This CTA's, within the tile.
  ANYATTN_DEVICE static int first_row() { return ptx::cluster_rank() * kRowsInCta; }
};

/// Passes the tile indices that a pair's leader draws on to the other CTA.
class IndexRelay {
 public:
  ANYATTN_DEVICE void init() { arrived_.init(1), count_ = 0; }

  /// Returns the leader's `index`. One thread of each CTA calls this, or else one whole warp.
  template <bool kOneThread>
  ANYATTN_DEVICE uint32_t pass(uint32_t index) {
    const uint32_t count = count_;
    const auto once = [&](auto step) {
      if (!kOneThread) __syncwarp();
      if (kOneThread || ptx::elect_one()) step(), count_ = count + 1;
      if (!kOneThread) __syncwarp();
    };
    if (ptx::cluster_rank() == 0) {
      arrived_.wait(count % 2);
      once([&] { ptx::send_word(1, index_, index, arrived_); });
      return index;
    }
    once([&] { arrived_.arrive_expecting(sizeof(index_)), ptx::arrive_in(0, arrived_); });
    arrived_.wait(count % 2);
    return kOneThread ? index_ : ptx::uniform(index_);
  }

 private:
  ptx::Mbarrier arrived_;  // in the leader a request, and in the other CTA the answer
  uint32_t index_, count_;
};

/// A kernel that may run in pairs has a relay in its shared memory.
template <class Shared>
inline constexpr bool kHasRelay = requires(Shared shared) { shared.relay; };

/// Returns the worker's next tile index, which is draw(). If that takes one `from_queue`, only a
/// pair's leader calls it.
template <bool kOneThread, class Shared, class Draw>
ANYATTN_DEVICE uint32_t draw_index(Shared& shared, bool from_queue, Draw draw) {
  if constexpr (kHasRelay<Shared>) {
    const bool relays = from_queue && ptx::cluster_size() > 1;
    const uint32_t index = relays && ptx::cluster_rank() != 0 ? 0 : draw();
    return relays ? shared.relay.template pass<kOneThread>(index) : index;
  } else {
    return draw();
  }
}

}  // namespace anyattn::hopper

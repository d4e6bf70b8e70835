// A queue in shared memory from one loader thread to some warps. Slot and phase arithmetic exists
// only here.
#pragma once

#include <cstdint>

#include "ptx/mbarrier.cuh"
#include "tile/shared.cuh"

namespace anyattn::tile {

/// Kept apart from the items, whose alignment would pad these few bytes to a kilobyte.
template <int kDepth>
struct RingBarriers {
  ptx::Mbarrier filled[kDepth], drained[kDepth];

  ANYATTN_DEVICE void init(uint32_t reader_warps) {
    for (ptx::Mbarrier& barrier : filled) barrier.init(1);
    for (ptx::Mbarrier& barrier : drained) barrier.init(reader_warps);
  }
};

/// One side's position in a ring. The loader pushes; each reader warp waits, then releases.
template <class Item, int kDepth>
class Ring {
  static_assert((kDepth & (kDepth - 1)) == 0, "the count must be able to wrap");

 public:
  ANYATTN_DEVICE Ring(Item (&items)[kDepth], RingBarriers<kDepth>& barriers, uint32_t count = 0)
      : items_(items), barriers_(barriers), count_(count) {}

  ANYATTN_DEVICE void push(const Item& item) {
    wait_for_room();
    items_[slot()] = item;
    barriers_.filled[slot()].arrive();
    ++count_;
  }

  /// Pushes a tile that TMA will fill.
  ANYATTN_DEVICE void push(const CUtensorMap& tensor, Corner at) {
    wait_for_room();
    barriers_.filled[slot()].arrive_expecting(sizeof(Item));
    items_[slot()].start_load(tensor, at, barriers_.filled[slot()]);
    ++count_;
  }

  ANYATTN_DEVICE const Item& wait() {
    barriers_.filled[slot()].wait(lap());
    return front();
  }

  /// The item last waited for.
  ANYATTN_DEVICE const Item& front() const { return items_[slot()]; }

  /// Call once all of the warp's reads of the item have ended: its wgmmas have been waited for, and
  /// what it loaded has been used. The arrival does not order a pending load before TMA's write.
  ANYATTN_DEVICE void release() {
    if (ptx::elect_one()) barriers_.drained[slot()].arrive();
    ++count_;
  }

  /// The wait keeps a warp from releasing a slot twice in one lap.
  ANYATTN_DEVICE void skip() {
    wait();
    release();
  }

 private:
  ANYATTN_DEVICE uint32_t slot() const { return count_ % kDepth; }
  ANYATTN_DEVICE uint32_t lap() const { return count_ / kDepth % 2; }
  ANYATTN_DEVICE void wait_for_room() { barriers_.drained[slot()].wait(lap() ^ 1); }

  Item (&items_)[kDepth];
  RingBarriers<kDepth>& barriers_;
  uint32_t count_;
};

}  // namespace anyattn::tile

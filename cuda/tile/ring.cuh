// A queue in shared memory to some warps, from one loader thread or from warps that write together.
// Slot and phase arithmetic exists only here.
#pragma once

#include <cstdint>

#include "ptx/cluster.cuh"
#include "ptx/mbarrier.cuh"
#include "tile/mapped.h"

namespace anyattn::tile {

/// Kept apart from the items, whose alignment would pad these few bytes to a kilobyte.
template <int kDepth>
struct RingBarriers {
  ptx::Mbarrier filled[kDepth], drained[kDepth];

  ANYATTN_DEVICE void init(uint32_t reader_warps, uint32_t writers = 1) {
    for (ptx::Mbarrier& barrier : filled) barrier.init(writers);
    for (ptx::Mbarrier& barrier : drained) barrier.init(reader_warps);
  }
};

/// One side's position in a ring. The loader pushes; each reader warp waits, then releases.
template <class Item, int kDepth>
class Ring {
 public:
  ANYATTN_DEVICE Ring(Item (&items)[kDepth], RingBarriers<kDepth>& barriers, uint32_t count = 0)
      : items_(items), barriers_(barriers), count_(count % (2 * kDepth)) {}

  /// Pushes what write(item) makes, in place.
  template <class Write>
  ANYATTN_DEVICE void push_written(Write write) {
    write(claim());
    barriers_.filled[slot()].arrive();
    advance();
  }

  /// Pushes an item that TMA will fill: start(item, slot, barrier) must start `bytes` of loads.
  template <class Start>
  ANYATTN_DEVICE void push_loads(uint32_t bytes, Start start) {
    push_loads(bytes, [](uint32_t) {}, start);
  }

  /// The same, after write(slot) has stored what travels beside it.
  template <class Write, class Start>
  ANYATTN_DEVICE void push_loads(uint32_t bytes, Write write, Start start) {
    Item& item = claim();
    write(slot());
    barriers_.filled[slot()].arrive_expecting(bytes);
    start(item, slot(), barriers_.filled[slot()]);
    advance();
  }

  /// The same, for an item that is one tile.
  ANYATTN_DEVICE void push(const MappedTensor& tensor, const TileCoord& at) {
    push_loads(sizeof(Item), [&](Item& tile, uint32_t, ptx::Mbarrier& landed) {
      tile.start_load(tensor, at, landed);
    });
  }

  /// The same, by a whole warp, with start(tile, barrier).
  template <class Start>
  ANYATTN_DEVICE void push_as_warp(Start start) {
    Item& item = claim();
    if (ptx::elect_one()) barriers_.filled[slot()].arrive_expecting(sizeof(Item));
    start(item, barriers_.filled[slot()]);
    __syncwarp();
    advance();
  }

  /// Pushes an item that a warp's lanes fill with copy(item). Each of them counts as a writer.
  template <class Copy>
  ANYATTN_DEVICE void push_copies(Copy copy) {
    copy(claim());
    barriers_.filled[slot()].arrive_after_copies();
    advance();
  }

  /// Waits until the item that was pushed `age` ago has landed, with 1 for the last.
  ANYATTN_DEVICE void wait_for_pushed(uint32_t age) const {
    Ring(items_, barriers_, count_ + 2 * kDepth - age).wait();
  }

  /// Returns a free item, whose loads another ring announces. Readers do not wait for it here.
  ANYATTN_DEVICE Item& push_unannounced() {
    Item& item = claim();
    advance();
    return item;
  }

  /// Where warps fill an item together, each claims it, writes its part, and publishes.
  ANYATTN_DEVICE Item& claim() {
    barriers_.drained[slot()].wait(lap() ^ 1);
    return items_[slot()];
  }
  ANYATTN_DEVICE void publish() {
    if (ptx::elect_one()) barriers_.filled[slot()].arrive();
    advance();
  }

  ANYATTN_DEVICE const Item& wait() const {
    barriers_.filled[slot()].wait(lap());
    return front();
  }

  /// The item last waited for, and its index in any array that travels beside the ring's.
  ANYATTN_DEVICE const Item& front() const { return items_[slot()]; }
  ANYATTN_DEVICE uint32_t slot() const { return count_ % kDepth; }

  /// The items that have passed. Unless the depth is a power of 2, it wraps after two laps.
  ANYATTN_DEVICE uint32_t count() const { return count_; }

  /// The position after this one, to wait for while the front is still held. Or else this one.
  ANYATTN_DEVICE Ring next(bool moves = true) const {
    Ring ahead = *this;
    if (moves) ahead.advance();
    return ahead;
  }

  /// Call once all of the warp's reads of the item have ended: its wgmmas have been waited for, and
  /// what it loaded has been used. The arrival does not order a pending load before TMA's write.
  ANYATTN_DEVICE void release() {
    if (ptx::elect_one()) barriers_.drained[slot()].arrive();
    advance();
  }

  /// The same, for an item that all the cluster's CTAs fill. Their readers all count.
  ANYATTN_DEVICE void release_in_cluster() {
    if (ptx::lane_index() < ptx::cluster_size())
      ptx::arrive_in(ptx::lane_index(), barriers_.drained[slot()]);
    advance();
  }

  /// The same, for a reader that is one thread.
  ANYATTN_DEVICE void release_alone() {
    barriers_.drained[slot()].arrive();
    advance();
  }

  /// Moves on from an item that other warps release.
  ANYATTN_DEVICE void pass() { advance(); }

  /// The wait keeps a warp from releasing a slot twice in one lap.
  ANYATTN_DEVICE void skip() {
    wait();
    release();
  }

 private:
  static constexpr bool kWrapsByItself = (kDepth & (kDepth - 1)) == 0;

  ANYATTN_DEVICE uint32_t lap() const { return count_ / kDepth % 2; }
  ANYATTN_DEVICE void advance() {
    count_ = !kWrapsByItself && count_ == 2 * kDepth - 1 ? 0 : count_ + 1;
  }

  Item (&items_)[kDepth];
  RingBarriers<kDepth>& barriers_;
  uint32_t count_;
};

}  // namespace anyattn::tile

// The split-KV kernels' tile scheduler for `indices`. A tile's rows share one list, and its columns
// are that list's places: see key_list.cuh. All lists are as long, so tiles go to the workers in
// turn, and the host chooses the splits.
#pragma once

#include <cstdint>

#include "attention/key_list.cuh"
#include "attention/packed_rows.cuh"
#include "attention/worker.cuh"
#include "core/families/sparse_forward.h"

namespace anyattn::attention {

/// Some of a work's blocks. Those that lie 32 apart are in it or not together.
struct BlockSet {
  uint32_t bits;

  ANYATTN_DEVICE bool contains(int block) const { return (bits >> block % 32 & 1) != 0; }
};

/// Its `columns` are places, while `seen` and `clear` are keys. It has no `unmasked`.
struct SparseWork : PackedWork {
  KeyList list;
  Span clear;      ///< What all the rows see, as far as anything but the list and `mask` goes
  BlockSet whole;  ///< The blocks that have such a key at every place
};

template <class Worker, int kKeys>
class SparseScheduler {
 public:
  using Work = SparseWork;
  struct State {};

  static constexpr uint32_t kNone = UINT32_MAX;

  explicit SparseScheduler(const core::Launch& launch)
      : SparseScheduler(launch.problem, launch.own<core::SplitKvSchedule>().splits,
                        core::SparseTiles(launch.problem, launch.schedule.queries.tile.queries)) {}

  ANYATTN_DEVICE static bool is_dynamic() { return false; }
  ANYATTN_DEVICE static bool is_persistent() { return false; }
  ANYATTN_DEVICE static bool uses_stream_k() { return false; }
  ANYATTN_DEVICE static void prefetch(const core::Problem&) {}
  template <int kThreads, class Sync>
  ANYATTN_DEVICE static void find_share(State&, const core::Problem&, Sync) {}

  ANYATTN_DEVICE uint32_t next(uint32_t last, State&, const core::Problem&) const {
    const uint32_t index = last == kNone ? Worker::index() : last + Worker::count();
    return index < count_ ? index : kNone;
  }

  /// A whole warp describes a tile index. Those of one group of heads are adjacent, so that its
  /// keys stay in L2.
  template <bool kFloat8, bool kLean = false>
  ANYATTN_DEVICE void describe(Work& work, uint32_t index, int, const State&,
                               const core::Problem& p) const {
    const uint32_t tile = tiles_.value() - 1 - index % tiles_, block = tile / tiles_each_;
    const uint32_t unit = index / tiles_ % units_, split = index / tiles_ / units_ % splits_;
    const uint32_t owner = index / tiles_ / units_ / splits_;
    const bool varlen = p.varlen(core::Side::kQueries);
    const core::Batch batch =
        varlen ? sequence_of(block, p) : core::Batch{owner / inner_, owner % inner_};
    core::SplitSequence sequence = read_sequence(p, batch);
    // Whatever the offsets hold, each token has its own tiles.
    if (varlen && block - sequence.first_token >= static_cast<uint32_t>(sequence.tokens))
      sequence.first_token = block, sequence.tokens = 1, sequence.band = {};
    const int group = group_.value(), block_size = p.lists.query_block.value();
    const int query = block * block_size - sequence.first_token;
    const int first = query * group + tile % tiles_each_ * Worker::rows();
    const int rows =
        min((query + min(block_size, sequence.tokens - query)) * group - first, Worker::rows());
    work.packed = {batch, sequence.first_token, static_cast<int>(unit * group), group_, first,
                   rows};
    work.live_rows = core::clamp(sequence.band.rows().end * group - first, 0, rows);
    work.kv_head = unit * group / kv_group_, work.first_key = sequence.first_key;
    work.band = sequence.band, work.shift = sequence.shift;
    work.partial_step = units_.value() * splits_.value();
    work.partial =
        ((owner * p.queries + sequence.first_token) * group + first) * work.partial_step +
        unit * splits_.value() + split;
    work.is_only_tile = work.resumes = work.continues = false;
    work.completes = splits_.value() == 1;
    work.columns = work.seen = {}, work.descales = {1, 1};
    work.list = KeyList::of(p, batch, block, unit * group);
    __syncwarp();
    if (isa::uniform(work.live_rows) == 0) return;
    describe_keys(work, split, index >= Worker::count(), p);
    if (kFloat8) work.descales = Descales::of(p, work.packed.batch, work.kv_head);
  }

 private:
  /// A longer list is read whole only while the worker is busy with the tile before.
  static constexpr uint32_t kShortList = 256;

  SparseScheduler(const core::Problem& p, int32_t splits, const core::SparseTiles& tiles)
      : tiles_(tiles.in_sequence),
        tiles_each_(tiles.in_block),
        units_(p.heads / core::packed_heads(p)),
        splits_(splits),
        inner_(p.batch.inner),
        group_(core::packed_heads(p)),
        kv_group_(p.group_size()),
        count_(tiles.all * splits) {}

  /// The last sequence of a varlen q that starts no later than a token, or else the first.
  ANYATTN_DEVICE static core::Batch sequence_of(uint32_t token, const core::Problem& p) {
    const auto count = static_cast<uint32_t>(p.batch.inner);
    uint32_t first = 0;
#pragma unroll 1
    for (uint32_t step = count; step > 1;) {
      step = core::ceil_div<uint32_t>(step, isa::kLanes);
      const uint32_t next = first + (isa::lane_index() + 1) * step;
      const bool is_later = isa::lane_index() == isa::kLanes - 1 || next >= count ||
                            p.cu_seqlens_q.integer({}, next, 0) > token;
      first += isa::first_lane(isa::ballot(is_later)) * step;
    }
    return {0, first};
  }

  ANYATTN_DEVICE void describe_keys(Work& work, uint32_t split, bool has_time,
                                    const core::Problem& p) const {
    const auto [keys, clear] = visible_keys(work, p);
    work.seen = keys, work.clear = clear.within(keys);
    __syncwarp();
    uint32_t masked = p.mask.present ? ~0U : 0;
    const int end = isa::uniform(keys.empty()) ? 0 : scan(work, masked, has_time, p);
    const Span mine = Portion{split, split + 1, splits_.value()}.of(core::ceil_div(end, kKeys));
    __syncwarp();
    if (isa::uniform(mine.empty())) {
      work.seen = {};
    } else {
      work.columns = {mine.begin * kKeys, mine.end * kKeys};
      work.whole = {~rotated(masked, 32 - mine.begin % 32)};
    }
  }

  ANYATTN_DEVICE static uint32_t rotated(uint32_t bits, uint32_t left) {
    return bits << left % 32 | bits >> (32 - left) % 32;
  }

  /// Returns where the places in use end, and adds the blocks that need a mask to `masked`.
  ANYATTN_DEVICE static int scan(const Work& work, uint32_t& masked, bool has_time,
                                 const core::Problem& p) {
    constexpr int kInLine = 128 / sizeof(int32_t);
    const int length = p.lists.length, size = p.lists.key_block.value();
#pragma unroll 1
    for (int first = 0; first < length; first += isa::kLanes * kInLine)
      work.list.prefetch(min(first + isa::lane_index() * kInLine, length - 1), p);
    int end = 0;
#pragma unroll 1
    for (int last = length - 1; last >= 0; last -= isa::kLanes) {
      const int index = last - isa::lane_index(), first = work.list.first_key(index, p);
      const Span own{first, first + min(size, INT32_MAX - max(first, 0))};
      const bool is_used = first >= 0 && !(own & work.seen).empty();
      if (end == 0) {
        const isa::Lanes used = isa::ballot(is_used);
        if (used == 0) continue;
        end = isa::shuffle(index * size + (own & work.seen).end - first, isa::first_lane(used));
        if (end % kKeys != 0) masked |= 1U << end / kKeys % 32;
      }
      if (index >= 0 && index * size < end && (first < 0 || !work.clear.covers(own))) {
        const Span blocks = Blocks<kKeys>{}.touching({index * size, (index + 1) * size});
        masked |= blocks.size() >= 32 ? ~0U : rotated((1U << blocks.size()) - 1, blocks.begin);
      }
      if (length > kShortList && !has_time) return masked = ~0U, end;
    }
#pragma unroll 1
    for (int step = 1; step < isa::kLanes; step *= 2) masked |= isa::shuffle_xor(masked, step);
    return end;
  }

  core::Divisor tiles_, tiles_each_, units_, splits_, inner_, group_, kv_group_;
  uint32_t count_;
};

}  // namespace anyattn::attention

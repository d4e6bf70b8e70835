// Stream-K: a split-KV schedule that each CTA works out for itself, with no kernel before it.
//
// A unit is some of a sequence's rows with all their keys. The units' blocks of keys lie end to
// end, with a gap after each for what starting a work costs, and that line is cut into equal
// shares. So only a share's first and last units can be split. The CTAs of a share, one for each KV
// head and each tile of a unit, read the same pages at the same time.
#pragma once

#include <cstdint>

#include "attention/packed_rows.cuh"
#include "core/families/split_kv.h"

namespace anyattn::attention {

template <class Worker, int kKeys>
class StreamK {
 public:
  static constexpr int kMostWarps = 12, kMostKnown = 4;

  /// In shared memory.
  struct State {
    core::SplitSequence sequence;  ///< Of the current work
    SplitPlace place;
    uint32_t share;         ///< Its length
    uint32_t owner, start;  ///< The sequence to look at next, and where it starts
    uint32_t from;          ///< What comes before has been taken
    /// Sequences whose lengths have been read. Reading more waits behind the loads of k and v.
    core::SplitSequence known[kMostKnown];
    uint32_t first_known, known_count;
    uint32_t sums[kMostWarps];
  };

  StreamK(const core::Launch& launch, const core::Problem& p, const core::SplitKvSchedule& own)
      : shape_(own.stream_k),
        combine_(own.combine),
        split_units_(launch.at(own.split_units)),
        owners_(p.owners(core::Side::kQueries).product()),
        group_(p.group_size()),
        unit_queries_(shape_.unit_rows / group_ + 1),
        inner_(p.owners(core::Side::kQueries).inner),
        unit_rows_(shape_.unit_rows),
        kv_heads_(p.kv_heads),
        members_(p.kv_heads *
                 core::ceil_div<int64_t>(shape_.unit_rows, launch.schedule.queries.tile.queries)),
        shares_(shape_.shares) {}

  ANYATTN_DEVICE bool is_used() const { return shape_.shares != 0; }

  /// The first `kThreads` threads find the CTA's share. They must sync() again before `advance`.
  template <int kThreads, class Sync>
  ANYATTN_DEVICE void start(State& state, const core::Problem& p, Sync sync) const {
    constexpr int kWarps = kThreads / isa::kLanes;
    static_assert(kWarps <= kMostWarps);
    const uint32_t each = core::ceil_div<uint32_t>(owners_, kThreads), first = threadIdx.x * each;
    const uint32_t last = min(first + each, owners_) - 1;
    core::SplitSequence sequence{};
    uint32_t mine = 0, length = 0;
#pragma unroll 1
    for (uint32_t i = 0; i < each; ++i) {
      if (first + i >= owners_) continue;
      sequence = read_sequence(p, batch_of(first + i));
      const Load load = load_of(sequence, p);
      mine += length = load.units * load.length;
    }
    __syncwarp();
    uint32_t end = isa::sum_up_to_lane(mine), total = 0;
    if (isa::lane_index() == isa::kLanes - 1) state.sums[threadIdx.x / isa::kLanes] = end;
    if (threadIdx.x == 0) state.owner = owners_;
    if (threadIdx.x == 0 && leads() && split_units_ != nullptr) split_unit() = {};
    sync();
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      total += state.sums[warp];
      if (warp < threadIdx.x / isa::kLanes) end += state.sums[warp];
    }
    const uint32_t share = max((total - min(total, kGap) + shape_.shares - 1) / shares_, kLeast);
    const uint32_t begin = share_index() * share;
    const isa::Lanes finder = isa::ballot(begin >= end - mine && begin < end);
    if (finder == 0) return;
    const uint32_t behind = isa::lane_index() - isa::first_lane(finder);
    const uint32_t known = each > 1 ? 1 : min(isa::kLanes - isa::first_lane(finder), kMostKnown);
    if (behind < known) state.known[behind] = sequence;
    if (behind != 0) return;
    const bool in_last = begin >= end - length;
    state.share = share, state.from = begin, state.first_known = last, state.known_count = known;
    state.owner = in_last ? last : first, state.start = end - (in_last ? length : mine);
  }

  /// A whole warp moves on to the CTA's next work, if there is one.
  ANYATTN_DEVICE bool advance(State& state, const core::Problem& p) const {
#pragma unroll 1
    for (uint32_t owner; (owner = isa::uniform(state.owner)) < owners_;) {
      const uint32_t end = (share_index() + 1) * state.share;
      if (isa::uniform(state.from >= end)) break;
      if (isa::uniform(owner - state.first_known >= state.known_count)) {
        state.known[0] = read_sequence(p, batch_of(owner));
        state.first_known = owner, state.known_count = 1;
      }
      __syncwarp();
      state.sequence = state.known[owner - state.first_known];
      __syncwarp();
      const Load load = load_of(state.sequence, p);
      const uint32_t start = state.start, from = max(state.from, start);
      const uint32_t unit = (from - start + load.length - load.blocks) / load.length;
      const uint32_t at = start + unit * load.length;
      __syncwarp();
      if (unit + 1 >= load.units)
        state.owner = owner + 1, state.start = start + load.units * load.length;
      state.from = unit < load.units ? at + load.length : from;
      __syncwarp();
      const int first_row =
          unit * shape_.unit_rows + Worker::index() % members_ / kv_heads_ * Worker::rows();
      if (isa::uniform(unit >= load.units || at >= end || first_row >= rows_of(state.sequence)))
        continue;
      place(state, first_row, at, load.blocks);
      if (isa::uniform(leads() && state.place.split == 0 && state.sequence.splits > 1))
        list_split_unit(state, owner);
      return true;
    }
    return false;
  }

 private:
  static constexpr uint32_t kGap = core::ceil_div(core::kStartKeys, kKeys);
  static constexpr uint32_t kLeast = core::ceil_div(core::kLeastKeysInSplit, kKeys);

  struct Load {
    uint32_t units;
    uint32_t blocks, length;  // of each. Units that may not be split are one block and a long gap.
  };

  ANYATTN_DEVICE core::Batch batch_of(uint32_t owner) const {
    return {owner / inner_, owner % inner_};
  }
  ANYATTN_DEVICE int rows_of(const core::SplitSequence& sequence) const {
    return sequence.tokens * group_;
  }
  ANYATTN_DEVICE uint32_t share_index() const { return Worker::index() / members_; }
  ANYATTN_DEVICE bool leads() const { return Worker::index() % members_ == 0 && Worker::leads(); }

  ANYATTN_DEVICE core::SplitUnit& split_unit() const {
    return isa::in_global(split_units_)[share_index()];
  }

  /// All of a sequence's units count as its last.
  ANYATTN_DEVICE Load load_of(const core::SplitSequence& sequence, const core::Problem& p) const {
    const int end = sequence.band.rows().end;
    const Span keys = keys_of(sequence.band, sequence.shift, {end - unit_queries_, end}, p);
    const uint32_t blocks = max(core::ceil_div<uint32_t>(keys.size(), kKeys), 1U);
    return {(rows_of(sequence) + shape_.unit_rows - 1) / unit_rows_,
            split_units_ != nullptr ? blocks : 1, blocks + kGap};
  }

  /// A split unit's partial results take the place of the last unit of the share where it starts,
  /// and as many after that as it needs.
  ANYATTN_DEVICE void place(State& state, int first_row, uint32_t at, uint32_t blocks) const {
    const uint32_t share = state.share, begin = share_index() * share;
    const uint32_t first = at / share, splits = (at + blocks - 1) / share - first + 1;
    const uint32_t unit_row = first_row - first_row % unit_rows_;
    state.sequence.splits = splits;
    state.sequence.partials =
        ((2 * first + 1) * shape_.unit_rows - unit_row * splits) * kv_heads_.value();
    state.place = {.kv_head = Worker::index() % kv_heads_,
                   .first_row = first_row,
                   .split = share_index() - first,
                   .portion = {max(begin, at) - at, begin + share - at, blocks}};
    __syncwarp();
  }

  ANYATTN_DEVICE void list_split_unit(const State& state, uint32_t owner) const {
    const core::SplitSequence& sequence = state.sequence;
    const uint32_t first_row = state.place.first_row;
    const uint32_t rows = min(rows_of(sequence) - first_row, shape_.unit_rows);
    split_unit() = {
        {owner, combine_.parts(first_row, sequence.splits), sequence.splits, sequence.partials},
        combine_.parts(rows, sequence.splits),
        {sequence.first_token, sequence.tokens}};
  }

  core::StreamKShape shape_;
  core::CombineShape combine_;
  core::SplitUnit* split_units_;  // null if nothing may be split
  uint32_t owners_;
  int32_t group_, unit_queries_;
  core::Divisor inner_, unit_rows_, kv_heads_, members_, shares_;
};

}  // namespace anyattn::attention

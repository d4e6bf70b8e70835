// The split-KV kernels' tile scheduler. core/families/split_kv.h describes its schedules.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "attention/packed_rows.cuh"
#include "attention/sparse_scheduler.cuh"
#include "attention/stream_k.cuh"
#include "attention/tile_scheduler.cuh"
#include "attention/worker.cuh"
#include "core/families/split_kv.h"

namespace anyattn::attention {

/// A sequence's segments, for `batch_invariant`. They are a whole number of blocks long.
struct Segments {
  int32_t origin;
  uint32_t size;

  ANYATTN_DEVICE Segments(const core::Band& band, int block)
      : origin(band.columns().begin), size(core::kSegmentKeys / block * block) {}

  /// The numbers of those that have some of these keys.
  ANYATTN_DEVICE Span touching(Span keys) const {
    if (keys.empty()) return {};
    return {static_cast<int>((keys.begin - origin) / size),
            static_cast<int>((keys.end - 1 - origin) / size + 1)};
  }

  ANYATTN_DEVICE Span part(int segment, Span keys) const {
    const uint32_t begin = origin + segment * size;
    return keys & Span{static_cast<int>(begin), static_cast<int>(min(begin + size, keys.end))};
  }
};

/// Hands out tiles of packed rows, each with a split of its keys in blocks of `kKeys`.
template <class Worker, int kKeys>
class SplitScheduler {
  using Header = core::SplitHeader;

 public:
  using Work = PackedWork;
  using State = typename StreamK<Worker, kKeys>::State;

  static constexpr uint32_t kNone = UINT32_MAX;

  explicit SplitScheduler(const core::Launch& launch)
      : SplitScheduler(launch, launch.problem, launch.own<core::SplitKvSchedule>(),
                       launch.schedule.queries.tile.queries) {}

  ANYATTN_DEVICE bool uses_stream_k() const { return stream_k_.is_used(); }

  /// See StreamK::start.
  template <int kThreads, class Sync>
  ANYATTN_DEVICE void find_share(State& state, const core::Problem& p, Sync sync) const {
    stream_k_.template start<kThreads>(state, p, sync);
  }

  /// Whether CTAs take their works from shared queues.
  ANYATTN_DEVICE bool is_dynamic() const { return header_ != nullptr; }

  /// Otherwise a CTA's only tile index is its own.
  ANYATTN_DEVICE bool is_persistent() const { return is_dynamic() || stream_k_.is_used(); }

  /// A warp of each CTA asks L2 for the lengths, and for a part of the page table. The first load
  /// of k waits for each of those in turn, while this need not wait even for the kernel before.
  ANYATTN_DEVICE void prefetch(const core::Problem& p) const {
    if (!p.ragged()) return;
    constexpr int kInLine = 128 / sizeof(int32_t);
    const uint32_t sequence = blockIdx.x % sequences_;
    const uint32_t entry = (blockIdx.x / sequences_ * isa::kLanes + isa::lane_index()) * kInLine;
    const auto fetch = [](const core::Operand& array, core::Batch batch, uint32_t token) {
      if (array.present) isa::prefetch_into_l2(array.row(batch, token, 0));
    };
    fetch(p.cu_seqlens_q, {}, sequence), fetch(p.kv_lengths, {0, sequence}, 0);
    if (entry < p.keys / p.pages.by_size) fetch(p.page_table, {0, sequence}, entry);
  }

  /// A whole warp takes the CTA's tile index after `last`. kNone comes before and after them all.
  ANYATTN_DEVICE uint32_t next(uint32_t last, State& state, const core::Problem& p) const {
    if (stream_k_.is_used()) return stream_k_.advance(state, p) ? 0 : kNone;
    if (header_ == nullptr) return last == kNone ? Worker::index() : kNone;
    return last == kNone ? isa::uniform(first_listed()) : next_listed(last);
  }

  /// A whole warp describes a tile index's `step`-th work. Segments make more than one, and so does
  /// a hint that was too small.
  ///
  /// Hopper's scheduler warp has few registers. Its `work` lies in shared memory, so after each
  /// __syncwarp it need keep nothing of that. `kLean` is for the even schedule and a `work` in
  /// registers, where every instruction delays a short call.
  template <bool kFloat8, bool kLean = false>
  ANYATTN_DEVICE void describe(PackedWork& work, uint32_t index, int step, const State& state,
                               const core::Problem& p) const {
    const bool in_stream = !kLean && stream_k_.is_used();
    const core::SplitSequence entry =
        in_stream ? state.sequence : entry_of<kLean>(index / kv_heads_, p);
    const int tokens = entry.tokens;
    work.packed.batch = {entry.batch_outer, entry.batch_inner},
    work.packed.first_token = entry.first_token;
    work.first_key = entry.first_key, work.band = entry.band, work.shift = entry.shift;
    converge<kLean>();
    const SplitPlace place = in_stream ? state.place : locate<kLean>(index, entry, work.band);
    const bool is_hinted = (kLean || !is_persistent()) && p.varlen(core::Side::kQueries);
    const int stride = is_hinted ? tiles_each_ * Worker::rows() : 0;
    const int first = place.first_row + step * stride, group = group_.value();
    const int rows = core::clamp(tokens * group - first, 0, tile_rows_);
    const int live_rows = core::clamp(work.band.rows().end * group - first, 0, rows);
    const uint32_t partial_step = kv_heads_.value() * entry.splits;
    work.packed.first_head = place.kv_head * group, work.packed.group = group_;
    work.packed.first = first, work.packed.rows = rows;
    work.live_rows = live_rows, work.kv_head = place.kv_head;
    work.partial =
        entry.partials + first * partial_step + place.kv_head * entry.splits + place.split;
    work.partial_step = partial_step;
    work.is_only_tile = rows == tokens * group;
    work.completes = entry.splits == 1, work.resumes = false;
    work.continues = is_hinted && first + stride < tokens * group;
    work.columns = work.seen = work.unmasked = {};
    work.descales = {1, 1};
    converge<kLean>();
    if (agreed<kLean>(live_rows) == 0) return;
    describe_keys<kLean>(work, place.portion, step, p);
    if (kFloat8) work.descales = Descales::of(p, work.packed.batch, work.kv_head);
  }

 private:
  SplitScheduler(const core::Launch& launch, const core::Problem& p,
                 const core::SplitKvSchedule& own, int rows)
      : stream_k_(launch, p, own),
        header_(launch.at(own.header)),
        list_(launch.at(own.tile_list)),
        kv_heads_(p.kv_heads),
        group_(p.group_size()),
        inner_(p.owners(core::Side::kQueries).inner),
        sequences_(p.batch.inner),
        entries_each_(int64_t{own.tiles_each} * own.splits),
        tiles_each_(own.tiles_each),
        splits_(own.splits),
        partials_each_((p.varlen(core::Side::kQueries) ? 1 : p.queries) * p.heads * own.splits),
        own_partials_(own.partials),
        cached_keys_(own.cached_keys),
        tile_rows_(own.stream_k.shares > 0 ? std::min<int32_t>(own.stream_k.unit_rows, rows)
                                           : rows) {}

  ANYATTN_DEVICE uint32_t first_listed() const {
    const auto [boundary, end, memory_ctas, unused] = *reinterpret_cast<const uint4*>(header_);
    if (Worker::index() < memory_ctas) return boundary + Worker::index();
    return Worker::index() - memory_ctas < boundary ? Worker::index() - memory_ctas : kNone;
  }

  /// From the queue of the `last`, until that is empty.
  ANYATTN_DEVICE uint32_t next_listed(uint32_t last) const {
    const uint32_t boundary = isa::uniform(header_->ends[0]), end = isa::uniform(header_->ends[1]);
    if (end <= Worker::count()) return kNone;
    const auto take = [&](bool memory_bound) {
      uint32_t index = 0;
      if (isa::lane_index() == 0) index = atomicAdd(&header_->next[memory_bound], 1);
      index = isa::uniform(index);
      return index < (memory_bound ? end : boundary) ? index : kNone;
    };
    const uint32_t index = take(last >= boundary);
    return index != kNone || boundary == 0 || boundary == end ? index : take(last < boundary);
  }

  template <bool kLean>
  ANYATTN_DEVICE static void converge() {
    if (!kLean) __syncwarp();
  }
  template <bool kLean>
  ANYATTN_DEVICE static int agreed(int value) {
    return kLean ? value : isa::uniform(value);
  }

  template <bool kLean>
  ANYATTN_DEVICE core::SplitSequence entry_of(uint32_t index, const core::Problem& p) const {
    if (!kLean && is_dynamic()) return isa::in_global(list_)[index];
    const uint32_t owner = index / entries_each_;
    core::SplitSequence entry = read_sequence<!kLean>(p, {owner / inner_, owner % inner_});
    entry.first = owner * entries_each_.value(), entry.splits = splits_,
    entry.partials = (p.varlen(core::Side::kQueries) ? entry.first_token : owner) * partials_each_;
    return entry;
  }

  template <bool kLean>
  ANYATTN_DEVICE void describe_keys(PackedWork& work, Portion portion, int step,
                                    const core::Problem& p) const {
    auto [keys, clear] = visible_keys(work, p);
    if (p.mask.present) clear = {};
    converge<kLean>();
    if (agreed<kLean>(keys.empty())) return;

    int start = keys.begin;
    if (p.batch_invariant) {
      const int part = agreed<kLean>(portion.begin + step), splits = agreed<kLean>(portion.whole);
      const Segments segments(work.band, kKeys);
      const Span all = segments.touching(
          splits > 1 ? keys_of(work.band, work.shift, work.band.rows(), p) : keys);
      keys = segments.part(all.begin + part, keys);
      start = keys.begin - static_cast<uint32_t>(keys.begin - segments.origin) % kKeys;
      if (splits == 1) {
        work.partial = own_partials_ + Worker::index() * Worker::rows(), work.partial_step = 1;
        work.resumes = part > 0, work.continues = part + 1 < all.size();
        work.completes = part + 1 == all.size();
      }
    } else {
      const Blocks<kKeys> all{keys};
      const Span mine = portion.of(all.count());
      if (agreed<kLean>(mine.empty())) return;
      keys = {all.start_of(mine.begin),
              mine.end == all.count() ? keys.end : all.start_of(mine.end)};
      start = keys.begin;
    }
    if (agreed<kLean>(keys.empty())) return;
    const Span columns{start, keys.end};
    work.seen = keys, work.columns = columns;
    work.unmasked = Blocks<kKeys>{columns}.inside(clear.within(keys));
  }

  /// Within a sequence, tiles that read the same keys are adjacent, so that they meet in L2. If
  /// they differ much in length, as many heads as L2 holds go together, longest tile first.
  template <bool kLean>
  ANYATTN_DEVICE SplitPlace locate(uint32_t index, const core::SplitSequence& entry,
                                   const core::Band& band) const {
    const int tokens = entry.tokens;
    const uint32_t tiles = !kLean && is_dynamic()
                               ? core::ceil_div<uint32_t>(tokens * group_.value(), Worker::rows())
                               : tiles_each_;
    const auto place = [&](uint32_t kv_head, int tile, uint32_t split) {
      return SplitPlace{kv_head, tile * Worker::rows(), split, {split, split + 1, entry.splits}};
    };
    if (tiles <= 1) return place(index % kv_heads_, 0, index / kv_heads_ - entry.first);
    const uint32_t heads = kv_heads_.value(), keys = max(band.columns().size(), 1);
    const uint32_t together = keys / 4 > tokens ? 1 : core::clamp(cached_keys_ / keys, 1U, heads);
    const uint32_t each = tiles * entry.splits, local = index - entry.first * heads;
    const uint32_t first_head = local / (each * together) * together;
    const uint32_t within = local - first_head * each, count = min(together, heads - first_head);
    return place(first_head + within % count, tiles - 1 - within / count % tiles,
                 within / count / tiles);
  }

  StreamK<Worker, kKeys> stream_k_;
  Header* header_;
  const core::SplitSequence* list_;
  core::Divisor kv_heads_, group_, inner_, sequences_, entries_each_;
  uint32_t tiles_each_, splits_, partials_each_;  // the last for a sequence, or for a varlen token
  uint32_t own_partials_, cached_keys_;
  int32_t tile_rows_;
};

template <class Worker, int kKeys, bool kSparse>
using PackedScheduler =
    std::conditional_t<kSparse, SparseScheduler<Worker, kKeys>, SplitScheduler<Worker, kKeys>>;

}  // namespace anyattn::attention

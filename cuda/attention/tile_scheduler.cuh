// The tile scheduler, which hands one side's tiles to the CTAs of a grid.
#pragma once

#include <cstdint>

#include "attention/work.cuh"
#include "attention/worker.cuh"
#include "core/families/dense.h"

namespace anyattn::attention {

/// One of `parts` runs into which `count` things are cut.
ANYATTN_DEVICE Span fair_share(uint32_t part, uint32_t parts, uint32_t count) {
  const uint32_t each = count / parts, extra = count % parts;
  const int first = part * each + min(part, extra);
  return {first, static_cast<int>(first + each + (part < extra))};
}

/// A CTA's first tile index is its own index. In a persistent grid it takes further ones from a
/// counter.
template <class Worker = SingleCta<0>>
class TileCounter {
 public:
  TileCounter(const core::Launch& launch, core::Side side)
      : header_(launch.of(side).dynamic ? launch.at(launch.schedule.scheduler) : nullptr) {}

  ANYATTN_DEVICE uint32_t first() const { return Worker::index(); }
  ANYATTN_DEVICE uint32_t next() const {
    return header_ != nullptr ? Worker::count() + atomicAdd(&header_->taken, 1) : UINT32_MAX;
  }

  /// In place of both, for tiles that wait for earlier ones: a CTA that has yet to start holds
  /// none.
  ANYATTN_DEVICE uint32_t draw() const { return atomicAdd(&header_->taken, 1); }

 protected:
  core::SchedulerHeader* header_;
};

/// Heads go in groups whose columns fit in L2. Within a group the longest tiles go first, so the
/// grid ends on short ones. A varlen side's sequences go one by one, in the order of the table that
/// `support::prepare_scheduler` makes. The planner keeps the number of tiles under 2^31.
template <core::Side kSide, int kRows, class Worker = SingleCta<kRows>>
class TileScheduler : public TileCounter<Worker> {
  using TileCounter<Worker>::header_;
  static constexpr bool kOfKeys = kSide == core::Side::kKeys;
  static constexpr uint32_t kTilesToBalance = 2;  // for each CTA

 public:
  /// A tile, before its sequence's lengths are known.
  struct Place {
    uint32_t owner;  // counting through Problem::owners
    uint32_t head;   // of the results
    uint32_t tile;
  };

  explicit TileScheduler(const core::Launch& launch) : TileCounter<Worker>(launch, kSide) {
    const core::Problem& p = launch.problem;
    const auto schedule = launch.own<core::DenseSchedule>().of(kSide);
    heads_ = kOfKeys ? p.kv_heads * schedule.splits : p.heads;
    all_heads_ = p.owners(kSide).product() * heads_;
    owners_inner_ = p.owners(kSide).inner;
    tiles_per_head_ = core::ceil_div(kOfKeys ? p.keys : p.queries, kRows);
    cached_columns_ = schedule.cached_columns;
    at_once_ = launch.of(kSide).at_once;
    group_size_ = p.group_size();
    splits_ = schedule.splits, token_splits_ = schedule.token_splits;
    head_splits_ = splits_ / token_splits_;
    shared_sums_ = schedule.parts == 1;
    sharers_inner_ = p.sharers(kSide).inner > 0 ? p.sharers(kSide).inner : 1;
    sources_ = p.sharers(kSide).product() * group_size_;
    reversed_ = schedule.reversed;
  }

  ANYATTN_DEVICE bool has(uint32_t tile_index, const core::Problem& p) const {
    return tile_index <
           (p.varlen(kSide) ? header_->entries * heads_ : all_heads_ * tiles_per_head_);
  }

  ANYATTN_DEVICE Place locate(uint32_t tile_index, const core::Problem& p) const {
    if (!p.varlen(kSide)) {
      const Place place =
          order(tile_index, all_heads_, tiles_per_head_, kOfKeys ? p.queries : p.keys);
      return {place.head / heads_, place.head % heads_, place.tile};
    }
    const auto entry =
        reinterpret_cast<const core::TileListEntry*>(header_ + 1)[tile_index / heads_];
    const core::Batch at{0, entry.sequence};
    const Place place =
        order(tile_index - entry.first * heads_, heads_,
              core::ceil_div(p.token_range(kSide, at).size, kRows),
              p.token_range(kOfKeys ? core::Side::kQueries : core::Side::kKeys, at).size);
    return {entry.sequence, place.head, place.tile};
  }

  /// A tile of keys sums over its sources: each query head that reads it, in each sequence that
  /// shares it. These are the ones that fall to this split.
  ANYATTN_DEVICE Span sources(Place place) const {
    if (!kOfKeys) return {0, 1};
    return fair_share(place.head % head_splits_, head_splits_, sources_);
  }

  /// The work for as many of `sources` as lie in the first one's sequence, up to `most`.
  ANYATTN_DEVICE Work work(Place place, Span sources, const core::Problem& p,
                           int most = INT32_MAX) const {
    Work work;
    const uint32_t sharer = kOfKeys ? sources.begin / group_size_ : 0;
    work.batch_outer = place.owner / owners_inner_ + sharer / sharers_inner_;
    work.batch_inner = place.owner % owners_inner_ + sharer % sharers_inner_;
    work.result_head = kOfKeys && shared_sums_ ? place.head / splits_ : place.head;
    if constexpr (kOfKeys) {
      const int in_group = sources.begin % group_size_;
      work.row_head = place.head / splits_;
      work.column_heads.begin = work.row_head * group_size_ + in_group;
      work.column_heads.end =
          work.column_heads.begin +
          min(min(sources.size(), most), static_cast<int>(group_size_) - in_group);
    } else {
      work.row_head = place.head;
      work.column_heads.begin = place.head / group_size_;
      work.column_heads.end = work.column_heads.begin + 1;
    }
    work.completes = work.column_heads.size() == sources.size();

    const core::Sequence sequence = p.sequence(kSide, work.batch());
    work.first_row = sequence.rows.first;
    work.first_column = sequence.columns.first;
    work.band = sequence.band;
    if (kOfKeys && token_splits_ > 1)
      work.band = work.band.narrowed(split_of(sequence.columns.size, place));
    work.rows.begin = place.tile * kRows;
    work.rows.end = work.rows.begin + min(kRows, sequence.rows.size - work.rows.begin);
    work.columns = work.band.seen_by_any(work.rows);
    return work;
  }

 private:
  ANYATTN_DEVICE Span split_of(uint32_t tokens, Place place) const {
    constexpr uint32_t kStep = core::kTokenSplitStep;
    const Span steps = fair_share(place.head % splits_ / head_splits_, token_splits_,
                                  (tokens + kStep - 1) / kStep);
    return {static_cast<int>(min(steps.begin * kStep, tokens)),
            static_cast<int>(min(steps.end * kStep, tokens))};
  }

  /// The head and tile of the `index`-th of `heads` x `tiles`.
  ANYATTN_DEVICE Place order(uint32_t index, uint32_t heads, uint32_t tiles,
                             uint32_t columns) const {
    const uint32_t cached = min(max(cached_columns_ / max(columns, 1U), 1U), heads);
    const uint32_t unit = kOfKeys ? 1 : group_size_;  // heads that read the same columns
    const uint32_t full_group = cached_columns_ == 0 ? 1 : min(cached, heads / unit) * unit;
    // The last group has tiles enough for the short ones to make up for the long.
    const uint32_t balanced =
        cached_columns_ == 0 ? 1 : (kTilesToBalance * at_once_ / tiles / unit + 1) * unit;
    const uint32_t last_group = min(max(full_group, balanced), heads);
    // Groups are counted from the end, so that a short one comes first.
    const uint32_t remaining = heads * tiles - 1 - index;
    const bool in_last = remaining < last_group * tiles;
    const uint32_t later_heads =
        in_last ? 0 : last_group + (remaining / tiles - last_group) / full_group * full_group;
    const uint32_t group = in_last ? last_group : min(full_group, heads - later_heads);
    const uint32_t within = remaining - later_heads * tiles;
    return {0, heads - 1 - later_heads - within % group,
            reversed_ ? within / group : tiles - 1 - within / group};
  }

  uint32_t heads_, all_heads_, owners_inner_, tiles_per_head_, cached_columns_;
  uint32_t at_once_, group_size_, splits_, head_splits_, token_splits_, sharers_inner_, sources_;
  bool reversed_, shared_sums_;
};

}  // namespace anyattn::attention

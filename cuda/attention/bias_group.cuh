// A bias group is the same tile of a few sequences that share a bias. A scheduler hands the groups
// to the CTAs.
#pragma once

#include <cstdint>

#include "attention/prepared_mask.cuh"
#include "attention/tile_scheduler.cuh"
#include "core/families/shared_bias.h"

namespace anyattn::attention {

/// What one kernel computes. dbias comes with dQ.
enum class SharedBiasResults { kOut, kDq, kDkDv };

template <SharedBiasResults kComputed>
struct SharedBiasPass {
  static constexpr SharedBiasResults kResults = kComputed;
  static constexpr bool kForward = kResults == SharedBiasResults::kOut;
  static constexpr bool kOfKeys = kResults == SharedBiasResults::kDkDv;
  static constexpr core::Side kSide = kOfKeys ? core::Side::kKeys : core::Side::kQueries;
};

/// Stands in for a mask that the call does not have.
static __device__ const uint64_t kEveryKey = UINT64_MAX;

template <int kSequences>
struct BiasGroup {
  /// Any past the last sequence lie outside the tensors, so they are loaded as zeros.
  struct alignas(16) Sequence {
    int32_t batch_outer, batch_inner;
    const uint64_t* mask;  ///< A word for each mask block of keys
  };

  Span rows;  ///< Empty once no work is left
  int32_t head, kv_head;
  int32_t accum_head;        ///< That of `dbias_accum`
  int32_t size;              ///< The sequences that exist
  uint32_t last_mask_block;  ///< The masks' last, which stands for any later ones
  uint32_t first_column;     ///< Of the first block that any sequence sees
  uint32_t live_groups;      ///< A bit for each warpgroup that has anything to compute
  Sequence sequences[kSequences];

  ANYATTN_DEVICE core::Batch batch(int sequence) const {
    return {sequences[sequence].batch_outer, sequences[sequence].batch_inner};
  }

  /// Whether a sequence sees each of `kKeys` keys, from a multiple of that number on.
  template <int kKeys>
  ANYATTN_DEVICE uint64_t keys(int sequence, uint32_t first) const {
    const uint64_t mask_block =
        __ldg(sequences[sequence].mask + min(first / kMaskBlock, last_mask_block));
    return kKeys == kMaskBlock
               ? mask_block
               : mask_block >> first % kMaskBlock & ((uint64_t{1} << kKeys % kMaskBlock) - 1);
  }

  template <int kKeys>
  ANYATTN_DEVICE bool sees_any(uint32_t first) const {
    uint64_t seen = 0;
#pragma unroll
    for (int sequence = 0; sequence < kSequences; ++sequence) seen |= keys<kKeys>(sequence, first);
    return seen != 0;
  }

  /// The start of the first block of a side's columns, from this one on, that any sequence sees.
  template <core::Side kSide, int kColumns>
  ANYATTN_DEVICE uint32_t next_seen(uint32_t column, const core::Problem& p) const {
    while (kSide == core::Side::kQueries && column < static_cast<uint32_t>(p.keys) &&
           !sees_any<kColumns>(column))
      column += kColumns;
    return column;
  }
};

/// Tiles count through the rows, then the heads, then the biases. The schedule's `cached_tiles` of
/// them go through all their bias groups together, so their bias, and the sums of its gradient,
/// stay in L2. If the schedule is ordered, a tile index stands for a run of one tile's bias groups.
template <core::Side kSide, int kRows, int kSequences>
class BiasGroupScheduler : public TileCounter<> {
 public:
  struct Place {
    uint32_t tile, part;
    Span bias_groups;
  };

  explicit BiasGroupScheduler(const core::Launch& launch) : TileCounter(launch, kSide) {
    const core::Problem& p = launch.problem;
    const auto schedule = launch.own<core::SharedBiasSchedule>().of(kSide);
    const core::Batch owners = p.extents_of(p.bias).batch, sharers = p.terms_of(p.bias).batch;
    rows_ = kSide == core::Side::kKeys ? p.keys : p.queries;
    tiles_per_head_ = core::ceil_div<uint32_t>(rows_, kRows);
    heads_ = p.heads, group_size_ = p.group_size();
    tiles_ = owners.product() * heads_ * tiles_per_head_;
    owners_inner_ = owners.inner;
    sharers_ = sharers.product(), sharers_inner_ = sharers.inner;
    bias_groups_ = core::ceil_div<uint32_t>(sharers_, kSequences);
    cached_tiles_ = schedule.cached_tiles, parts_ = schedule.parts, ordered_ = schedule.ordered;
  }

  ANYATTN_DEVICE bool has(uint32_t tile_index) const {
    return tile_index < tiles_ * (ordered_ ? parts_ : bias_groups_);
  }

  ANYATTN_DEVICE Place locate(uint32_t tile_index) const {
    if (ordered_) {
      const uint32_t part = tile_index / tiles_;
      return {tile_index % tiles_, part, fair_share(part, parts_, bias_groups_)};
    }
    const uint32_t earlier = tile_index / (cached_tiles_ * bias_groups_) * cached_tiles_;
    const uint32_t together = min(cached_tiles_, tiles_ - earlier);
    const uint32_t within = tile_index - earlier * bias_groups_;
    const int bias_group = within / together;
    return {earlier + within % together, 0, {bias_group, bias_group + 1}};
  }

  /// Fills in the first of a place's bias groups, but for what depends on its masks.
  ANYATTN_DEVICE void describe(BiasGroup<kSequences>& bias_group, const Place& place,
                               const core::Problem& p) const {
    const uint32_t row = place.tile % tiles_per_head_ * kRows;
    const uint32_t head = place.tile / tiles_per_head_ % heads_;
    const uint32_t owner = place.tile / tiles_per_head_ / heads_;
    const uint32_t first = place.bias_groups.begin * kSequences;
    bias_group.rows = {static_cast<int>(row), static_cast<int>(min(row + kRows, rows_))};
    bias_group.head = head, bias_group.kv_head = head / group_size_;
    bias_group.accum_head = head * parts_ + place.part;
    bias_group.last_mask_block = p.mask.strides.column == 0 ? 0 : UINT32_MAX;
    bias_group.size = min(sharers_ - first, kSequences);
#pragma unroll 1
    for (int i = 0; i < kSequences; ++i) {
      const uint32_t sharer = min(first + i, sharers_ - 1);
      auto& sequence = bias_group.sequences[i];
      sequence.batch_outer = owner / owners_inner_ + sharer / sharers_inner_;
      sequence.batch_inner = owner % owners_inner_ + sharer % sharers_inner_;
      sequence.mask = p.mask.present
                          ? prepared_rows<uint64_t>(p.mask_bits, bias_group.batch(i), head)
                          : &kEveryKey;
      if (first + i >= sharers_) sequence.batch_inner = p.batch.inner;
    }
  }

 private:
  uint32_t rows_, tiles_per_head_, heads_, group_size_, tiles_, owners_inner_;
  uint32_t sharers_, sharers_inner_, bias_groups_, cached_tiles_, parts_;
  bool ordered_;
};

}  // namespace anyattn::attention

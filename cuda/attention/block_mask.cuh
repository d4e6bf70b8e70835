// What `chunk`, `key_range` and `mask` leave of a tile's band: the blocks that can be skipped,
// those that need no mask, and the masks of the others.
#pragma once

#include <cstdint>

#include "attention/mask.cuh"
#include "attention/prepared_mask.cuh"
#include "attention/work.cuh"

namespace anyattn::attention {

/// It travels with a Work. Blocks start on multiples of their size, in step with the mask blocks.
template <core::Side kSide, int kRows, int kColumns>
class BlockMask {
  static constexpr bool kOfKeys = kSide == core::Side::kKeys;
  static constexpr uint32_t kBlock = kColumns;
  static_assert(kRows % kMaskBlock == 0 && core::Problem::kMaskKeys % kColumns == 0);

 public:
  /// Takes the blocks that no row sees off both ends of the work's columns, which are not empty.
  /// With a mask, only the last block is sure to be seen.
  ANYATTN_DEVICE void trim(Work& work, const core::Chunks& chunks, const core::Problem& p) {
    const Span live = work.rows & work.band.rows();
    chunks_ = chunks;
    Span seen = work.columns & chunks.seen_by_any(live);
    clear_ = chunks.seen_by_all(live);
    if (p.has_key_range()) seen = seen & in_key_range(work, p);
    if (p.mask.present && !seen.empty()) {
      bits_ = prepared_rows<uint32_t>(p.mask_bits, work.batch(), work.query_head<kSide>());
      mask_blocks_ =
          prepared_rows<MaskBlocks>(mask_blocks_of(p), work.batch(), work.query_head<kSide>());
      seen.end = last_shown(work, seen, p) + 1;
    }
    const uint32_t end = min((seen.end + kBlock - 1) / kBlock * kBlock, work.columns.end);
    work.columns = seen.empty() ? Span{} : Span{seen.begin & -kColumns, static_cast<int>(end)};
    seen = seen & clear_;
    if (kOfKeys && p.has_key_range() && !seen.empty()) seen = last_run_in_range(live, seen);
    amid_clear_ = blocks_amid(last_clear_run(work, seen, p), work.columns);
  }

  /// How many blocks just below this one the mask hides from the whole tile.
  ANYATTN_DEVICE int gap_below(int block, const Work& work, const core::Problem& p) const {
    if (!p.mask.present || is_amid_clear(block)) return 0;
    const int start = Blocks<kColumns>{work.columns}.start_of(block);
    const int last = last_shown(work, {work.columns.begin, start}, p);
    return (start - 1 - last) / kBlock;
  }

  /// Whether the whole tile is known to see all of a block, and some of the next if there is one.
  /// Most of a tile's blocks are so under padding or documents, and this reads no global memory.
  ANYATTN_DEVICE bool is_amid_clear(int block) const { return amid_clear_.contains(block); }

  /// Whether these rows, a warp's, see all of these columns, a block's.
  ANYATTN_DEVICE bool is_clear(Span rows, Span columns, const core::Problem& p) const {
    bool clear = clear_.covers(columns);
    const uint32_t first = columns.begin / kMaskBlock, last = (columns.end - 1) / kMaskBlock;
    if (p.mask.present) {
      // The tallest tile has no register for what ptxas would work out from this in advance.
      const int row = kRows >= 256 ? isa::uniform(rows.begin) : rows.begin;
      const uint32_t hidden = mask_blocks_at(row, first, p).hidden;
      clear &= ((hidden >> first % 32 | hidden >> last % 32) & 1) == 0;
    }
    if (kOfKeys && p.has_key_range()) {
      clear &= KeyBounds(isa::in_global(key_bounds_)[first]).all.covers(rows);
      if (kColumns > kMaskBlock)
        clear &= KeyBounds(isa::in_global(key_bounds_)[last]).all.covers(rows);
    }
    return clear;
  }

  /// Rows and columns past the last copy it.
  ANYATTN_DEVICE Mask<kColumns> mask(Span rows, Span columns, const core::Problem& p) const {
    const auto row_at = [&](int i) { return rows.begin + min(i, rows.size() - 1); };
    auto mask = Mask<kColumns>::of_spans(columns.begin, [&](int i) {
      const Span seen = p.chunk != 0 ? chunks_.seen_by(row_at(i)) : Span{0, INT32_MAX};
      return !kOfKeys && p.has_key_range() ? seen & isa::in_global(ranges_)[row_at(i)] : seen;
    });
    if constexpr (kOfKeys) {
      const int first_key = rows.begin & -tile::kWarpRows;
      const auto keys_before = [&](int key) {
        return (1U << core::clamp(key - first_key, 0, tile::kWarpRows)) - 1;
      };
      mask.keep_in_columns(tile::PerColumn<kColumns>([&](int column) {
        const int query = columns.begin + min(column, columns.size() - 1);
        uint32_t keys = p.mask.present ? *bits_at(query, first_key, p) >> first_key % 32 : ~0U;
        if (p.has_key_range()) {
          const Span range = isa::in_global(ranges_)[query];
          keys &= keys_before(range.end) & ~keys_before(range.begin);
        }
        return keys;
      }));
    } else if (p.mask.present) {
      struct alignas(kColumns / 8) Words {
        uint32_t words[kColumns / 32];
      };
#pragma unroll
      for (int half = 0; half < tile::kHalves; ++half) {
        const Words row =
            *reinterpret_cast<const Words*>(bits_at(row_at(tile::row_of(half)), columns.begin, p));
        mask.keep_in_row(half, row.words);
      }
    }
    return mask;
  }

 private:
  ANYATTN_DEVICE static const core::Operand& mask_blocks_of(const core::Problem& p) {
    return kOfKeys ? p.key_mask_blocks : p.query_mask_blocks;
  }

  /// The word that has this mask block of the columns.
  ANYATTN_DEVICE MaskBlocks mask_blocks_at(uint32_t row, uint32_t mask_block,
                                           const core::Problem& p) const {
    const bool flat = (kOfKeys ? p.mask.strides.token : p.mask.strides.column) == 0;
    const auto pitch = static_cast<uint32_t>(mask_blocks_of(p).strides.token) / 2;
    return isa::in_global(
        mask_blocks_)[uint64_t{row / kMaskBlock} * pitch + (flat ? 0 : mask_block / 32)];
  }

  ANYATTN_DEVICE const uint32_t* bits_at(uint32_t query, uint32_t key,
                                         const core::Problem& p) const {
    const auto pitch = static_cast<uint32_t>(p.mask_bits.strides.token);
    return isa::in_global(bits_) + uint64_t{query} * pitch +
           (p.mask.strides.column == 0 ? 0 : key / 32);
  }

  /// The last of these columns in a mask block that has a bit in bits_of(the tile's MaskBlocks), or
  /// else the one before them.
  template <class BitsOf>
  ANYATTN_DEVICE int last_with(const Work& work, Span columns, const core::Problem& p,
                               BitsOf bits_of) const {
    for (int last = columns.end - 1; last >= columns.begin;
         last = (last & -(32 * kMaskBlock)) - 1) {
      const uint32_t mask_block = last / kMaskBlock;
      MaskBlocks any{};
#pragma unroll
      for (uint32_t row = 0; row < kRows; row += kMaskBlock) {
        const MaskBlocks part =
            mask_blocks_at(min(work.rows.begin + row, work.rows.end - 1U), mask_block, p);
        any.shown |= part.shown, any.hidden |= part.hidden;
      }
      const uint32_t bits = bits_of(any) << (31 - mask_block % 32);
      if (bits == 0) continue;
      const int end_of_mask_block = (mask_block - __clz(bits)) * kMaskBlock + (kMaskBlock - 1);
      return core::clamp(end_of_mask_block, columns.begin - 1, last);
    }
    return columns.begin - 1;
  }

  ANYATTN_DEVICE int last_shown(const Work& work, Span columns, const core::Problem& p) const {
    return last_with(work, columns, p, [](MaskBlocks any) { return any.shown; });
  }

  /// The last run of these columns in which `mask` hides nothing from the tile.
  ANYATTN_DEVICE Span last_clear_run(const Work& work, Span columns, const core::Problem& p) const {
    if (!p.mask.present || columns.empty()) return columns;
    columns.end = last_with(work, columns, p, [](MaskBlocks any) { return ~any.hidden; }) + 1;
    return {last_with(work, columns, p, [](MaskBlocks any) { return any.hidden; }) + 1,
            columns.end};
  }

  /// The last run of these queries whose `key_range` has all these keys.
  ANYATTN_DEVICE Span last_run_in_range(Span keys, Span queries) const {
    const auto last_where = [&](bool covers, int last) {
#pragma unroll 1
      while (last >= queries.begin &&
             KeyBounds(isa::in_global(key_bounds_)[last / kMaskBlock]).all.covers(keys) != covers)
        last = (last & -kMaskBlock) - 1;
      return last;
    };
    const int last = last_where(true, queries.end - 1);
    return queries & Span{last_where(false, last) + 1, last + 1};
  }

  /// For `is_amid_clear`, from a run of a work's columns.
  ANYATTN_DEVICE static Span blocks_amid(Span run, Span columns) {
    if (run.empty()) return {};
    const Blocks<kColumns> blocks{columns};
    const Span inside = blocks.inside({run.begin + (run.begin > columns.begin), run.end});
    return {inside.begin, run.end == columns.end ? blocks.count() : inside.end};
  }

  /// Returns the least span that covers what `key_range` leaves the tile.
  ANYATTN_DEVICE Span in_key_range(const Work& work, const core::Problem& p) {
    const uint32_t first_query = kOfKeys ? work.first_column : work.first_row;
    ranges_ = prepared_rows<Span>(p.ranges, work.batch()) + first_query;
    key_bounds_ = prepared_bounds<KeyBounds>(p.key_bounds, work.batch(), first_query);
    Span any;
#pragma unroll
    for (uint32_t row = 0; row < kRows; row += kMaskBlock) {
      const uint32_t mask_block = min(work.rows.begin + row, work.rows.end - 1U) / kMaskBlock;
      if constexpr (kOfKeys) {
        const QueryBounds bounds =
            prepared_bounds<QueryBounds>(p.query_bounds, work.batch(), work.first_row)[mask_block];
        any = any | bounds.span();
      } else {
        const KeyBounds bounds = key_bounds_[mask_block];
        any = any | bounds.any, clear_ = clear_ & bounds.all;
      }
    }
    return any;
  }

  core::Chunks chunks_;
  Span clear_;       // what all the rows see, as far as `chunk` and a query side's `key_range` go
  Span amid_clear_;  // blocks
  const uint32_t* bits_;
  const MaskBlocks* mask_blocks_;
  const Span* ranges_;
  const KeyBounds* key_bounds_;
};

}  // namespace anyattn::attention

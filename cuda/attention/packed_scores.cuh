// What happens to the scores of packed rows, which differ in their heads, before the softmax.
//
// Most blocks of most calls need nothing, so every option lies behind one branch, and works out
// what it needs for each block anew. Nothing is kept in registers for it.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "attention/bias.cuh"
#include "attention/boolean_rows.cuh"
#include "attention/mask.cuh"
#include "attention/row_max.cuh"
#include "attention/sparse_scheduler.cuh"

namespace anyattn::attention {

struct PackedTerms : Terms {
  bool any;          ///< Whether there is a softcap, a bias or ALiBi
  bool every_block;  ///< Whether no block can go to the softmax as it comes
  bool masks_keys;   ///< Whether there is a `mask` that is the same for all of a sequence's rows
  Scale softmax;     ///< Of what those leave to do

  explicit PackedTerms(const core::Problem& p)
      : Terms(p),
        any(capped || p.bias.present || p.alibi_slopes.present),
        every_block(any || p.row_max.present),
        masks_keys(p.mask.present && p.mask.strides.token == 0 && p.mask.strides.head == 0),
        softmax(Scale::of(scale)) {}
};

/// For a warp's 16 rows. With float8 each has a descale, which joins the softmax's scale if it can.
/// In a SparseWork, `first_key` is a place.
template <class T, int kKeys, bool kFloat8, class Work>
class PackedScores {
  static constexpr bool kSparse = std::is_same_v<Work, SparseWork>;
  using Scores = tile::Accumulator<kKeys>;

 public:
  /// `factors`, if any, has a further descale for each of those rows.
  ANYATTN_DEVICE PackedScores(const core::Problem& p, const PackedTerms& terms, const Work& work,
                              int first_row, const float* factors = nullptr)
      : p_(p), terms_(terms), work_(work), factors_(factors), first_row_(first_row) {}

  /// The softmax's scale.
  ANYATTN_DEVICE tile::PerRow log2() const {
    return tile::for_each_row([&](int half) { return scale(half).log2; });
  }

  /// The blocks that need no `apply`.
  ANYATTN_DEVICE auto ready() const {
    const bool none = terms_.every_block || scales_early();
    if constexpr (kSparse)
      return BlockSet{static_cast<uint32_t>(isa::uniform(none ? 0 : work_.whole.bits))};
    if constexpr (!kSparse) return uniform(none ? Span{} : work_.unmasked);
  }

  /// Whether a block that is not `ready` needs nothing after all. The scheduler has no time to read
  /// a CTA's first list, and this can read a block's part of it while the tensor cores work.
  ANYATTN_DEVICE bool proves_ready(int first_place) const {
    bool clear = kSparse && !terms_.every_block && !p_.mask.present && !scales_early();
    if constexpr (kSparse) {
#pragma unroll
      for (int i = 0; i < kKeys; i += isa::kLanes)
        clear &= work_.clear.contains(work_.list.key_at(first_place + i + isa::lane_index(), p_));
    }
    return kSparse && isa::all_lanes(clear);
  }

  /// `first_key` lies in that block.
  ANYATTN_DEVICE void apply(Scores& scores, int block, int first_key) const {
    PackedScores now = *this;
    now.first_row_ = isa::uniform(first_row_);  // or what follows from it is kept through the loop
    if (terms_.any) {
      now.add_terms(scores, first_key);
    } else if (now.scales_early()) {
      scores.scale_rows(tile::for_each_row([&](int half) { return now.scale(half).early; }));
    }
    if constexpr (kSparse) {
      if (!isa::uniform(work_.whole.contains(block))) now.mask_listed(scores, first_key);
    } else {
      if (!isa::uniform(work_.unmasked.contains(block)))
        now.mask(first_key).apply(scores, -INFINITY);
    }
    if (!p_.row_max.present) return;
    raise_row_max(scores, now.log2(), work_.live_rows - now.first_row_, [&](int row) {
      return reinterpret_cast<float*>(p_.row_max.data) +
             offset_of_row(p_.row_max, work_.packed, now.first_row_ + row);
    });
  }

 private:
  ANYATTN_DEVICE int row(int half) const { return work_.live(first_row_ + tile::row_of(half)); }

  ANYATTN_DEVICE double descale(int half) const {
    const double of_row = factors_ != nullptr ? factors_[tile::row_of(half)] : 1;
    return work_.descales.scores * of_row;
  }

  ANYATTN_DEVICE Scale scale(int half) const {
    return kFloat8 && !terms_.any ? Scale::of(terms_.scale * descale(half)) : terms_.softmax;
  }

  ANYATTN_DEVICE bool scales_early() const {
    if (!kFloat8) return terms_.softmax.early != 1;
    return !isa::all_lanes(scale(0).early == 1 && scale(tile::kHalves - 1).early == 1);
  }

  /// A term's factor for the scores. The `first` term's includes the descale.
  ANYATTN_DEVICE float into(float factor, int half, bool first) const {
    return kFloat8 && first ? narrowed(factor * descale(half)) : factor;
  }

  ANYATTN_DEVICE void add_terms(Scores& scores, int first_key) const {
    if (terms_.capped) {
      const auto factors =
          tile::for_each_row([&](int half) { return into(terms_.into_cap, half, true); });
      scores.transform([&](float x, int half, int) {
        return tanh_for<T>(x * factors[half]) * terms_.softmax.early;
      });
    }
    if constexpr (kSparse) {
      if (p_.bias.present || p_.alibi_slopes.present) add_listed_terms(scores, first_key);
      return;
    }
    if (p_.bias.present) {
      const auto add = [&]<class Element>(Element) { add_bias<Element>(scores, first_key); };
      if constexpr (kFloat8) {
        with_input_type(p_.bias.dtype, add);
      } else {
        sizeof(T) == sizeof(float) || p_.bias.dtype == core::DType::kFloat32 ? add(float{})
                                                                             : add(T{});
      }
    }
    if (p_.alibi_slopes.present) add_alibi(scores, first_key);
  }

  template <class Element>
  ANYATTN_DEVICE void add_bias(Scores& scores, int first_key) const {
    const int keys = core::clamp(work_.columns.end - first_key, 0, kKeys);
    const int count = p_.flat_bias ? 0 : tile::elements_before(keys);
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const Element* bias = reinterpret_cast<const Element*>(p_.bias.data) +
                            offset_of_row(p_.bias, work_.packed, row(half));
      const Element first = *isa::in_global(bias);
      const float factor = into(terms_.into_bias, half, !terms_.capped);
      bias += first_key + tile::column_of(0);
#pragma unroll
      for (int n = 0; n < Scores::kPerRow; ++n) {
        const Element x = n < count ? isa::in_global(bias)[tile::across(n)] : first;
        scores.at(half, n) = fmaf(scores.at(half, n), factor, effective(static_cast<float>(x)));
      }
    }
  }

  ANYATTN_DEVICE void add_alibi(Scores& scores, int first_key) const {
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const PackedRows& packed = work_.packed;
      const float slope = real_of(p_.alibi_slopes, packed.batch, packed.head_of(row(half)));
      const float factor = into(terms_.into_alibi, half, !terms_.capped && !p_.bias.present);
      const auto ahead = static_cast<float>(work_.shift + packed.query_of(row(half)) - first_key -
                                            tile::column_of(0));
#pragma unroll
      for (int n = 0; n < Scores::kPerRow; ++n) {
        scores.at(half, n) =
            fmaf(fabsf(ahead - tile::across(n)), -slope, scores.at(half, n) * factor);
      }
    }
  }

  /// The keys that one of the work's rows sees, but for the two masks of booleans.
  ANYATTN_DEVICE Span seen_by(int row) const {
    const PackedRows& packed = work_.packed;
    const int query = packed.query_of(row);
    Span seen = work_.band.seen_by(query) & work_.seen;
    if (p_.chunk != 0) seen = seen & chunks_of(work_.band, work_.shift, p_).seen_by(query);
    if (p_.has_key_range()) seen = seen & p_.key_range(packed.batch, packed.first_token + query);
    return seen;
  }

  ANYATTN_DEVICE Mask<kKeys> mask(int first_key) const {
    auto mask = Mask<kKeys>::of_spans(first_key,
                                      [&](int i) { return seen_by(work_.live(first_row_ + i)); });
    // Each half of `mask`, and then of `draft_mask`.
    constexpr int kHalves = tile::kHalves;
#pragma unroll 1
    for (int i = p_.mask.present ? 0 : kHalves; i < (p_.draft_mask.present ? 2 : 1) * kHalves;
         ++i) {
      const core::Operand& booleans = i < kHalves ? p_.mask : p_.draft_mask;
      const int end = work_.band.columns().end, origin = i < kHalves ? 0 : end - p_.draft_keys;
      const uint32_t shown =
          bits_of_row<kKeys>(reinterpret_cast<const uint8_t*>(booleans.data) +
                                 offset_of_row(booleans, work_.packed, row(i % kHalves)),
                             booleans.strides.column, first_key - origin, end - origin);
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        mask.visible[half] &= half == i % kHalves ? shown : ~0U;
    }
    return mask;
  }

  /// The bias and ALiBi, one score at a time. The loop is not unrolled, so it rotates the scores.
  ANYATTN_DEVICE void add_listed_terms(Scores& scores, int first_place) const {
    const PackedRows& packed = work_.packed;
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half) {
      const float factor =
          into(p_.bias.present ? terms_.into_bias : terms_.into_alibi, half, !terms_.capped);
#pragma unroll 1
      for (int n = 0; n < Scores::kPerRow; ++n) {
        const int key = work_.list.key_at(first_place + tile::column_of(n), p_);
        float x = scores.at(half, 0) * factor;
        if (p_.bias.present && work_.seen.contains(key)) {
          x += effective(real_at(
              p_.bias, offset_of_row(p_.bias, packed, row(half)) + (p_.flat_bias ? 0 : key)));
        }
        if (p_.alibi_slopes.present) {
          const auto distance = static_cast<float>(work_.shift + packed.query_of(row(half)) - key);
          x -= real_of(p_.alibi_slopes, packed.batch, packed.head_of(row(half))) * fabsf(distance);
        }
#pragma unroll
        for (int i = 1; i < Scores::kPerRow; ++i) scores.at(half, i - 1) = scores.at(half, i);
        scores.at(half, Scores::kPerRow - 1) = x;
      }
    }
    __syncwarp();
  }

  ANYATTN_DEVICE bool shows(const core::Operand& booleans, int row, int column) const {
    const int64_t at =
        offset_of_row(booleans, work_.packed, row) + column * booleans.strides.column;
    return isa::in_global(reinterpret_cast<const uint8_t*>(booleans.data))[at] != 0;
  }

  /// Each lane looks at a column in 32. Mostly that settles it for all the rows.
  ANYATTN_DEVICE void mask_listed(Scores& scores, int first_place) const {
    uint32_t present = 0;
    bool all = true, alike = !p_.mask.present || terms_.masks_keys;
#pragma unroll
    for (int i = 0; i < core::ceil_div(kKeys, 32); ++i) {
      const int column = 32 * i + isa::lane_index() % 32;
      const int key = work_.list.key_at(first_place + min(column, kKeys - 1), p_);
      const bool is_seen =
          work_.seen.contains(key) && (!terms_.masks_keys || shows(p_.mask, 0, key));
      present |= isa::bits_of_lane(static_cast<uint32_t>(isa::ballot(is_seen))) << 8 * i;
      all &= is_seen, alike &= !is_seen || work_.clear.contains(key);
    }
    if (isa::all_lanes(all && alike)) return;
    Mask<kKeys> mask;
#pragma unroll
    for (uint32_t& visible : mask.visible) visible = present;
    if (!isa::all_lanes(alike)) {
#pragma unroll
      for (int half = 0; half < tile::kHalves; ++half)
        mask.visible[half] &= listed_bits(row(half), first_place);
      __syncwarp();
    }
    mask.apply(scores, -INFINITY);
  }

  /// A bit for each of this lane's scores in a row.
  ANYATTN_DEVICE uint32_t listed_bits(int row, int first_place) const {
    const Span seen = seen_by(row);
    const int first_draft = work_.band.columns().end - p_.draft_keys;
    uint32_t bits = 0;
#pragma unroll 1
    for (int n = 0; n < Scores::kPerRow; ++n) {
      const int key = work_.list.key_at(first_place + tile::column_of(n), p_);
      const bool visible = seen.contains(key) && (!p_.mask.present || shows(p_.mask, row, key)) &&
                           (key < first_draft || shows(p_.draft_mask, row, key - first_draft));
      bits |= (visible ? 1U : 0U) << n;
    }
    return bits;
  }

  const core::Problem& p_;
  const PackedTerms& terms_;
  const Work& work_;
  const float* factors_;
  int first_row_;
};

}  // namespace anyattn::attention

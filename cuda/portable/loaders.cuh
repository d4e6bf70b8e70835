// A loader brings the mainloop's factors into shared memory, one step ahead, and multiplies them.
//
// For each block call `score`, then `sum` for each result, then `release`. The whole CTA must,
// since a loader has barriers.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "attention/key_list.cuh"
#include "portable/config.cuh"
#include "tile/copying.cuh"

namespace anyattn::portable {

using enum Part;

/// Blocks go from last to first.
struct Step {
  int block;
  int next;  ///< Negative after the last
};

/// What loaders have in common: copies of a job's rows and columns, from the head's `first`
/// element.
template <class Config>
class Copies {
 public:
  static constexpr int kLseDeltas = Config::kOfKeys ? Config::kColumns : Config::kRows;
  using LseDelta = If<!Config::kForward, attention::LseDelta[kLseDeltas]>;

  ANYATTN_DEVICE Copies(const typename Config::Params& p, const typename Config::Job& job)
      : p_(p), job_(job) {}

  /// Whether this warp takes part in the products. In a large tile of packed rows, most of a
  /// decoding sequence's warps have only padding.
  ANYATTN_DEVICE bool multiplies() const {
    if constexpr (Config::kDecodes && Config::kRows > Config::kWarpRows)
      return isa::uniform(Config::first_row() < job_.work.live_rows);
    return true;
  }

 protected:
  template <int kTokens, int kWidth>
  using Tile = tile::Swizzled<typename Config::T, kTokens, kWidth>;

  /// Tiles that stay for the whole mainloop.
  struct HeldRows {
    Tile<Config::kRows, Config::kDim> qk;
    If<Config::kNeedsDs, Tile<Config::kRows, Config::kDim>> v_do;
  };

  template <Part kPart, class Tiles>
  ANYATTN_DEVICE static auto& part_of(Tiles& tiles) {
    if constexpr (kPart == kQk) return tiles.qk;
    if constexpr (kPart == kVDo) return tiles.v_do;
  }

  ANYATTN_DEVICE void copy_rows(auto& to, Part part, int first = 0) const {
    const attention::Work& work = job_.work;
    copy(to, part, Config::kOfKeys, job_.rows[part], work.rows.begin, work.rows & work.band.rows(),
         first);
  }
  ANYATTN_DEVICE void copy_rows(HeldRows& to) const {
    if constexpr (Config::kDecodes) {
      const auto* q = reinterpret_cast<const typename Config::T*>(p_.problem.q.data);
      const auto offset_of = [&](int row) {
        return offset_of_row(p_.problem.q, job_.work.packed, row);
      };
      tile::start_gather<Config::kThreads>(
          to.qk, q, offset_of, {0, job_.work.live_rows}, p_.problem.dim, true,
          [&](int64_t row, int i) { return q[row + i]; }, thread());
    } else {
      copy_rows(to.qk, kQk);
    }
    if constexpr (Config::kNeedsDs) copy_rows(to.v_do, kVDo);
  }
  ANYATTN_DEVICE void copy_columns(auto& to, Part part, int block, int first = 0) const {
    if constexpr (Config::kTakesPages) {
      if (Config::kSparse || p_.problem.page_table.present)
        return gather(to, part, start_of(block), first);
    }
    copy(to, part, !Config::kOfKeys, columns_as<typename Config::Stored>(part), start_of(block),
         seen(), first);
  }

  /// A decoding CTA has too few warps to hide the wait for the page table, or a list. So `look_up`
  /// asks for a block's entries a block before `copy_columns` uses them.
  static constexpr bool kLooksAhead = Config::kDecodes && Config::kRows == tile::kWarpRows &&
                                      Config::kBuffering < Buffering::kSliced &&
                                      Config::kDim <= 256;

  template <class Columns>
  ANYATTN_DEVICE void look_up(int block) {
    const core::Problem& p = p_.problem;
    if constexpr (Config::kSparse) {
      const uint32_t place =
          start_of(max(block, 0)) +
          tile::gathered_row<Config::kThreads, Columns>({0, Config::kColumns}, thread());
      const auto [low, high] = job_.work.list.entry(place / p.lists.key_block, p);
      entry_[0] = low, entry_[1] = high;
      return;
    }
    if (!p.page_table.present || block < 0) return;
    const int start = start_of(block);
    const uint32_t key = start + tile::gathered_row<Config::kThreads, Columns>(
                                     {seen().begin - start, seen().end - start}, thread());
    const auto* entry = reinterpret_cast<const int32_t*>(
        p.page_table.row(job_.work.batch(), key / p.pages.by_size, 0));
    entry_[0] = isa::in_global(entry)[0];
    if (p.page_table.dtype == core::DType::kInt64) entry_[1] = isa::in_global(entry)[1];
  }

  /// Each does nothing unless those are the backward pass's queries.
  ANYATTN_DEVICE void copy_row_lse_delta(LseDelta& to) const {
    if constexpr (!Config::kForward && !Config::kOfKeys) {
      const Span rows = job_.work.rows;
      tile::start_copy<Config::kThreads>(to, job_.lse_delta + rows.begin, rows.size());
    }
  }
  ANYATTN_DEVICE void copy_column_lse_delta(LseDelta& to, int block) const {
    if constexpr (Config::kOfKeys) {
      const int start = start_of(block);
      tile::start_copy<Config::kThreads>(to, job_.lse_delta + start, seen().end - start);
    }
  }

  /// After this, what was copied can be read, and what was read can be overwritten.
  ANYATTN_DEVICE static void await_copies() {
    isa::wait_for_committed<Config::kAhead - 1>();
    __syncthreads();
  }

  const typename Config::Params& p_;
  const typename Config::Job& job_;

 private:
  /// Where registers are short, a shuffle stops ptxas from working out each copy's offsets before
  /// the mainloop, and then spilling them.
  ANYATTN_DEVICE static uint32_t thread() {
    constexpr bool kShort =
        Config::kMTiles > 1 || Config::kDim == 512 || (isa::kHoistsEagerly && !Config::kForward);
    return kShort ? isa::shuffle_xor(threadIdx.x, 0) : threadIdx.x;
  }

  ANYATTN_DEVICE const Span& seen() const {
    if constexpr (Config::kDecodes) return job_.work.seen;
    if constexpr (!Config::kDecodes) return job_.seen;
  }

  ANYATTN_DEVICE int start_of(int block) const {
    return attention::Blocks<Config::kColumns>{job_.work.columns}.start_of(block);
  }

  template <class Element>
  ANYATTN_DEVICE const Element* columns_as(Part part) const {
    return static_cast<const Element*>(job_.columns[part]);
  }

  ANYATTN_DEVICE void copy(auto& to, Part part, bool keys, const auto* sequence, int start,
                           Span live, int first) const {
    const int64_t stride = attention::tensor_of(p_.problem, keys, part).strides.token;
    tile::start_copy<Config::kThreads>(to, sequence + start * stride + first, stride,
                                       {live.begin - start, live.end - start},
                                       attention::width_of(p_.problem, part) - first, thread());
  }

  ANYATTN_DEVICE void gather(auto& to, Part part, int start, int first) const {
    const core::Operand& cache = attention::tensor_of(p_.problem, true, part);
    const auto offset_of = [&](int row) -> int64_t {
      const core::Problem& p = p_.problem;
      if constexpr (Config::kSparse) {
        const attention::KeyList::Entry ahead{static_cast<uint32_t>(entry_[0]),
                                              static_cast<uint32_t>(entry_[1])};
        const int key =
            kLooksAhead ? ahead.key_at(start + row, p) : job_.work.list.key_at(start + row, p);
        if (!seen().contains(key)) return tile::kNoRow;
        return p.page_table.present ? p.paged_offset(cache, job_.work.batch(), key)
                                    : key * cache.strides.token;
      }
      if constexpr (!kLooksAhead) return p.paged_offset(cache, job_.work.batch(), start + row);
      const int64_t entry = p.page_table.dtype == core::DType::kInt64
                                ? int64_t{entry_[1]} << 32 | static_cast<uint32_t>(entry_[0])
                                : entry_[0];
      return p.offset_in_page(cache, entry, start + row);
    };
    using Stored = typename Config::Stored;
    const auto read = [&](int64_t row, int column) {
      const int64_t at = row + (first + column) * cache.strides.column;
      if constexpr (!Config::kDecodes && sizeof(Stored) == 2) {
        if (cache.dtype == core::DType::kFloat8) {
          const uint32_t pair = isa::widen<Stored>(columns_as<uint8_t>(part)[at]);
          return Stored{reinterpret_cast<const Stored&>(pair)};
        }
      }
      return columns_as<Stored>(part)[at];
    };
    const Span rows = Config::kSparse ? Span{0, Config::kColumns}
                                      : Span{seen().begin - start, seen().end - start};
    tile::start_gather<Config::kThreads, Config::kSparse>(
        to, columns_as<Stored>(part) + first, offset_of, rows,
        attention::width_of(p_.problem, part) - first, p_.vectorized.parts[part], read, thread());
  }

  int32_t entry_[2] = {};  // as they were loaded: anything more would wait for them
};

/// Both of a block's tensors come together, and stay while all its products use them. If they come
/// as float8, the products use a widened copy.
template <class Config, class Base>
class WholeLoader : Base {
  static constexpr int kStages = Config::kBuffering == Buffering::kDouble ? 1 + Config::kAhead : 1;
  static constexpr bool kWidens = !std::is_same_v<typename Config::Stored, typename Config::T>;

  template <class Element>
  struct Stage {
    tile::Swizzled<Element, Config::kColumns, Config::kDim> qk;
    If<!Config::kValuesInKeys, tile::Swizzled<Element, Config::kColumns, Config::kResult>> v_do;
  };
  static_assert(Config::kWarpsN == 1 || std::has_single_bit(unsigned{Config::kWarpResult}),
                "a cursor's steps need bits of their own");

 public:
  using Base::multiplies;

  struct Memory {
    typename Base::HeldRows rows;
    Stage<typename Config::Stored> stages[kStages];
    If<kWidens, Stage<typename Config::T>> widened;
    typename Base::LseDelta lse_delta[Config::kOfKeys ? kStages : 1];
  };

  ANYATTN_DEVICE WholeLoader(const Base& copies, Memory& memory, int first_block)
      : Base(copies), memory_(memory) {
    look_up(first_block);
    this->copy_rows(memory.rows);
    this->copy_row_lse_delta(memory.lse_delta[0]);
#pragma unroll 1
    for (int i = 0; i < Config::kAhead; ++i) fetch(first_block - i, i);
  }

  /// Adds this warp's part of S, and then of dP.
  template <Part kPart>
  ANYATTN_DEVICE void score(typename Config::Scores& scores, Step step) {
    if (kPart == kQk) Base::await_copies();
    if (kPart == kQk && kStages > 1)
      fetch(step.next - (Config::kAhead - 1), stage_after(Config::kAhead));
    if constexpr (kWidens) widen();
    if (!multiplies()) return;
    this->p_.multiplier.template add<Config::kDim, Config::kWarpColumns>(
        scores, tile::left_in(Base::template part_of<kPart>(memory_.rows), Config::first_row()),
        tile::right_in_transposed(columns<kPart>(), Config::first_column()));
  }

  /// Adds `left` times one of the block's tensors.
  template <Part kPart>
  ANYATTN_DEVICE void sum(typename Config::Result& result, const auto& left, Step) const {
    constexpr int kInner = Config::kPools ? Config::kWarpColumns : Config::kColumns;
    if (!multiplies()) return;
    const int share = Config::warp_n() * (Config::kPools ? kInner : Config::kWarpResult);
    this->p_.multiplier.template add<kInner, Config::kWarpResult>(
        result, left,
        Config::kPools ? tile::right_in(columns<kPart>(), 0, share)
                       : tile::right_in(columns<kPart>(), share));
  }

  ANYATTN_DEVICE void release(Step step) {
    if constexpr (kStages > 1) {
      stage_ = stage_after(1);
    } else {
      __syncthreads();
      fetch(step.next, 0);
    }
  }

  ANYATTN_DEVICE const auto& lse_delta() const {
    return memory_.lse_delta[Config::kOfKeys ? stage_ : 0];
  }
  ANYATTN_DEVICE const auto& qk_rows() const { return memory_.rows.qk; }

 private:
  template <Part kPart>
  ANYATTN_DEVICE const auto& columns() const {
    constexpr Part kHolder = Config::kValuesInKeys ? kQk : kPart;
    if constexpr (kWidens) return Base::template part_of<kHolder>(memory_.widened);
    if constexpr (!kWidens) return Base::template part_of<kHolder>(memory_.stages[stage_]);
  }

  ANYATTN_DEVICE int stage_after(uint32_t steps) const {
    return kStages == 2 ? 1 - stage_ : (stage_ + steps) % kStages;
  }

  ANYATTN_DEVICE void widen() const {
    tile::widen<Config::kThreads>(memory_.widened.qk, memory_.stages[stage_].qk);
    if constexpr (!Config::kValuesInKeys)
      tile::widen<Config::kThreads>(memory_.widened.v_do, memory_.stages[stage_].v_do);
    __syncthreads();
  }

  ANYATTN_DEVICE void look_up(int block) {
    if constexpr (Base::kLooksAhead)
      Base::template look_up<decltype(Stage<typename Config::Stored>::qk)>(block);
  }

  ANYATTN_DEVICE void fetch(int block, int stage) {
    if (block < 0) {
      if (Config::kAhead > 1) isa::commit_copies();  // waits count them
      return;
    }
    this->copy_columns(memory_.stages[stage].qk, kQk, block);
    if constexpr (!Config::kValuesInKeys)
      this->copy_columns(memory_.stages[stage].v_do, kVDo, block);
    this->copy_column_lse_delta(memory_.lse_delta[Config::kOfKeys ? stage : 0], block);
    look_up(block - 1);
    isa::commit_copies();
  }

  Memory& memory_;
  int stage_ = 0;
};

/// Slices alternate between two slots, each fetched while the one before is multiplied: those of S,
/// those of dP, and those of the kernel's one result. With one slice, the slots hold K and V.
template <class Config, class Base>
class SlicedLoader : Base {
  static constexpr int kSlice = Config::kSlice;
  static constexpr bool kHoldsRows = Config::kBuffering == Buffering::kSliced;
  static constexpr Part kSummed = Config::kNeedsDs ? kQk : kVDo;
  static_assert(Config::kNeedsDs != Config::kValues && Config::kResult % kSlice == 0);

  struct ColumnSlot {
    typename Base::template Tile<Config::kColumns, kSlice> columns;
  };
  struct ColumnAndRowSlot : ColumnSlot {
    typename Base::template Tile<Config::kRows, kSlice> rows;
  };
  using Slot = std::conditional_t<kHoldsRows, ColumnSlot, ColumnAndRowSlot>;

 public:
  using Base::multiplies;

  struct Memory {
    Slot slots[2];
    If<kHoldsRows, typename Base::HeldRows> rows;
    typename Base::LseDelta lse_delta;
  };

  ANYATTN_DEVICE SlicedLoader(const Base& copies, Memory& memory, int first_block)
      : Base(copies), memory_(memory) {
    if constexpr (kHoldsRows) this->copy_rows(memory.rows);
    this->copy_row_lse_delta(memory.lse_delta);
    open(first_block);
  }

  template <Part kPart>
  ANYATTN_DEVICE void score(typename Config::Scores& scores, Step step) {
#pragma unroll 1
    for (int first = 0;; first += kSlice) {
      const Slot& slot = take();
      const bool last =
          kSlice == Config::kDim || first + kSlice >= attention::width_of(this->p_.problem, kPart);
      if (!last) {
        fetch_factors(kPart, step.block, first + kSlice);
      } else if (kPart == kQk && Config::kNeedsDs) {
        fetch_factors(kVDo, step.block, 0);
      } else {
        fetch_terms(step.block, 0);
      }
      if (multiplies()) {
        this->p_.multiplier.template add<kSlice, Config::kColumns>(
            scores, left<kPart>(slot, first), tile::right_in_transposed(slot.columns));
      }
      if (last) return;
    }
  }

  template <Part kPart>
  ANYATTN_DEVICE void sum(typename Config::Result& result, const auto& left, Step step) {
    static_assert(kPart == kSummed);
#pragma unroll
    for (int first = 0; first < Config::kResult; first += kSlice) {
      const Slot& slot = take();
      if (first + kSlice < Config::kResult) {
        fetch_terms(step.block, first + kSlice);
      } else if (step.next >= 0) {
        open(step.next);
      }
      if (!multiplies()) continue;
      this->p_.multiplier.template add<Config::kColumns, kSlice>(
          result, left, tile::right_in(slot.columns), first);
    }
  }

  ANYATTN_DEVICE void release(Step) const {}
  ANYATTN_DEVICE const auto& lse_delta() const { return memory_.lse_delta; }

 private:
  /// Returns the slot that was being filled. The other is then free.
  ANYATTN_DEVICE const Slot& take() {
    Base::await_copies();
    filling_ ^= 1;
    return memory_.slots[filling_ ^ 1];
  }

  template <Part kPart>
  ANYATTN_DEVICE auto left(const Slot& slot, int first) const {
    if constexpr (kHoldsRows) {
      return tile::left_in(Base::template part_of<kPart>(memory_.rows), Config::first_row(), first);
    } else {
      return tile::left_in(slot.rows, Config::first_row());
    }
  }

  ANYATTN_DEVICE void open(int block) const {
    this->copy_column_lse_delta(memory_.lse_delta, block);
    fetch_factors(kQk, block, 0);
  }

  ANYATTN_DEVICE void fetch_factors(Part part, int block, int first) const {
    Slot& slot = memory_.slots[filling_];
    if constexpr (!kHoldsRows) this->copy_rows(slot.rows, part, first);
    this->copy_columns(slot.columns, part, block, first);
    isa::commit_copies();
  }

  ANYATTN_DEVICE void fetch_terms(int block, int first) const {
    this->copy_columns(memory_.slots[filling_].columns, kSummed, block,
                       Config::first_result() + first);
    isa::commit_copies();
  }

  Memory& memory_;
  int filling_ = 0;
};

template <class Config>
class JvpLoader;  // see dense/jvp.cuh

/// `Base` makes the copies.
template <class Config, class Base = Copies<Config>>
using LoaderFor =
    std::conditional_t<requires { requires Config::kJvp; }, JvpLoader<Config>,
                       std::conditional_t<Config::kBuffering >= Buffering::kSliced,
                                          SlicedLoader<Config, Base>, WholeLoader<Config, Base>>>;

}  // namespace anyattn::portable

// Loading blocks of a KV cache, paged or not, for Hopper's split-KV kernels.
#pragma once

#include <cstdint>

#include "hopper/split_kv/base.cuh"
#include "ptx/cache_policy.cuh"

namespace anyattn::hopper {

struct AllRows {
  ANYATTN_DEVICE static bool contains(int) { return true; }
};

/// Of 32, those that have a bit.
struct SomeRows {
  uint32_t bits;

  ANYATTN_DEVICE bool contains(int row) const { return (bits >> row % 32 & 1) != 0; }
};

/// How a warp's lanes divide a panel's rows, in vectors of 16 bytes of `Source`.
template <class Tile, class Source, bool kLean>
struct LaneGrid {
  static constexpr int kVector = 16 / sizeof(Source);
  static constexpr int kAcross = Tile::kPanelColumns / kVector, kDown = ptx::kLanes / kAcross;

  /// Shuffled, so that what follows from it is not worked out before the loops, and spilled.
  int lane = kLean ? ptx::shuffle_xor(ptx::lane_index(), 0) : ptx::lane_index();
  int row = lane / kAcross, column = lane % kAcross * kVector;
};

/// Starts copying 32 rows into a tile, from its `first_row` on. Each lane knows how many `unit`s of
/// bytes one of them lies from `base`. Only those in `rows` are read, and their first `columns`.
/// The rest becomes zeros. If `T` is narrower than the tile's type, `widen_in_place` must follow.
/// With `kLean` it takes fewer registers, and waits more often.
template <class T, bool kLean = false, class Tile, class Offset, class Rows>
ANYATTN_DEVICE void copy_rows(Tile& to, int first_row, const std::byte* base, Offset mine,
                              uint32_t unit, Rows rows, int columns) {
  using Lanes = LaneGrid<Tile, T, kLean>;
  constexpr int kAcross = Lanes::kAcross, kDown = Lanes::kDown, kAtOnce = kLean ? 2 : 4;
  const auto [lane, row, column] = Lanes{};
  const auto cursor = to.cursor(first_row + row, column);
  base += column * sizeof(T);
  ptx::hide(base);  // or each address takes two more instructions
  // A shuffle or a copy waits long for the unit that the products keep busy, so they go in batches.
  Offset offsets[kAcross];
#pragma unroll
  for (int first = 0; first < kAcross; first += kAtOnce) {
#pragma unroll
    for (int i = first; i < (kLean ? first + kAtOnce : first == 0 ? kAcross : 0); ++i)
      offsets[i] = ptx::shuffle(mine, row + i * kDown);
    const T* from[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i)
      from[i] = reinterpret_cast<const T*>(base + offsets[first + i] * uint64_t{unit});
#pragma unroll
    for (int across = 0; across < Tile::kColumns; across += Tile::kPanelColumns) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int down = (first + i) * kDown;
        ptx::copy_16(cursor.at(down, across), from[i] + across,
                     rows.contains(first_row + row + down) & (column + across < columns));
      }
    }
  }
}

/// Each lane widens the float8 vectors that it copied, which have landed.
template <class Tile>
ANYATTN_DEVICE void widen_in_place(Tile& tile) {
  using T = typename Tile::T;
  using Lanes = LaneGrid<Tile, fp8, true>;
  const auto [lane, row, column] = Lanes{};
#pragma unroll 1
  for (int down = 0; down < Tile::kRows; down += Lanes::kDown) {
    const auto cursor = tile.cursor(row + down, column);
    uint4 next = ptx::load_vector(cursor.at(0, 0));
#pragma unroll
    for (int across = 0; across < Tile::kColumns; across += Tile::kPanelColumns) {
      const uint4 x = next;
      if (across + Tile::kPanelColumns < Tile::kColumns)
        next = ptx::load_vector(cursor.at(0, across + Tile::kPanelColumns));
      ptx::store_vector(cursor.at(0, across), isa::widen_eight<T>(x.x, x.y));
      ptx::store_vector(cursor.at(0, across + 8), isa::widen_eight<T>(x.z, x.w));
    }
  }
}

/// Some of a block's rows, where several warps share the copies. A warp alone would take most of a
/// step to start those of a wide tile.
template <class T, int kRows>
struct RowShare {
  static constexpr int kDown = 4, kSteps = kRows / kDown;

  int first_row;
  const T* from[kSteps];  ///< This lane's first vector in each of its rows
  uint32_t present;       ///< A bit for each row from its first on
  int columns;            ///< From there on

  ANYATTN_DEVICE static int row() { return ptx::lane_index() / 8; }
  ANYATTN_DEVICE static int column() { return ptx::lane_index() % 8 * 8; }

  /// As many columns as a tile has, from the `first` on.
  template <class Tile, int kDepth>
  ANYATTN_DEVICE void push(tile::Ring<Tile, kDepth>& ring, int first) const {
    ring.push_copies([&](Tile& to) {
      const auto cursor = to.cursor(first_row + row(), column());
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        if (i * kDown >= Tile::kRows % kRows && first_row + kRows > Tile::kRows) break;
#pragma unroll
        for (int across = 0; across < Tile::kColumns; across += Tile::kPanelColumns) {
          ptx::copy_16(cursor.at(i * kDown, across), from[i] + first + across,
                       ((present >> i * kDown & 1) != 0) & (first + across < columns));
        }
      }
    });
  }
};

/// Finds a block of a work's keys in the cache, and loads it from k, from v or from both. The pages
/// are asked for first, and arrive while the warp waits for a free slot.
///
/// Beside busy math warps an instruction takes about six cycles, and a block has time for 350.
template <class Config, bool kTma>
class BlockLoader {
  static constexpr int kKeys = Config::kColumns, kRounds = kTma ? 1 : kKeys / ptx::kLanes;
  /// Wide heads leave a loader few registers, and each row that it finds serves many copies.
  static constexpr bool kLean = Config::kDim > core::kWidestPlainHead;
  static_assert(!kLean || kRounds <= 2);

 public:
  ANYATTN_DEVICE BlockLoader(const typename Config::Params& p, const typename Config::Work& work,
                             int block)
      : p_(p), work_(work) {
    const int start = attention::Blocks<kKeys>{work.columns}.start_of(block);
    rows_ = {work.seen.begin - start, work.seen.end - start}, start_ = start;
    if constexpr (Config::kSparse) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round)
        listed_[round] = work.list.key_at(start + min(place(round), kKeys - 1), p.problem);
    }
    if (!p.problem.page_table.present) return;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const std::byte* entry =
          work.pages + key(round) / p.problem.pages.by_size * p.page_table_step;
      pages_[round] =
          *ptx::in_global(reinterpret_cast<const int32_t*>(entry));  // of an int64, the low half
    }
  }

  /// The block that is loaded after this one, or else this one.
  ANYATTN_DEVICE BlockLoader next() const {
    return {p_, work_, max((start_ - work_.columns.begin) / kKeys - 1, 0)};
  }

  /// Waits until few enough of the ring's items are on their way from memory.
  template <class Tile, int kDepth>
  ANYATTN_DEVICE void throttle(const tile::Ring<Tile, kDepth>& ring) const {
    if (kDepth > 2 && ptx::uniform(work_.is_only_tile)) ring.wait_for_pushed(p_.blocks_in_flight);
  }

  /// As many of the tensor's columns as a tile has, from the `first` on.
  template <class Tile, int kDepth>
  ANYATTN_DEVICE void push(tile::Ring<Tile, kDepth>& ring, const core::Operand& tensor,
                           const Cache& cache, int first = 0) const {
    if constexpr (kTma) {
      ring.push_as_warp(
          [&](Tile& to, ptx::Mbarrier& landed) { start_boxes(to, cache, first, landed); });
    } else {
      ring.push_copies([&](Tile& to) { start_copies<typename Tile::T>(to, tensor, cache, first); });
    }
  }

  /// That of the `warp`-th of `kWarps`.
  template <int kWarps>
  ANYATTN_DEVICE auto share(int warp, const core::Operand& tensor, const Cache& cache) const {
    using T = typename Config::T;
    constexpr int kRows = core::round_up(core::ceil_div(kKeys, kWarps), 8);
    using Share = RowShare<T, kRows>;
    uint32_t offsets[kRounds];
    const auto* base =
        reinterpret_cast<const std::byte*>(locate<T>(offsets, tensor, cache) + Share::column());
    const uint64_t present = uint64_t{present_in(1).bits} << 32 | present_in(0).bits;
    Share mine{.first_row = warp * kRows,
               .present = static_cast<uint32_t>(present >> (warp * kRows + Share::row())),
               .columns = cache.columns - Share::column()};
#pragma unroll
    for (int i = 0; i < Share::kSteps; ++i) {
      const int row = mine.first_row + i * Share::kDown;
      const uint32_t offset =
          ptx::shuffle(row < ptx::kLanes ? offsets[0] : offsets[1], row + Share::row());
      mine.from[i] = reinterpret_cast<const T*>(base + offset * uint64_t{cache.unit});
    }
    return mine;
  }

  /// The same as `push` from a float8 tensor, into a ring of a wider type that has one writer.
  template <class Tile, int kDepth>
  ANYATTN_DEVICE void push_widened(tile::Ring<Tile, kDepth>& ring, const core::Operand& tensor,
                                   const Cache& cache, int first) const {
    Tile& to = ring.claim();
    start_copies<fp8>(to, tensor, cache, first);
    ptx::wait_for_copies();
    widen_in_place(to);
    ptx::expose_to_async_units();
    __syncwarp();
    ring.publish();
  }

  /// Asks L2 for a float8 block, which `push_widened` would otherwise wait long for.
  ANYATTN_DEVICE void prefetch(const core::Operand& tensor, const Cache& cache) const {
    constexpr int kLine = 128;
    uint32_t offsets[kRounds];
    const auto* base = reinterpret_cast<const std::byte*>(locate<fp8>(offsets, tensor, cache));
#pragma unroll 1
    for (int byte = 0; byte < cache.columns; byte += kLine) {
#pragma unroll
      for (const uint32_t offset : offsets)
        ptx::prefetch_into_l2(base + offset * uint64_t{cache.unit} + byte);
    }
  }

 private:
  /// The row of the block that this lane loads, or with TMA the first of its run.
  ANYATTN_DEVICE int place(int round) const {
    return kTma ? ptx::lane_index() * p_.run : round * ptx::kLanes + ptx::lane_index();
  }

  /// Its key, or else one that may be read.
  ANYATTN_DEVICE uint32_t key(int round) const {
    if (Config::kSparse) return core::clamp(listed_[round], work_.seen.begin, work_.seen.end - 1);
    return start_ + core::clamp(place(round), rows_.begin, rows_.end - 1);
  }

  ANYATTN_DEVICE uint32_t page(int round) const {
    return min(static_cast<uint32_t>(max(pages_[round], 0)),
               static_cast<uint32_t>(p_.problem.pages.count) - 1);
  }

  ANYATTN_DEVICE SomeRows present_in(int round) const {
    return {ptx::ballot(Config::kSparse ? work_.seen.contains(listed_[round])
                                        : rows_.contains(place(round)))};
  }

  /// This lane's run of keys.
  ANYATTN_DEVICE tile::Box box_in(const Cache& cache) const {
    tile::TileCoord at{work_.batch(), work_.first_key + start_, work_.kv_head,
                       rows_.end - place(0)};
    if (Config::kSparse)
      at.token = work_.first_key + key(0),
      at.rows = listed_[0] < 0 ? 0 : work_.seen.end - listed_[0];
    if (p_.problem.page_table.present)
      at.batch = {0, page(0)}, at.token = key(0) % p_.problem.pages.by_size;
    return {cache.mapped, at, p_.run};
  }

  template <class Tile>
  ANYATTN_DEVICE void start_boxes(Tile& to, const Cache& cache, int first_column,
                                  ptx::Mbarrier& landed) const {
    const int first = place(0);
    const tile::Box box = box_in(cache);
    if (first >= kKeys) return;
    const uint64_t policy = ptx::cache_policy(work_.is_only_tile);
    if (kHasRelay<typename Config::Shared> && ptx::cluster_size() > 1) {
#pragma unroll
      for (int pair = 0; pair < Tile::kPanels; pair += 2) {
        const int i = pair + ptx::cluster_rank(), column = first_column + i * Tile::kPanelColumns;
        if (i >= Tile::kPanels) break;
        ptx::tma_load_to_pair(to.panels[i][first], cache.mapped.map,
                              {column, box.row, box.fine, box.coarse}, landed, policy);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < Tile::kPanels; ++i) {
      ptx::tma_load(to.panels[i][first], cache.mapped.map,
                    {first_column + i * Tile::kPanelColumns, box.row, box.fine, box.coarse}, landed,
                    policy);
    }
  }

  /// Returns an address, and sets how many of the cache's units each of this lane's keys lies on.
  template <class Element>
  ANYATTN_DEVICE const Element* locate(uint32_t (&offsets)[kRounds], const core::Operand& tensor,
                                       const Cache& cache) const {
    const auto* first = tensor.template row_of<const Element>({}, 0, work_.kv_head);
    if (p_.problem.page_table.present) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round)
        offsets[round] = page(round) * cache.page_step +
                         key(round) % p_.problem.pages.by_size * cache.token_step;
    } else {
      const int origin = Config::kSparse ? 0 : start_;
      first += tensor.offset(work_.batch(), int64_t{work_.first_key} + origin, 0);
#pragma unroll
      for (int round = 0; round < kRounds; ++round)
        offsets[round] = (key(round) - origin) * cache.token_step;
    }
    return first;
  }

  template <class Element, class Tile>
  ANYATTN_DEVICE void start_copies(Tile& to, const core::Operand& tensor, const Cache& cache,
                                   int first_column) const {
    uint32_t offsets[kRounds];
    const Element* first = locate<Element>(offsets, tensor, cache) + first_column;
    const auto copy = [&](int round, uint32_t offset, auto rows) {
      copy_rows<Element, kLean>(to, round * ptx::kLanes, reinterpret_cast<const std::byte*>(first),
                                offset, cache.unit, rows, cache.columns - first_column);
    };
    SomeRows rows[kRounds];
    bool whole = true;
    if constexpr (kLean || Config::kSparse) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        rows[round] = present_in(round);
        whole &= rows[round].bits == ptx::kAllLanes;
      }
    }
    if constexpr (kLean) {
#pragma unroll 1
      for (int round = 0; round < kRounds; ++round)
        copy(round, round == 0 ? offsets[0] : offsets[1], round == 0 ? rows[0] : rows[1]);
    } else if (Config::kSparse ? whole : ptx::uniform(rows_.covers({0, kKeys}))) {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) copy(round, offsets[round], AllRows{});
    } else {
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        if constexpr (Config::kSparse) copy(round, offsets[round], rows[round]);
        if constexpr (!Config::kSparse) copy(round, offsets[round], rows_);
      }
    }
  }

  const typename Config::Params& p_;
  const typename Config::Work& work_;
  int start_;
  Span rows_;  // of the block, that may be read
  int32_t pages_[kRounds];
  int32_t listed_[kRounds];  // with `indices`, the keys at this lane's places
};

/// Calls visit(work, block) for each block, from a work's last to its first. One warp `requests`
/// the next work.
template <class Config, class Visit>
ANYATTN_DEVICE void for_each_block(const typename Config::Params& p,
                                   typename Config::Shared& shared, bool requests, Visit visit) {
  Config::for_each_work(shared, [&](const typename Config::Work& work) {
    // A scheduler whose works are fixed beforehand runs ahead, and wants none.
    const auto request_if = [&](bool now) {
      if (requests && p.scheduler.is_dynamic() && now) Request::make();
    };
    int block = Config::blocks_of(work) - 1;
    request_if(block < Request::kBlocksAhead);
#pragma unroll 1
    for (; block >= 0; --block) {
      request_if(block == Request::kBlocksAhead);
      visit(work, block);
    }
  });
}

/// The same, with load(a BlockLoader).
template <class Config, class Load>
ANYATTN_DEVICE void load_blocks(const typename Config::Params& p, typename Config::Shared& shared,
                                bool requests, Load load) {
  for_each_block<Config>(p, shared, requests, [&](const auto& work, int block) {
    p.run != 0 ? load(BlockLoader<Config, true>(p, work, block))
               : load(BlockLoader<Config, false>(p, work, block));
  });
}

/// The same, where it is known whether TMA loads them.
template <class Config, bool kTma, class Load>
ANYATTN_DEVICE void load_blocks_by(const typename Config::Params& p,
                                   typename Config::Shared& shared, bool requests, Load load) {
  for_each_block<Config>(p, shared, requests, [&](const auto& work, int block) {
    load(BlockLoader<Config, kTma>(p, work, block));
  });
}

}  // namespace anyattn::hopper

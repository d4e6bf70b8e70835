// The loader thread of a kernel that works in strips. It leaves out what the mask hides from all of
// a strip's members: blocks of keys, and on the key side whole tiles.
#pragma once

#include <cstdint>

#include "hopper/strips/config.cuh"

namespace anyattn::hopper {

template <class Config>
class StripLoader {
  using Params = typename Config::Params;
  using Shared = typename Config::Shared;
  using Strip = typename Config::Strip;
  using Statistics = typename Config::StatisticsTile;
  static constexpr bool kOfKeys = Config::kOfKeys;
  static constexpr bool kRowStatistics = Config::kResults == StripResults::kDq;

 public:
  ANYATTN_DEVICE StripLoader(const Params& p, Shared& shared)
      : p_(p),
        shared_(shared),
        rows_(shared.rows, shared.row_barriers),
        columns_(shared.columns, shared.column_barriers),
        bias_(shared.bias, shared.bias_barriers) {}

  ANYATTN_DEVICE void run() {
    tile::Ring strips(shared_.strips, shared_.strip_barriers);
    for (uint32_t ticket = p_.queue.first(); p_.queue.has(ticket); ticket = p_.queue.draw()) {
      for (auto place = p_.queue.locate(ticket); !place.strips.empty(); ++place.strips.begin) {
        uint32_t first_column;
        const Strip& strip = strips.push_written([&](Strip& slot) {
          p_.queue.describe(slot, place, p_.problem);
          first_column = next_seen(slot, 0);
          slot.live_groups = first_column < columns() ? live_groups(slot) : 0;
        });
        if (strip.live_groups != 0) load(strip, first_column);
      }
    }
    strips.push_written([](Strip& slot) { slot.rows = {}; });
  }

 private:
  ANYATTN_DEVICE uint32_t columns() const { return kOfKeys ? p_.problem.queries : p_.problem.keys; }

  /// The start of the first block, from this one on, that any member sees.
  ANYATTN_DEVICE uint32_t next_seen(const Strip& strip, uint32_t column) const {
    while (!kOfKeys && column < columns() &&
           !strip.template sees_any<Config::kColumns>(column, p_.problem))
      column += Config::kColumns;
    return column;
  }

  ANYATTN_DEVICE uint32_t live_groups(const Strip& strip) const {
    uint32_t live = 0;
#pragma unroll 1
    for (int group = 0; group * tile::kGroupRows < strip.rows.size(); ++group) {
      const uint32_t first = strip.rows.begin + group * tile::kGroupRows;
      if (!kOfKeys || strip.template sees_any<tile::kGroupRows>(first, p_.problem))
        live |= 1U << group;
    }
    return live;
  }

  ANYATTN_DEVICE void load(const Strip& strip, uint32_t column) {
    for (bool first = true; column < columns(); first = false) {
      const uint32_t next = next_seen(strip, column + Config::kColumns);
      load_bias(strip, column);
#pragma unroll 1
      for (int member = 0; member < Config::kMembers; ++member) {
        load_step(strip, member, column, next >= columns());
        if (first && member == 0) load_rows(strip);  // late, since their buffers may be in use
      }
      column = next;
    }
  }

  ANYATTN_DEVICE void load_bias(const Strip& strip, uint32_t column) {
    const uint32_t row = strip.rows.begin;
    const uint32_t bytes =
        sizeof(uint4) * p_.bias.size_of_rows(min(p_.bias.rows - row, Config::kRows));
    const uint4* from =
        reinterpret_cast<const uint4*>(p_.problem.packed_bias.row(strip.batch(0), 0, strip.head)) +
        p_.bias.place(row, column);
#pragma unroll 1
    for (uint32_t plane = 0; plane < p_.bias.planes; ++plane, from += p_.bias.plane_size()) {
      bias_.push_loads(bytes, [&](auto& to, uint32_t, ptx::Mbarrier& landed) {
        ptx::tma_load(&to, from, bytes, landed);
      });
    }
  }

  ANYATTN_DEVICE void load_step(const Strip& strip, int member, int column, bool is_last) {
    typename Config::Step step{.first_column = column, .is_last = is_last};
#pragma unroll
    for (int i = 0; !kOfKeys && i < Config::kColumns / 32; ++i)
      step.keys[i] = strip.keys(member, column / 32U + i, p_.problem);
    columns_.claim();
    shared_.steps[columns_.slot()] = step;
    columns_.push_loads(sizeof(typename Config::ColumnTiles) + (kOfKeys ? sizeof(Statistics) : 0),
                        [&](auto& tiles, uint32_t slot, ptx::Mbarrier& landed) {
                          const tile::Corner at = strip.corner(
                              member, column, columns(), kOfKeys ? strip.head : strip.kv_head);
                          tiles.start_load(p_.columns, at, landed);
                          if (kOfKeys)
                            shared_.statistics[slot].start_load(p_.statistics, at, landed);
                        });
  }

  ANYATTN_DEVICE void load_rows(const Strip& strip) {
    constexpr uint32_t kTiles = Config::kMembers * Config::kGroups;
    constexpr uint32_t kBytes =
        sizeof(typename Config::Rows) + (kRowStatistics ? kTiles * sizeof(Statistics) : 0);
    rows_.push_loads(kBytes, [&](auto& rows, uint32_t slot, ptx::Mbarrier& landed) {
#pragma unroll 1
      for (uint32_t i = 0; i < kTiles; ++i) {
        const int member = i / Config::kGroups, group = i % Config::kGroups;
        const int first = strip.rows.begin + min(group * tile::kGroupRows, strip.rows.size());
        const tile::Corner at = strip.corner(member, first, strip.rows.end, strip.head);
        rows.of[member][group].start_load(p_.rows, at, landed);
        if constexpr (kRowStatistics)
          shared_.row_statistics(slot, member, group).start_load(p_.statistics, at, landed);
      }
    });
  }

  const Params& p_;
  Shared& shared_;
  tile::Ring<typename Config::Rows, Config::kRowStages> rows_;
  tile::Ring<typename Config::ColumnTiles, Config::kStages> columns_;
  tile::Ring<typename Config::BiasPlane, Config::kBiasStages> bias_;
};

}  // namespace anyattn::hopper

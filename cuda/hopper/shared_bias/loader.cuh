// The two threads that feed a shared-bias kernel. They leave out what the mask hides from all of a
// bias group's sequences: blocks of keys, and on the key side whole tiles.
//
// With small heads a block is over in about two microseconds. Picking and describing a bias group
// takes one thread longer than that, so a scheduler thread does it for the loader, a bias group
// ahead.
#pragma once

#include <cstdint>

#include "hopper/shared_bias/config.cuh"

namespace anyattn::hopper {

template <class Config>
ANYATTN_DEVICE uint32_t column_count(const core::Problem& p) {
  return Config::kOfKeys ? p.queries : p.keys;
}

template <class Config>
ANYATTN_DEVICE uint32_t live_groups(const typename Config::BiasGroup& bias_group,
                                    const core::Problem& p) {
  if (bias_group.first_column >= column_count<Config>(p)) return 0;
  uint32_t live = 0;
#pragma unroll 1
  for (int group = 0; group * tile::kGroupRows < bias_group.rows.size(); ++group) {
    const uint32_t first = bias_group.rows.begin + group * tile::kGroupRows;
    if (!Config::kOfKeys || bias_group.template sees_any<tile::kGroupRows>(first))
      live |= 1U << group;
  }
  return live;
}

template <class Config>
ANYATTN_DEVICE void schedule_bias_groups(const typename Config::Params& p,
                                         typename Config::Shared& shared) {
  using BiasGroup = typename Config::BiasGroup;
  tile::Ring bias_groups(shared.bias_groups, shared.bias_group_barriers);
  for (uint32_t tile_index = p.scheduler.first(); p.scheduler.has(tile_index);
       bias_groups.claim(), tile_index = p.scheduler.next()) {
    for (auto place = p.scheduler.locate(tile_index); !place.bias_groups.empty();
         ++place.bias_groups.begin) {
      bias_groups.push_written([&](BiasGroup& bias_group) {
        p.scheduler.describe(bias_group, place, p.problem);
        bias_group.first_column =
            bias_group.template next_seen<Config::kSide, Config::kColumns>(0, p.problem);
        bias_group.live_groups = live_groups<Config>(bias_group, p.problem);
      });
    }
  }
  bias_groups.push_written([](BiasGroup& bias_group) { bias_group.rows = {}; });
}

template <class Config>
class SharedBiasLoader {
  using Params = typename Config::Params;
  using Shared = typename Config::Shared;
  using BiasGroup = typename Config::BiasGroup;
  using Label = typename Config::Label;
  using LseDelta = typename Config::LseDeltaTile;
  static constexpr bool kOfKeys = Config::kOfKeys;
  static constexpr bool kRowLseDelta = Config::kResults == SharedBiasResults::kDq;

 public:
  ANYATTN_DEVICE SharedBiasLoader(const Params& p, Shared& shared)
      : p_(p),
        shared_(shared),
        rows_(shared.rows, shared.row_barriers),
        columns_(shared.columns, shared.column_barriers),
        bias_(shared.bias, shared.bias_barriers) {}

  ANYATTN_DEVICE void run() {
    tile::Ring bias_groups(shared_.bias_groups, shared_.bias_group_barriers);
    while (!bias_groups.wait().rows.empty()) {
      if (bias_groups.front().live_groups != 0) load(bias_groups.front());
      bias_groups.release_alone();
    }
  }

 private:
  ANYATTN_DEVICE void load(const BiasGroup& bias_group) {
    // With one buffer for the rows they go second, since it may still be in use.
    if (Config::kRowStages > 1) load_rows(bias_group);
    const uint32_t columns = column_count<Config>(p_.problem);
    uint32_t column = bias_group.first_column;
    const uint32_t row = bias_group.rows.begin;
    const uint32_t bias_bytes =
        sizeof(uint4) * p_.bias.size_of_rows(min(p_.bias.rows - row, Config::kRows));
    const uint4* bias = reinterpret_cast<const uint4*>(
                            p_.problem.packed_bias.row(bias_group.batch(0), 0, bias_group.head)) +
                        p_.bias.place(row, 0);
    for (bool first = true; column < columns; first = false) {
      const uint32_t next = bias_group.template next_seen<Config::kSide, Config::kColumns>(
          column + Config::kColumns, p_.problem);
      const uint32_t plane = column / Config::kColumns * p_.bias.planes;
      load_block(bias_group, label_of(bias_group, column, next >= columns),
                 bias + plane * p_.bias.plane_size, bias_bytes);
      if (Config::kRowStages == 1 && first) load_rows(bias_group);
      column = next;
    }
  }

  ANYATTN_DEVICE static Label label_of(const BiasGroup& bias_group, int column, bool is_last) {
    Label label{.first_column = column, .flags = is_last ? Label::kLast : 0};
#pragma unroll
    for (int sequence = 0; !kOfKeys && sequence < Config::kSequences; ++sequence) {
      label.keys[sequence] = bias_group.template keys<Config::kColumns>(sequence, column);
      if (label.keys[sequence] != UINT64_MAX >> (64 - Config::kColumns))
        label.flags |= 1U << sequence;
    }
    return label;
  }

  ANYATTN_DEVICE void load_block(const BiasGroup& bias_group, const Label& label, const uint4* bias,
                                 uint32_t bias_bytes) {
    constexpr uint32_t kBytes =
        sizeof(typename Config::Columns) + (kOfKeys ? Config::kSequences * sizeof(LseDelta) : 0);
    columns_.push_loads(
        kBytes + p_.bias.planes * bias_bytes, [&](uint32_t slot) { shared_.labels[slot] = label; },
        [&](auto& tiles, uint32_t slot, ptx::Mbarrier& landed) {
#pragma unroll
          for (int sequence = 0; sequence < Config::kSequences; ++sequence) {
            const tile::TileCoord at{bias_group.batch(sequence), label.first_column,
                                     bias_group.kv_head};
            tiles.of[sequence].start_load(p_.columns, at, landed);
            if (kOfKeys)
              shared_.column_lse_delta(slot, sequence).start_load(p_.lse_delta, at, landed);
          }
          ptx::tma_load(&bias_.push_unannounced(), bias, bias_bytes, landed);
          if (p_.bias.planes == 2)
            ptx::tma_load(&bias_.push_unannounced(), bias + p_.bias.plane_size, bias_bytes, landed);
        });
  }

  ANYATTN_DEVICE void load_rows(const BiasGroup& bias_group) {
    constexpr uint32_t kTiles = Config::kSequences * Config::kGroups;
    constexpr uint32_t kBytes =
        sizeof(typename Config::Rows) + (kRowLseDelta ? kTiles * sizeof(LseDelta) : 0);
    rows_.push_loads(kBytes, [&](auto& rows, uint32_t slot, ptx::Mbarrier& landed) {
#pragma unroll 1
      for (int sequence = 0; sequence < Config::kSequences; ++sequence) {
        tile::TileCoord at{bias_group.batch(sequence), bias_group.rows.begin, bias_group.head};
#pragma unroll
        for (int group = 0; group < Config::kGroups; ++group, at.token += tile::kGroupRows) {
          rows.of[sequence][group].start_load(p_.rows, at, landed);
          if constexpr (kRowLseDelta)
            shared_.row_lse_delta(slot, sequence, group).start_load(p_.lse_delta, at, landed);
        }
      }
    });
  }

  const Params& p_;
  Shared& shared_;
  tile::Ring<typename Config::Rows, Config::kRowStages> rows_;
  tile::Ring<typename Config::Columns, Config::kStages> columns_;
  tile::Ring<typename Config::BiasPlane, Config::kBiasStages> bias_;
};

}  // namespace anyattn::hopper

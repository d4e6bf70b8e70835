// The scheduler thread and the loader thread of the sparse fused backward kernel.
#pragma once

#include "attention/prepared_mask.cuh"
#include "hopper/backward/sparse_config.cuh"

namespace anyattn::hopper {

template <class Config>
class SparseScheduler {
  using Lists = attention::TransposedLists;
  using Work = typename Config::Work;

 public:
  ANYATTN_DEVICE explicit SparseScheduler(const typename Config::Params& p) : p_(p) {}

  ANYATTN_DEVICE void run(typename Config::Shared& shared) const {
    const Lists& lists = p_.lists;
    tile::Ring works(shared.work, shared.work_barriers);
#pragma unroll 1
    for (uint32_t index = blockIdx.x; index < p_.tiles;
         index = gridDim.x + atomicAdd(&lists.counters->tiles, 1)) {
#pragma unroll 1
      for (uint32_t i = 0; i < lists.sources; ++i) {
        const Lists::Tile tile = lists.locate(index, p_.problem);
        if (tile.keys.empty()) break;
        const Lists::Source source = lists.source(tile, i, p_.problem);
        if (p_.skips && source.run.begin == source.run.end) break;
        works.push_written([&](Work& work) {
          work.completes = i + 1 == lists.sources;
          describe(work, tile, source);
        });
        Request::wait();
      }
    }
    works.push_written([](Work& work) { work.rows = {}; });
  }

 private:
  ANYATTN_DEVICE void describe(Work& work, const Lists::Tile& tile,
                               const Lists::Source& source) const {
    work.rows = tile.keys;
    work.batch_outer = source.batch.outer, work.batch_inner = source.batch.inner;
    work.row_head = work.result_head = tile.kv_head;
    work.column_heads = {source.first_head, source.first_head + 1};
    work.first_item = source.run.begin, work.named = source.run.named;
    work.boxes = (source.run.end - source.run.begin) * p_.boxes.per_item.value();

    const core::Sequence sequence = p_.problem.sequence(core::Side::kKeys, work.batch());
    work.first_row = sequence.rows.first, work.first_column = sequence.columns.first;
    work.seeing = sequence.band;
    const Span live = work.rows & sequence.band.rows();
    work.columns = {};
    if (live.empty() || work.boxes == 0) return;
    const int steps = (work.boxes * p_.boxes.rows + Config::kColumns - 1) / Config::kColumns;
    work.columns = {0, steps * Config::kColumns};
    work.seeing_all = sequence.band.seen_by_all(live);
    work.band = core::Band(work.columns.end, sequence.band.rows(), 0, {}).transposed();
    work.turn = turn_for(steps);
    read_mask(work);
  }

  /// One head's queries and dQ do not fit in L2, so the tiles in flight should be at the same place
  /// among them. The grid goes round them once in a lap, the steps that it takes over an average
  /// tile in each CTA. A tile starts where the grid now is, and wraps round.
  ANYATTN_DEVICE int turn_for(int steps) const {
    const volatile auto& counters = *p_.lists.counters;
    const float laps = __fdividef(counters.steps, counters.items * p_.lap_per_item);
    return core::clamp(static_cast<int>((laps - floorf(laps)) * steps), 0, steps - 1);
  }

  ANYATTN_DEVICE void read_mask(Work& work) const {
    const core::Problem& p = p_.problem;
    uint4 words{~0U, ~0U, ~0U, ~0U};
    if (p.mask.present) {
      const uint32_t index = p.mask.strides.column == 0 ? 0 : work.rows.begin / Config::kRows;
      words = attention::prepared_rows<const uint4>(p.mask_bits, work.batch())[index];
    }
    work.shown[0] = words.x, work.shown[1] = words.y;
    work.shown[2] = words.z, work.shown[3] = words.w;
  }

  const typename Config::Params& p_;
};

template <class Config>
class SparseLoader {
  using Work = typename Config::Work;
  using Step = typename Config::Step;
  using ColumnTiles = typename Config::ColumnTiles;

 public:
  ANYATTN_DEVICE SparseLoader(const typename Config::Params& p, typename Config::Shared& shared)
      : p_(p), shared_(shared), columns_(shared.columns, shared.column_barriers) {}

  ANYATTN_DEVICE void run() {
    load_each_work(shared_, [&](const Work& work, Request& request) { load(work, request); });
  }

 private:
  ANYATTN_DEVICE void load(const Work& work, Request& request) {
    const int steps = attention::Blocks<Config::kColumns>{work.columns}.count();
#pragma unroll 1
    for (int block = steps - 1; block >= 0; --block) {
      request.make_near_end(block);
      Step& step = shared_.dq_blocks[columns_.count() % Config::kDqSteps];
      describe(step, work, block - work.turn + (block < work.turn ? steps : 0));
      atomicAdd(&p_.lists.counters->steps, 1);
      load_columns(step, work);
      if (block == steps - 1) load_rows(work);  // second, since their buffers may still be in use
    }
  }

  ANYATTN_DEVICE void describe(Step& step, const Work& work, uint32_t block) const {
    const Boxes& boxes = p_.boxes;
    uint32_t named = 0, flags = 0;  // the first has 16 bits for each warpgroup
#pragma unroll 1
    for (int i = 0; i < boxes.per_step; ++i) {
      const uint32_t index = block * boxes.per_step + i, within = index % boxes.per_item;
      const uint32_t* item =
          p_.lists.item(work.first_item + min(index, work.boxes - 1) / boxes.per_item);
      const int query = item[0] * p_.problem.lists.query_block.value() +
                        within / boxes.across_heads * boxes.queries;
      const uint32_t groups = item[1];
      typename Step::Box box{};
      if (index < work.boxes && work.seeing.columns().contains(query)) {
        const int queries = min(work.seeing.columns().end - query, boxes.queries);
        box = {
            query,
            static_cast<int>(work.column_heads.begin + within % boxes.across_heads * boxes.heads),
            queries * boxes.heads};
        const uint32_t columns = ((1 << boxes.rows / 4) - 1) << i * (boxes.rows / 4);
        named |= ((groups & 1) | (groups & 2) << 15) * columns;
        if (box.rows < boxes.rows || !work.seeing_all.covers({query, query + queries}))
          flags = Step::kCutByBand;
      }
      step.boxes[i] = box;
      const tile::TileCoord at = coord_of(box, work);
      const int before = i * boxes.rows;
      const core::Operand& sums = p_.problem.dq_accum;
      step.dq[i] = {attention::first_fragment(sums, at.batch, at.token, at.head) -
                        before * static_cast<uint32_t>(sums.strides.token) /
                            attention::AccumFragment::kFloats,
                    before + at.rows};
    }
#pragma unroll
    for (int group = 0; group < Config::kGroups; ++group) {
      const bool masked = (work.shown[2 * group] & work.shown[2 * group + 1]) != UINT32_MAX;
      step.views[group] =
          (named >> 16 * group & Step::kAllColumns) | flags | (masked ? Step::kCutByMask : 0);
    }
  }

  /// A box that has no rows arrives as zeros.
  ANYATTN_DEVICE void load_columns(const Step& step, const Work& work) {
    constexpr uint32_t kBytes = sizeof(ColumnTiles) + sizeof(typename Config::LseDeltaTile);
    columns_.push_loads(kBytes, [&](ColumnTiles& tiles, uint32_t slot, ptx::Mbarrier& landed) {
      const int rows = p_.boxes.rows;
#pragma unroll 1
      for (int i = 0; i < p_.boxes.per_step; ++i) {
        const tile::TileCoord at = coord_of(step.boxes[i], work);
        tiles.qk.start_load(p_.columns.qk, tile::Box(p_.columns.qk, at, rows), i * rows, landed);
        tiles.v_do.start_load(p_.columns.v_do, tile::Box(p_.columns.v_do, at, rows), i * rows,
                              landed);
        const tile::Box box(p_.lse_delta, at, rows);
        ptx::tma_load(shared_.lse_delta[slot].items + i * rows, p_.lse_delta.map,
                      {0, box.row, box.fine, box.coarse}, landed);
      }
    });
  }

  /// Keys that no item names may hold NaN, which would reach dQ. They arrive as zeros.
  ANYATTN_DEVICE void load_rows(const Work& work) {
    using RowTiles = typename Config::RowTiles;
#pragma unroll 1
    for (int group = 0; group < Config::kGroups; ++group) {
      tile::Ring rows(shared_.rows[group], shared_.row_barriers[group], row_count_);
      rows.push_loads(sizeof(RowTiles), [&](RowTiles& tiles, uint32_t, ptx::Mbarrier& landed) {
        tile::TileCoord at = work.coord_of_rows(work.share(group, tile::kGroupRows));
        if ((work.named >> group & 1) == 0) at.rows = 0;
        tiles.start_load(p_.rows, at, landed);
      });
    }
    ++row_count_;
  }

  ANYATTN_DEVICE tile::TileCoord coord_of(const typename Step::Box& box, const Work& work) const {
    const int token = work.first_column + box.query;
    return {work.batch(), p_.boxes.of_heads ? box.head : token,
            p_.boxes.of_heads ? token : box.head, box.rows};
  }

  const typename Config::Params& p_;
  typename Config::Shared& shared_;
  tile::Ring<ColumnTiles, Config::kStages> columns_;
  uint32_t row_count_ = 0;
};

}  // namespace anyattn::hopper

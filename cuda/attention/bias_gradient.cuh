// dbias is dS, summed over the axes along which the bias is broadcast. The query side makes it.
#pragma once

#include <cstdint>

#include "attention/store.cuh"
#include "attention/tile_scheduler.cuh"

namespace anyattn::attention {

/// The query side's tile scheduler, for a kernel that may add to dbias. If the schedule is ordered,
/// a tile index stands for a chain of tiles, its sources, that add to the same rows. An element of
/// dbias then gets all its terms from one thread, in one order.
template <int kRows, class Worker = SingleCta<kRows>>
class OrderedTileScheduler : public TileScheduler<core::Side::kQueries, kRows, Worker> {
  using Tiles = TileScheduler<core::Side::kQueries, kRows, Worker>;

 public:
  explicit OrderedTileScheduler(const core::Launch& launch) : Tiles(launch) {
    const core::Problem& p = launch.problem;
    const auto schedule = launch.own<core::DenseSchedule>();
    ordered_ = schedule.ordered, parts_ = schedule.queries.parts;
    const core::Extents& terms = schedule.dbias_terms;
    const auto axis = [&](int64_t size, int64_t summed) {
      (summed > 1 ? length_ : chains_) *= size;
      return Axis{static_cast<uint32_t>(size), summed > 1};
    };
    tiles_ = axis(core::ceil_div(p.queries, kRows), terms.token);
    heads_ = axis(p.heads, terms.head);
    inner_ = axis(p.batch.inner, terms.batch.inner);
    outer_ = axis(p.batch.outer, terms.batch.outer);
  }

  ANYATTN_DEVICE bool has(uint32_t tile_index, const core::Problem& p) const {
    return ordered_ ? tile_index < chains_ * parts_ : Tiles::has(tile_index, p);
  }

  ANYATTN_DEVICE uint32_t locate(uint32_t tile_index, const core::Problem&) const {
    return tile_index;
  }

  ANYATTN_DEVICE Span sources(uint32_t tile_index) const {
    return ordered_ ? fair_share(tile_index % parts_, parts_, length_) : Span{0, 1};
  }

  ANYATTN_DEVICE Work work(uint32_t tile_index, Span sources, const core::Problem& p, int) const {
    const auto place =
        ordered_ ? in_chain(tile_index / parts_, sources.begin) : Tiles::locate(tile_index, p);
    Work work = Tiles::work(place, {0, 1}, p);
    work.bias_head = (heads_.summed ? 0 : place.head) * parts_ + tile_index % parts_;
    return work;
  }

 private:
  struct Axis {
    uint32_t size;
    bool summed;
  };

  /// The last tiles go first, since under a causal mask they are the longest.
  ANYATTN_DEVICE typename Tiles::Place in_chain(uint32_t chain, uint32_t source) const {
    const auto take = [&](Axis axis) {
      const uint32_t index = axis.summed ? source : chain;
      if (axis.summed) source = index / axis.size;
      if (!axis.summed) chain = index / axis.size;
      return index % axis.size;
    };
    const uint32_t tile = take(tiles_), head = take(heads_), inner = take(inner_);
    return {take(outer_) * inner_.size + inner, head, tiles_.size - 1 - tile};
  }

  bool ordered_;
  uint32_t parts_, chains_ = 1, length_ = 1;
  Axis tiles_, heads_, inner_, outer_;
};

/// Where a warp's dS goes. See `DenseSchedule::dbias_terms`.
template <class T>
struct BiasGradient {
  bool folds_rows, folds_columns;

  explicit BiasGradient(const core::Launch& launch)
      : folds_rows(launch.own<core::DenseSchedule>().dbias_terms.token > 1),
        folds_columns(launch.own<core::DenseSchedule>().dbias_terms.column > 1) {}

  template <int kColumns>
  ANYATTN_DEVICE void store(const tile::Accumulator<kColumns>& ds, const Work& work, Span rows,
                            int first_key, const core::Problem& p) const {
    const int token = folds_rows ? rows.begin - work.rows.begin : rows.begin;
    const Rows to{
        p.dbias, {work.batch(), token, work.bias_head, rows.size()}, folds_columns ? 0 : first_key};
    to.put<T>(ds, min(kColumns, p.keys - first_key));
  }
};

}  // namespace anyattn::attention

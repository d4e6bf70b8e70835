// The fused backward kernel for a call with `indices`. Only its scheduler, its loader and its masks
// differ from the dense one's.
//
// A step's columns come from the transposed lists, in boxes: one of 64 rows, or four of 16. A box
// is some queries of one head, or with `core::has_heads_as_rows` some heads of one query. Either
// way its rows are whole fragments of `dq_accum`.
#pragma once

#include <utility>

#include "attention/mask.cuh"
#include "attention/transposed_lists.cuh"
#include "hopper/backward/config.cuh"

namespace anyattn::hopper {

/// The query side as its boxes see it: their rows are its tokens.
inline core::Problem in_box_order(core::Problem p) {
  if (!core::has_heads_as_rows(p)) return p;
  for (core::Operand* tensor : {&p.q, &p.dout, &p.out, &p.lse, &p.dlse, &p.dq})
    std::swap(tensor->strides.token, tensor->strides.head);
  p.heads = std::exchange(p.queries, static_cast<int32_t>(p.heads));
  return p;
}

/// How the rows that share a list are cut into boxes. Those go through the heads first.
struct Boxes {
  bool of_heads;
  int32_t rows, per_step;
  int32_t queries, heads;  ///< In each
  core::Divisor across_heads, per_item;

  Boxes(const core::Problem& p, int step_rows) : of_heads(core::has_heads_as_rows(p)) {
    const int64_t share = core::heads_with_one_list(p);
    const int64_t along = of_heads ? share : p.lists.query_block.value();
    rows = along % step_rows == 0 ? step_rows : core::Problem::kAccumRows;
    per_step = step_rows / rows;
    queries = of_heads ? 1 : rows, heads = of_heads ? rows : 1;
    across_heads = core::Divisor(share / heads);
    per_item = core::Divisor(share / heads *
                             core::ceil_div(core::block_tokens(p, core::Side::kQueries), queries));
  }
};

template <class Element, int kHeadDim, BackwardShape kShape>
struct SparseBackward : Backward<Element, kHeadDim, kHeadDim, Gradients::kQKV, kShape, kPlain> {
  using Dense = Backward<Element, kHeadDim, kHeadDim, Gradients::kQKV, kShape, kPlain>;
  static constexpr int kRows = Dense::kRows, kColumns = Dense::kColumns, kGroups = Dense::kGroups;
  using T = Element;
  using DqBlock = typename Dense::DqBlock;
  using Maps = typename Dense::Maps;
  using Mask = attention::Mask<kColumns>;
  static constexpr int kMostBoxes = kColumns / attention::AccumFragment::kRows;
  static_assert(kColumns == 64 && kRows == core::Problem::kMaskKeys);

  /// Its columns count the steps' rows, and its band hides only keys that are padding.
  struct Work : attention::Work {
    core::Band seeing;  ///< The sequence's own band
    Span seeing_all;    ///< The queries that it leaves all the tile's keys
    uint32_t first_item, boxes;
    int32_t turn;                ///< The steps are rotated by this many
    uint32_t named;              ///< A bit for each warpgroup whose keys any item names
    uint32_t shown[kRows / 32];  ///< A bit for each key that `mask` leaves
  };

  struct Step {
    /// A view has a bit for each of a lane's columns whose list names the warpgroup's keys, and
    /// these flags.
    static constexpr uint32_t kAllColumns = 0xffff, kCutByBand = 1 << 16, kCutByMask = 1 << 17;

    struct Box {
      int32_t query, head, rows;
    };

    DqBlock dq[kMostBoxes];  ///< As if each box's rows had the step's earlier ones before them
    Box boxes[kMostBoxes];
    uint32_t views[kGroups];
  };

  using Shared = typename Dense::template SharedWith<Work, Step>;

  struct Params {
    core::Problem problem;
    attention::TransposedLists lists;
    Boxes boxes{problem, kColumns};
    uint32_t tiles = lists.tiles_per_segment * lists.segments;
    /// Whether a tile that no list names can be left out.
    bool skips = lists.sources == 1 && problem.dk.accumulates && problem.dv.accumulates;
    float lap_per_item;  ///< See `SparseScheduler::turn_for`
    typename Dense::Policy::Params policy{problem};
    float scale = attention::narrowed(problem.scale);
    float scale_log2 = attention::narrowed(problem.scale * std::numbers::log2e);
    Maps rows = Maps::template of<typename Dense::RowTiles>(problem, true);
    Maps columns;
    tile::MappedTensor lse_delta =
        runtime::tensor_map(problem.lse_delta, 4, boxes.rows, Dense::LseDeltaTile::kRowBytes);
    Epilogue<T, typename Dense::OutputStage> d_qk{problem.dk, problem.dim};
    Epilogue<T, typename Dense::OutputStage> dv{problem.dv, problem.value_dim};

    explicit Params(const core::Launch& launch) : problem(launch.problem), lists(launch) {
      constexpr int kRowBytes = decltype(Dense::ColumnTiles::qk)::kRowBytes;
      const core::Problem p = in_box_order(problem);
      columns = {runtime::tensor_map(p.q, p.dim, boxes.rows, kRowBytes),
                 runtime::tensor_map(p.dout, p.value_dim, boxes.rows, kRowBytes)};
      const double runs = static_cast<double>(lists.slots) * lists.segments *
                          static_cast<double>(problem.heads / problem.lists.heads.value());
      lap_per_item =
          static_cast<float>(static_cast<double>(launch.schedule.keys.workers) *
                             boxes.per_item.value() / boxes.per_step / std::max(runs, 1.0));
    }
  };

  ANYATTN_DEVICE static DqBlock dq_block(const Params& p, const Step& step, int fragment_row) {
    return step.dq[fragment_row & (p.boxes.per_step - 1)];
  }

  /// Calls use(mask) if a warp has scores to hide in this step.
  template <class Use>
  ANYATTN_DEVICE static void with_mask(const Params& p, const Work& work, const Step& step,
                                       int warp, Use use) {
    const uint32_t view = ptx::uniform(step.views[warp / tile::kGroupWarps]);
    if (view == Step::kAllColumns) return;
    const uint32_t shown = work.shown[warp / 2] >> (warp % 2 * tile::kWarpRows + tile::row_of(0));
    Mask mask =
        (view & Step::kCutByBand) != 0 ? within_band(p, work, step, warp) : Mask{{~0U, ~0U}};
#pragma unroll
    for (int half = 0; half < tile::kHalves; ++half)
      mask.visible[half] &= (shown >> tile::down(half) & 1) != 0 ? view : 0;
    use(mask);
  }

  static void launch(const core::Launch& launch);
  ANYATTN_DEVICE static void schedule(const Params& p, Shared& shared);
  ANYATTN_DEVICE static void load(const Params& p, Shared& shared);
  ANYATTN_DEVICE static void compute(const Params& p, Shared& shared, int warp);

 private:
  ANYATTN_DEVICE static Mask within_band(const Params& p, const Work& work, const Step& step,
                                         int warp) {
    const int first_key = work.share(warp, tile::kWarpRows).begin;
    Mask mask{};
#pragma unroll 1
    for (int i = 0; i < p.boxes.per_step; ++i) {
      const typename Step::Box& box = step.boxes[i];
      const Mask part = Mask::of_spans(-i * p.boxes.rows, [&](int row) {
        const Span seen = work.seeing.seen_by(min(first_key + row, work.seeing.rows().end - 1));
        if (p.boxes.of_heads) return Span{0, seen.contains(box.query) ? box.rows : 0};
        return Span{seen.begin - box.query, seen.end - box.query}.within({0, box.rows});
      });
#pragma unroll
      for (int half = 0; half < tile::kHalves; ++half) mask.visible[half] |= part.visible[half];
    }
    return mask;
  }
};

}  // namespace anyattn::hopper

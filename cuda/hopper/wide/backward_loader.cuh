// The loader thread of the backward kernels for wide heads. Each CTA of a pair loads its own rows,
// and half of every block of columns for both.
#pragma once

#include <cstdint>

#include "hopper/wide/backward_config.cuh"

namespace anyattn::hopper {

template <class Config>
class WideBackwardLoader {
  using Work = typename Config::Work;
  static constexpr uint32_t kLseDeltaBytes = sizeof(typename Config::LseDeltaTile);

 public:
  ANYATTN_DEVICE WideBackwardLoader(const typename Config::Params& p,
                                    typename Config::Shared& shared)
      : p_(p), shared_(shared), rows_(shared.rows, shared.row_barriers) {}

  ANYATTN_DEVICE void run() {
    load_each_work(shared_, [&](const Work& work, Request& request) {
      for_each_step<Config>(work, request, p_.problem, [&](const tile::TileCoord& at, bool first) {
        load_columns(at);
        if (first) load_rows(work);  // second, since their buffer may still be in use
      });
    });
  }

 private:
  ANYATTN_DEVICE void load_columns(const tile::TileCoord& at) {
    tile::Ring qk(shared_.qk, shared_.qk_barriers, step_);
    tile::Ring v_do(shared_.v_do, shared_.v_do_barriers, step_);
    step_ = Config::step_after(step_);
    qk.push_loads(sizeof(shared_.qk[0]) + (Config::kOfKeys ? kLseDeltaBytes : 0),
                  [&](auto& tile, uint32_t slot, ptx::Mbarrier& landed) {
                    tile.start_load_in_pair(p_.columns.qk, at, landed);
                    if constexpr (Config::kOfKeys)
                      shared_.lse_delta[slot].start_load(p_.lse_delta, at, landed);
                  });
    v_do.push_loads(sizeof(shared_.v_do[0]), [&](auto& tile, uint32_t, ptx::Mbarrier& landed) {
      tile.start_load_in_pair(p_.columns.v_do, at, landed);
    });
  }

  ANYATTN_DEVICE void load_rows(const Work& work) {
    const auto rows_of = [&](int rank) {
      return work.coord_of_rows(work.share(rank, tile::kGroupRows));
    };
    rows_.push_loads(sizeof(shared_.rows) + (Config::kOfKeys ? 0 : kLseDeltaBytes),
                     [&](auto& tiles, uint32_t, ptx::Mbarrier& landed) {
#pragma unroll 1
                       for (int i = 0; i < (Config::kAddsDq ? 2 : 1); ++i) {
                         tiles.qk[i].start_load(p_.rows.qk,
                                                rows_of(Config::kAddsDq ? i : ptx::cluster_rank()),
                                                landed, Config::first_in_shared());
                       }
                       const tile::TileCoord own = rows_of(ptx::cluster_rank());
                       if constexpr (Config::kNeedsDs)
                         tiles.v_do.start_load(p_.rows.v_do, own, landed);
                       if constexpr (!Config::kOfKeys)
                         shared_.lse_delta[0].start_load(p_.lse_delta, own, landed);
                     });
  }

  const typename Config::Params& p_;
  typename Config::Shared& shared_;
  tile::Ring<typename Config::RowTiles, 1> rows_;
  uint32_t step_ = 0;
};

template <class T, int kDim, int kValueDim, Gradients kGradients>
ANYATTN_DEVICE void WideBackward<T, kDim, kValueDim, kGradients>::load(const Params& p,
                                                                       Shared& shared) {
  WideBackwardLoader<WideBackward>(p, shared).run();
}

}  // namespace anyattn::hopper

// dQ in the fused backward kernel: a fifth product, added up through memory.
//
// A step's dQ sums over both warpgroups' keys, so they exchange dS through shared memory, and each
// computes one half of dQ. They do so two steps late. By then the other's dS has arrived, so
// neither waits, and the ping-pong goes on.
#pragma once

#include "hopper/addition.cuh"
#include "hopper/backward/config.cuh"

namespace anyattn::hopper {

/// Stands in for it in the split backward kernels.
struct NoDqAdder {
  struct Addition {};

  template <class... Arguments>
  ANYATTN_DEVICE explicit NoDqAdder(const Arguments&...) {}
  ANYATTN_DEVICE Addition prepare() { return {}; }
  ANYATTN_DEVICE void send(Addition) {}
};

/// A math warp's part.
template <class Config>
class DqAdder {
  using Fragment = attention::AccumFragment;
  using DsTile = typename Config::DsTile;
  using KeyTile = decltype(Config::RowTiles::qk);
  static constexpr int kLag = Config::kDsStages;
  static constexpr bool kHalvesAreQueries = DsTile::kPanels == 2;  // else they are columns of K
  static_assert(Config::kGroups == 2 && DsTile::kPanels * KeyTile::kPanels == 2);

 public:
  using Addition = AccumAddition<Config::kDqFragments>;
  using Half = tile::Accumulator<KeyTile::kPanelColumns>;

  ANYATTN_DEVICE DqAdder(const typename Config::Params& p, typename Config::Shared& shared,
                         int warp)
      : p_(p),
        shared_(shared),
        warp_(warp),
        written_(shared.ds, shared.ds_barriers),
        read_(written_),
        others_keys_(shared.rows[1 - group()], shared.row_barriers[1 - group()]) {}

  /// The other warpgroup gets it after the next `send`.
  ANYATTN_DEVICE void share(const tile::Fragment<typename Config::T, Config::kColumns>& ds) {
    written_.claim().write(warp_ * tile::kWarpRows, ds);
  }

  /// Sends an addition and the last dS together, so that one fence serves both.
  ANYATTN_DEVICE void send(const Addition& addition) {
    ptx::expose_to_async_units();
    __syncwarp();
    written_.publish();
    addition.send_fenced();
  }

  /// Waits for the oldest dS, if one has been sent. If none has, the product runs all the same and
  /// nothing is added: a branch around it would serialise the others.
  ANYATTN_DEVICE Addition prepare() {
    due_ = written_.count() != read_.count();
    if (due_) read_.wait();
    const int row = kHalvesAreQueries ? warp_ : warp_ % tile::kGroupWarps;  // these count fragments
    const typename Config::DqBlock block = Config::dq_block(p_, shared_.dq_blocks[step_], row);
    const int column =
        kHalvesAreQueries ? 0 : group() * KeyTile::kPanelColumns / Fragment::kColumns;
    const int width = (p_.problem.dim + Fragment::kColumns - 1U) / Fragment::kColumns;
    const int count = due_ && row * Fragment::kRows < block.queries ? width - column : 0;
    return {block.first + (row * width + column), ptx::uniform(count), shared_.own[warp_].dq};
  }

  ANYATTN_DEVICE void start(Half& dq) const {
    const auto keys_of = [&](int owner) -> const auto& {
      return shared_.rows[owner][others_keys_.slot()].qk.panel(kHalvesAreQueries ? 0 : group());
    };
    tile::start_transposed_times(dq, read_.front().panel(kHalvesAreQueries ? group() : 0),
                                 keys_of(0), keys_of(1));
  }

  /// Call once that product has finished.
  ANYATTN_DEVICE void release() {
    if (!due_) return;
    read_.release();
    step_ = step_ == Config::kDqSteps - 1 ? 0 : step_ + 1;
  }

  /// After the last product that reads the tile's keys.
  ANYATTN_DEVICE void end() { others_keys_.release(); }

 private:
  ANYATTN_DEVICE int group() const { return warp_ / tile::kGroupWarps; }

  const typename Config::Params& p_;
  typename Config::Shared& shared_;
  const int warp_;
  tile::Ring<DsTile, kLag> written_, read_;
  tile::Ring<typename Config::RowTiles, Config::kRowStages> others_keys_;
  int step_ = 0;
  bool due_;
};

}  // namespace anyattn::hopper

// dQ in the fused backward kernel: a fifth product, added up through memory.
//
// A step's dQ sums over both warpgroups' keys, so they exchange dS through shared memory, and each
// computes one half of dQ. They do so two steps late. By then the other's dS has arrived, so
// neither waits, and the ping-pong goes on.
#pragma once

#include "hopper/addition.cuh"
#include "hopper/backward/dq_writer.cuh"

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
  static constexpr bool kHalvesAreQueries = Config::kDividesQueries;
  static_assert(Config::kGroups == 2 && DsTile::kPanels * KeyTile::kPanels <= 2);

 public:
  using Addition = AccumAddition<Config::kDqFragments>;
  using Half = tile::Accumulator<Config::kDqColumns>;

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
    send_fenced(addition);
  }

  /// The same for a tile's last addition, after which the warp's own memory is free.
  ANYATTN_DEVICE void send_last(const Addition& addition) {
    ptx::expose_to_async_units();
    __syncwarp();
    send_fenced(addition);
    wait_for_writer();
  }

  ANYATTN_DEVICE void add(const Addition& addition, const Half& dq) const {
    wait_for_writer();
    addition.add(dq);
  }

  /// The steps whose dS has been sent.
  ANYATTN_DEVICE uint32_t steps() const { return written_.count(); }

  /// Waits for the oldest dS, if one has been sent. If none has, the product runs all the same and
  /// nothing is added: a branch around it would serialise the others.
  ANYATTN_DEVICE Addition prepare() {
    due_ = written_.count() != read_.count();
    if (due_) read_.wait();
    if (Config::kHasWriter) return {nullptr, 0, shared_.own[warp_].dq};
    const DqShare<Config> share(warp_, p_.problem);
    const typename Config::DqBlock block =
        Config::dq_block(p_, shared_.dq_blocks[step_], share.row);
    return {block.first + share.offset(), ptx::uniform(due_ ? share.count(block.queries) : 0),
            shared_.own[warp_].dq};
  }

  ANYATTN_DEVICE void start(Half& dq) const {
    const auto keys_of = [&](int owner) -> const auto& {
      return shared_.rows[owner][others_keys_.slot()].qk.panel(KeyTile::kPanels == 1 ? 0 : group());
    };
    tile::start_transposed_times(dq, read_.front().panel(kHalvesAreQueries ? group() : 0),
                                 keys_of(0), keys_of(1), group() * Config::kDqColumns);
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

  ANYATTN_DEVICE void send_fenced(const Addition& addition) const {
    if (!Config::kHasWriter) return addition.send_fenced();
    if (due_) DqHandOver::give(group());
  }

  /// Until it has read all that has been released.
  ANYATTN_DEVICE void wait_for_writer() const {
    if constexpr (Config::kHasWriter) shared_.writer.dq_read[group()].wait(read_.count() % 2 ^ 1);
  }

  const typename Config::Params& p_;
  typename Config::Shared& shared_;
  const int warp_;
  tile::Ring<DsTile, kLag> written_, read_;
  tile::Ring<typename Config::RowTiles, Config::kRowStages> others_keys_;
  int step_ = 0;
  bool due_;
};

}  // namespace anyattn::hopper

#include "cpu/tasks.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/scratch.h"
#include "cpu/thread_pool.h"

namespace anyattn::cpu {
namespace {

using core::Side;

/// With `indices`, each task of the key side reads every list, so there are only this many of them
/// for each thread and head.
constexpr int64_t kKeyTasksPerThread = 2;

/// The scores of one head, near enough.
double cost_of(const core::Problem& p, core::Batch at) {
  const core::Band band = p.sequence(Side::kQueries, at).band;
  double keys = band.seen_by_any(band.rows()).size();
  if (p.indices.present)
    keys = std::min(keys, static_cast<double>(p.lists.length) * p.lists.key_block.value());
  return band.rows().size() * keys;
}

Tile tile_of(const core::Launch& launch, Side side) {
  const core::Grid& grid = launch.of(side);
  if (side == Side::kQueries || !launch.problem.indices.present) return grid.tile;
  const auto share =
      core::ceil_div<int64_t>(launch.problem.keys, kKeyTasksPerThread * grid.workers);
  return {grid.tile.queries, std::max(grid.tile.keys, static_cast<int>(share))};
}

/// Whether a task may take more than about a tenth of a second. Few rows cost as much as a vector
/// of them, and a small head as much as its exponential.
bool is_long(const core::Problem& p, double rows, double columns) {
  return std::max(rows, 16.0) * columns * std::max(static_cast<double>(p.dim) + p.value_dim, 64.0) >
         2e9;
}

/// Chooses between the backward pass's two schedules. The fused one takes five products, but only
/// one thread for a head; the split one takes seven, in many tiles. They give the same bits.
class WholeHeads {
 public:
  explicit WholeHeads(const core::Launch& launch)
      : p_(launch.problem), threads_(launch.schedule.keys.workers) {
    possible_ =
        p_.dq.present && (p_.dk.present || p_.dv.present) && p_.sharers(Side::kKeys).product() == 1;
    if (!possible_) return;
    if (!p_.ragged()) total_ = cost_of(p_, {}) * static_cast<double>(p_.batch.product());
    for (int64_t i = 0; p_.ragged() && i < p_.batch.product(); ++i)
      total_ += cost_of(p_, p_.batch.at(i));
    total_ *= static_cast<double>(p_.kv_heads);
  }

  [[nodiscard]] bool operator()(core::Batch at) const {
    if (!possible_ || !p_.has(at)) return false;
    const double cost = cost_of(p_, at), share = total_ / threads_;
    return cost == 0 || 5 * cost * std::ceil(share / cost) <= 7 * share;
  }

 private:
  const core::Problem& p_;
  int threads_;
  bool possible_;
  double total_ = 0;
};

/// One side's tasks, by index. If all sequences are alike, the first stands for them all.
class TaskList {
 public:
  TaskList(const core::Launch& launch, Side side, const WholeHeads& whole)
      : p_(launch.problem), side_(side), tile_(tile_of(launch, side)), owners_(p_.owners(side)) {
    const int64_t listed =
        p_.ragged() ? owners_.product() : std::min<int64_t>(owners_.product(), 1);
    for (int64_t i = 0; i < listed; ++i) {
      const core::Batch at = owners_.at(i);
      Entry entry{.sequence = i, .cost = cost_of(p_, at), .whole = whole(at)};
      entry.rows = p_.token_range(side, at).size * (side == Side::kQueries ? p_.group_size() : 1);
      entry.tiles = core::ceil_div(entry.rows, tile_rows());
      if (entry.whole) entry.tiles = side == Side::kKeys ? 1 : 0;
      if (entry.tiles > 0) entries_.push_back(entry);
    }
    std::ranges::sort(entries_, std::greater{}, &Entry::cost);
    for (Entry& entry : entries_) {
      entry.first_task = count_;
      count_ += entry.tiles * p_.kv_heads * (p_.ragged() ? 1 : owners_.product());
    }
  }

  [[nodiscard]] int64_t count() const { return count_; }

  [[nodiscard]] bool are_long() const {
    const bool of_keys = side_ == Side::kKeys;
    const auto sources =
        static_cast<double>(of_keys ? p_.sharers(side_).product() * p_.group_size() : 1);
    return std::ranges::any_of(entries_, [&](const Entry& entry) {
      const core::Band band = p_.sequence(side_, owners_.at(entry.sequence)).band;
      const int64_t rows = entry.whole ? entry.rows : std::min(entry.rows, tile_rows());
      return is_long(p_, static_cast<double>(rows), sources * band.seen_by_any(band.rows()).size());
    });
  }

  [[nodiscard]] Task at(int64_t index) const {
    const Entry& entry = *(std::ranges::upper_bound(entries_, index, {}, &Entry::first_task) - 1);
    const int64_t head = (index - entry.first_task) / entry.tiles;
    int64_t tile = (index - entry.first_task) % entry.tiles;
    if (side_ == Side::kQueries)
      tile = entry.tiles - 1 - tile;  // under a causal mask, longest first
    const int64_t first = tile * tile_rows();
    // A sequence's heads share pages, and threads that first touch one together wait in turn.
    const int64_t alike = p_.ragged() ? 1 : owners_.product();
    return {p_,
            tile_,
            side_,
            owners_.at(entry.sequence + head % alike),
            head / alike,
            first,
            entry.whole ? entry.rows : std::min(first + tile_rows(), entry.rows),
            entry.whole};
  }

 private:
  struct Entry {
    int64_t sequence;
    double cost;
    bool whole;
    int64_t rows = 0, tiles = 0, first_task = 0;
  };

  [[nodiscard]] int64_t tile_rows() const {
    return side_ == Side::kQueries ? tile_.queries : tile_.keys;
  }

  const core::Problem& p_;
  Side side_;
  Tile tile_;
  core::Batch owners_;
  std::vector<Entry> entries_;
  int64_t count_ = 0;
};

}  // namespace

void run_tasks(const core::Launch& launch, void (*run)(const Task&)) {
  const core::Problem& p = launch.problem;
  const WholeHeads whole(launch);
  const auto run_side = [&](Side side) {
    const TaskList tasks(launch, side, whole);
    const auto task = [&](int64_t index) {
      run(tasks.at(index));
      trim_thread_scratch();
    };
    parallel_for(tasks.count(), launch.of(side).workers, launch.context, task, tasks.are_long());
  };
  if (p.dk.present || p.dv.present) run_side(Side::kKeys);
  if (p.pass != core::Pass::kBackward || p.dq.present) run_side(Side::kQueries);
}

void run_owned_tasks(const core::Launch& launch, const core::Operand& gradient,
                     void (*run)(const OwnedTask&)) {
  if (!gradient.present) return;
  const core::Extents own = launch.problem.extents_of(gradient);
  const Tile tile = launch.schedule.keys.tile;
  const auto down = core::ceil_div<int64_t>(own.token, tile.queries),
             across = core::ceil_div<int64_t>(own.column, tile.keys);
  const auto part = [](int64_t index, int64_t size, int64_t total) {
    return core::Span{static_cast<int32_t>(index * size),
                      static_cast<int32_t>(std::min((index + 1) * size, total))};
  };
  const core::Extents terms = launch.problem.terms_of(gradient);
  const bool are_long =
      is_long(launch.problem, static_cast<double>(std::max<int64_t>(terms.token, tile.queries)),
              static_cast<double>(terms.batch.product() * terms.head) *
                  static_cast<double>(std::max<int64_t>(terms.column, tile.keys)));
  parallel_for(
      own.batch.product() * own.head * down * across, launch.schedule.keys.workers, launch.context,
      [&](int64_t index) {
        const int64_t head = index / across / down;
        run({launch.problem, tile, own.batch.at(head / own.head), head % own.head,
             part(index / across % down, tile.queries, own.token),
             part(index % across, tile.keys, own.column)});
        trim_thread_scratch();
      },
      are_long);
}

}  // namespace anyattn::cpu

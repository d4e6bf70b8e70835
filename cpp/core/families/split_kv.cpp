#include "core/families/split_kv.h"

#include <algorithm>
#include <cmath>

#include "core/families/tiling.h"
#include "core/plan/workspace.h"
#include "core/problem/require.h"

namespace anyattn::core {
namespace {

/// Up to this many queries a sequence, a call counts as decoding.
constexpr int64_t kDecodingQueries = 16;
/// A tile of up to this many rows is made for decoding alone.
constexpr int64_t kDecodingRows = 16;
/// A tile's rows are counted in 32 bits.
constexpr int64_t kMostRows = int64_t{1} << 30;
/// For each CTA that runs at once: the splits that the device may choose, and the full tiles of
/// partial results that those may have. Segments cannot be made longer to fit.
constexpr int64_t kSplitsPerCta = 10, kPartialTilesPerCta = 3, kSegmentTilesPerCta = 8;
/// The combine kernel takes this many in one step.
constexpr int64_t kSplitsAtOnce = int64_t{32} * CombineShape::kSplitsInFlight;
/// So many waves of one sequence's tiles end together with no splits, longest first.
constexpr int64_t kWavesToBalance = 8;
/// The schedule and the combine take about as long as a tile does over this many keys.
constexpr double kOverheadKeys = 1024;
/// A worker reads this much of k and v in about the time that the device takes to schedule.
constexpr double kBriefBytes = 320 << 10;

bool is_hoppers(const Kernel& kernel) {
  return kernel.target == kHopper && kernel.ctas_per_sm == 0;
}

/// Hopper's kernel for wide heads. No dense kernel comes near it.
bool is_wide(const Kernel& kernel) {
  return is_hoppers(kernel) && kernel.max_dim > kWidestPlainHead;
}

bool has_wide_heads(const Problem& p) { return std::max(p.dim, p.value_dim) > kWidestPlainHead; }

int64_t key_bytes(const Problem& p, const Kernel& kernel) {
  const bool mla = kernel.traits_as<SplitKvTraits>().mla;
  return size_of(kernel.dtype_of(&Problem::k)) * (p.dim + (mla ? 0 : p.value_dim));
}

/// The rows of a KV head: a sequence's, or with a varlen q all of theirs.
int64_t packed_rows(const Problem& p) { return p.queries * p.group_size(); }

int64_t mean_rows(const Problem& p) { return mean_tokens(p, Side::kQueries) * p.group_size(); }

/// The most tiles that a KV head has.
int64_t packed_tiles(const Problem& p, const Kernel& kernel) {
  const int64_t owners = p.owners(Side::kQueries).product(), tile = kernel.tile.queries;
  return p.varlen(Side::kQueries) ? packed_rows(p) / tile + owners
                                  : owners * ceil_div(packed_rows(p), tile);
}

/// Whether the host knows that all tiles have about as many keys.
bool has_even_tiles(const Problem& p) {
  const bool one_length = !p.ragged() || p.owners(Side::kQueries).product() == 1;
  return one_length && (p.window == WindowBounds{} || p.queries <= kDecodingQueries);
}

bool is_decoding(const Problem& p) {
  if (!p.varlen(Side::kQueries)) return p.queries <= kDecodingQueries;
  // A batch that is varlen on both sides may have one long sequence among many tiny ones.
  return p.queries <= p.batch.inner * (p.varlen(Side::kKeys) ? 1 : kDecodingQueries);
}

/// Whether a call may be over in a few times what starting it takes.
bool is_short(const Problem& p, const Kernel& kernel, int64_t ctas, double times) {
  return typical_keys(p) * static_cast<double>(packed_tiles(p, kernel) * p.kv_heads) <=
         times * kOverheadKeys * static_cast<double>(ctas);
}

/// Whether no choice may depend on the number of queries, which other sequences or chunks set.
bool must_ignore_queries(const Problem& p) {
  return p.batch_invariant ||
         (p.num_splits > 0 && (p.varlen(Side::kQueries) || p.q_lengths.present));
}

/// These kernels read a mask or a bias score by score, and skip no block for a mask.
bool reads_scores(const Problem& p) { return p.mask.present || p.bias.present; }

/// Whether GQA packing and splits save more time than they cost, beside a dense kernel of the same
/// tile. In keys that a CTA goes through.
bool beats_dense(const Problem& p, const Kernel& kernel, const Device& device) {
  const auto ctas = static_cast<double>(device.processors * resident_ctas(device, kernel));
  const double keys = typical_keys(p),
               waves = static_cast<double>(tile_count(p, kernel, false)) / ctas;
  const double dense =
      keys * (4 * int64_t{p.queries} <= p.keys ? std::ceil(waves) : std::max(waves, 1.0));
  const auto packed = static_cast<double>(packed_tiles(p, kernel) * p.kv_heads);
  return (reads_scores(p) ? 2.5 : 1.1) * keys * packed / ctas + kOverheadKeys < dense;
}

/// Whether a dense kernel would read these pages as fast.
bool has_dense_pages(const Problem& p, const Kernel& kernel) {
  constexpr int32_t kShortestFastRun = 8;
  return kernel.target == kHopper && p.pages.size % kShortestFastRun == 0 &&
         p.k.dtype != DType::kFloat8;
}

/// Whether the dense family, which has more head sizes, would multiply much less padding.
bool pads_heads(const Problem& p, const Kernel& kernel) {
  return 4 * (p.dim + p.value_dim) <= 3 * (kernel.max_dim + kernel.max_value_dim);
}

/// For sequences with different numbers of queries, which the host cannot see.
bool pays_for_a_mix(const Problem& p, const Kernel& kernel, const Device& device) {
  // Keys that are as many as the queries, or few, are no cache.
  const bool on_cache =
      p.page_table.present ||
      (p.varlen(Side::kKeys) ? p.keys >= 2 * int64_t{p.queries} : p.keys >= kOverheadKeys);
  // Packed documents that fill a tile on average leave GQA packing little padding to save.
  const bool fills_tiles = mean_tokens(p, Side::kQueries) >= kernel.tile.queries;
  if (!on_cache && p.varlen(Side::kKeys) && fills_tiles && is_hoppers(kernel)) return false;
  const bool only_prefill = mean_rows(p) >= 8 * int64_t{kernel.tile.queries};
  return (on_cache && !reads_scores(p) && !(only_prefill && pads_heads(p, kernel))) ||
         beats_dense(p, kernel, device);
}

bool pays(const Problem& p, const Kernel& kernel, const Device& device) {
  const bool paged = p.page_table.present;
  if (is_wide(kernel)) return true;
  if (p.batch_invariant || p.draft_mask.present || p.num_splits > 1) return true;
  if (paged && p.k.dtype == DType::kFloat8) return true;  // no other widens pages as they stream
  const bool decoding = is_decoding(p) && !reads_scores(p) && !must_ignore_queries(p);
  // With nothing to pack or to split, Hopper's dense kernel goes from tile to tile sooner.
  const bool tiny = runs_on(kHopper, device) && p.num_splits == 0 && !paged &&
                    p.group_size() == 1 && p.keys <= kLeastKeysInSplit &&
                    p.k.dtype != DType::kFloat8 && !has_wide_heads(p);
  if (decoding && !tiny && p.q.dtype != DType::kFloat32) return true;
  const bool narrow = kernel.tile.queries <= kDecodingRows;
  if (paged && !narrow && !has_dense_pages(p, kernel) && !reads_scores(p)) return true;
  // Only what is the same for any batch may decide.
  if (p.num_splits == 1) return p.group_size() > 1 && (must_ignore_queries(p) || is_decoding(p));
  if (narrow) return mean_rows(p) <= kDecodingRows && beats_dense(p, kernel, device);
  const bool mixes =
      p.batch.product() > 1 && (p.varlen(Side::kQueries) || (paged && p.q_lengths.present));
  return mixes ? pays_for_a_mix(p, kernel, device) : beats_dense(p, kernel, device);
}

bool pages_are_vectorized(const Problem& p) {
  return !p.page_table.present || (p.k.is_vectorized(p.dim) && p.v.is_vectorized(p.value_dim));
}

bool has_whole_vectors(const Problem& p) {
  return std::gcd(p.dim, p.value_dim) * size_of(p.k.dtype) % kRowAlignment == 0;
}

/// Hopper's loader counts rows in 32 bits, in the largest unit that its steps have in common.
bool is_addressable(const Problem& p, const Operand& cache) {
  const int64_t page_step = p.page_table.present ? cache.strides.batch.inner : 0;
  const int64_t unit = row_unit(p, cache), reach = p.indices.present ? p.keys : kSegmentKeys;
  const int64_t tokens = p.page_table.present ? p.pages.size : reach;
  return unit * size_of(cache.dtype) <= UINT32_MAX &&
         (p.pages.count * page_step + tokens * cache.strides.token) / unit <= UINT32_MAX;
}

/// For a layout that only the portable kernels read.
Refusal refuse_layout(const Problem& p) {
  if (!is_addressable(p, p.k) || !is_addressable(p, p.v))
    return {"the cache's rows lie too far apart"};
  if (!pages_are_vectorized(p) || p.pages.count > INT32_MAX)
    return {"it takes under 2^31 pages, whose rows are whole, aligned {}-byte vectors",
            {kRowAlignment}};
  return {};
}

/// It starts sooner, and at a head size of 128 it streams as fast. In between, Hopper's gains by
/// keeping what TMA loads from evicting the rest of L2.
bool portable_is_faster(const Workload& workload, const Kernel& hoppers, const Device& device) {
  const Problem& p = workload.problem;
  if (must_ignore_queries(p) || reads_scores(p)) return false;
  const bool even = p.num_splits > 0 || has_even_tiles(p);
  if (even && packed_rows(p) <= kDecodingRows) return !is_wide(hoppers);
  const int64_t rows = workload.longest(Side::kQueries) * p.group_size(),
                dim = std::max(p.dim, p.value_dim);
  if (dim > 128 || p.k.dtype == DType::kFloat8 || p.num_splits > 0) return false;
  if (rows > kDecodingRows) {  // it reads the keys once for each of its tiles
    return rows <= 2 * kDecodingRows && even && is_decoding(p) && !p.varlen(Side::kQueries) &&
           is_short(p, hoppers, device.processors, 0.5);
  }
  if (is_short(p, hoppers, device.processors, 5) || typical_keys(p) <= kStartKeys) return true;
  const bool gathers = p.page_table.present && p.pages.size % kShortestTmaRun != 0;
  return dim > 64 && (gathers || !is_short(p, hoppers, device.processors, 20));
}

Refusal refuse(const Workload& workload, const Kernel& kernel, const Device& device) {
  if (const Refusal limit = refuse_packed(workload, kernel)) return limit;
  if (kernel.max_dim > kWidestPlainHead && !has_wide_heads(workload.problem))
    return {"it is for head sizes over {}", {kWidestPlainHead}};
  if (!pays(workload.problem, kernel, device)) return {"GQA packing and split-KV would not pay"};
  if (is_hoppers(kernel) && portable_is_faster(workload, kernel, device))
    return {"the portable decoding kernel is faster for so few rows"};
  return {};
}

/// Each tile reads all the keys. Varlen queries beyond one for each sequence may all be one's.
double cost(const Problem& p, const Kernel& kernel, const Device& device) {
  const int64_t spare_rows = (p.queries - p.batch.inner) * p.group_size();
  const bool may_prefill =
      p.varlen(Side::kQueries) && spare_rows > 2 * p.batch.inner + kDecodingRows;
  // One CTA with wide heads is nearly as fast as a pair, and has the same bits for the same keys.
  const bool many = is_wide(kernel) ? p.num_splits > 0 && must_ignore_queries(p)
                                    : must_ignore_queries(p) || may_prefill;
  const auto tiles = ceil_div<int64_t>(many ? kMostRows : mean_rows(p), kernel.tile.queries);
  // CTAs of one warp stream fastest, but take long over their first and last steps.
  const bool starts_slowly = kernel.ctas_per_sm > 4 && p.num_splits == 0 && !p.batch_invariant &&
                             is_short(p, kernel, device.processors, 2);
  return static_cast<double>(tiles * kernel.cluster) / kernel.speed * (starts_slowly ? 1.25 : 1);
}

/// The tiles of the longest sequence, for each KV head.
int64_t longest_tiles(const Workload& workload, const Kernel& kernel) {
  return ceil_div<int64_t>(workload.longest(Side::kQueries) * workload.problem.group_size(),
                           kernel.tile.queries);
}

/// Where the tiles' lengths differ or are unknown: equal splits that fill one wave, if they would
/// end sooner than a schedule that the device must first work out. Otherwise 0.
int64_t splits_in_one_wave(const Workload& workload, const Kernel& kernel, int64_t most,
                           int64_t enough, int64_t at_once) {
  const Problem& p = workload.problem;
  // Varlen tokens are then combined with no regard to their sequences.
  if (p.varlen(Side::kQueries) && p.sinks.strides.batch != Batch{}) return 0;
  const int64_t tiles = p.batch.product() * longest_tiles(workload, kernel) * p.kv_heads;
  const bool alike = p.batch.product() == 1 && 16 * int64_t{p.queries} <= p.keys;
  const int64_t places = alike ? enough : at_once;
  const int64_t splits = std::min({places / std::max<int64_t>(tiles, 1), most, kMostSplits});
  if (splits <= 1) return 0;
  const double bytes = typical_keys(p) * static_cast<double>(key_bytes(p, kernel));
  const bool brief = bytes <= kBriefBytes * static_cast<double>(splits);
  return brief || (alike && 16 * splits * tiles >= 15 * places) ? splits : 0;
}

/// The splits of each tile where the host can choose them, or else 0.
int64_t splits_on_host(const Workload& workload, const Kernel& kernel, const Device& device) {
  const Problem& p = workload.problem;
  if (p.num_splits > 0) return std::min(p.num_splits, kMostSplits);
  const auto most = static_cast<int64_t>(typical_keys(p) / kLeastKeysInSplit);
  if (p.batch_invariant) return p.keys <= kSegmentKeys / 2 ? 1 : 0;
  if (most <= 1) return 1;
  // The GPU can run `at_once` workers, and `enough` keep it busy.
  const int64_t at_once = resident_workers(device, kernel);
  const int64_t saturating =
      int64_t{device.processors} * kernel.traits_as<SplitKvTraits>().saturating_ctas;
  const int64_t enough = std::min(saturating, at_once), ctas = packed_tiles(p, kernel) * p.kv_heads;
  if (!has_even_tiles(p)) {
    if (!p.ragged() && ctas >= kWavesToBalance * at_once) return 1;
    return splits_in_one_wave(workload, kernel, most, enough, at_once);
  }
  const bool decodes = kernel.tile.queries <= kDecodingRows;
  int64_t wanted = enough / ctas;
  const auto underfills = [&] { return 8 * wanted * ctas < 7 * enough; };
  if (underfills() && (wanted + 1) * ctas <= at_once) ++wanted;
  // A second CTA hides the wait for the page table, if it has keys enough to pay for its start.
  if (decodes && p.page_table.present && 2 * wanted * ctas <= at_once && most >= 8 * wanted)
    wanted *= 2;
  // A CTA's second block is on its way during its first, and costs less than more splits to
  // combine.
  if (decodes && p.k.dtype != DType::kFloat8)
    wanted = std::min(wanted, std::max<int64_t>(most / 2, 8));
  if (wanted > kSplitsAtOnce && 7 * wanted <= 8 * kSplitsAtOnce) wanted = kSplitsAtOnce;
  // In several waves the last one matters, unless the memory is the limit.
  if (!decodes && underfills() && wanted < most) return 0;
  return clamp<int64_t>(std::min(wanted, most), 1, kMostSplits);
}

/// With a row to a warp it ends soonest. With four, many rows take a third of the instructions.
CombineShape combine_shape(const Problem& p, int64_t rows, int64_t partials) {
  constexpr int64_t kManyPartials = 8192;
  const bool many = rows >= 16 && partials > kManyPartials;
  // The lanes that share a row's splits set the order of its sums.
  const uint32_t most_bits = many || p.num_splits > 0 ? 3 : 5;
  return {.row_bits = many ? 4U : 2U, .most_bits = p.batch_invariant ? 0 : most_bits};
}

/// The rows of stream-K's units, or 0 where the lists would do better. It cannot weigh tiles that
/// are bound by memory against others, and only the tiles of one unit meet in L2.
int64_t stream_k_rows(const Workload& workload, const Kernel& kernel, int64_t ctas) {
  constexpr int64_t kMostSequences = 1024;  // that each CTA reads
  const Problem& p = workload.problem;
  const int64_t owners = p.owners(Side::kQueries).product(), tile = kernel.tile.queries;
  if (p.batch_invariant || p.num_splits > 0 || owners > kMostSequences + Problem::kGaps) return 0;
  // Offsets that overlap can give each sequence all the rows, and the line is counted in 32 bits.
  const double blocks = static_cast<double>(int64_t{p.keys} + kStartKeys) / kernel.tile.keys + 2;
  const auto fits = [&](int64_t rows, double fill) {
    const int64_t members = ceil_div(rows, tile) * p.kv_heads;
    return static_cast<double>(ctas - ctas % members) >= fill * static_cast<double>(ctas) &&
           static_cast<double>(owners * ceil_div(packed_rows(p), rows)) * blocks < 0x1p31;
  };

  const int64_t sequences = p.varlen(Side::kQueries) ? p.batch.inner : 1;
  const int64_t longest = workload.longest(Side::kQueries), rows = longest * p.group_size();
  // Many tiles balance with no splits, and the lists spare each CTA from reading their lengths.
  const int64_t most_each = is_wide(kernel) || rows > kDecodingRows ? 3 : 12;
  const int64_t most_tiles =
      !is_wide(kernel) && rows > 4 * kDecodingRows ? ctas / 2 : ctas * most_each;
  if (p.batch.product() * p.kv_heads > most_tiles) return 0;
  if (rows <= tile) return fits(rows, 0.7) ? rows : 0;
  const bool alike = !p.q_lengths.present && 8 * longest * sequences <= 9 * int64_t{p.queries};
  if (alike && 4 * longest <= p.keys && fits(rows, 0.9)) return round_up(rows, tile);
  return is_short(p, kernel, ctas, 3) && fits(tile, 0.7) ? tile : 0;
}

/// Returns the CTAs.
int64_t plan_stream_k(const Problem& p, const Kernel& kernel, int64_t ctas, int64_t rows,
                      SplitKvSchedule& own) {
  const int64_t members = ceil_div<int64_t>(rows, kernel.tile.queries) * p.kv_heads;
  const int64_t shares = ctas / members;
  own.combine = combine_shape(p, rows, 2 * shares * rows * p.kv_heads);
  // A part's rows lie in one unit.
  const int64_t parts = ceil_div(rows, int64_t{1} << own.combine.row_bits);
  own.stream_k = {.shares = static_cast<uint32_t>(shares),
                  .unit_rows = static_cast<uint32_t>(parts << own.combine.row_bits)};
  if (own.splits == 0) {
    own.combine_entries = shares * parts;
    own.partials = 2 * shares * own.stream_k.unit_rows * p.kv_heads;
  }
  return shares * members;
}

void check_partials(const Problem& p, int64_t partials) {
  require(partials <= INT32_MAX, "num_splits is ", p.num_splits, ", which makes ", partials,
          " partial results; the limit is 2^31 - 1. Use fewer.");
}

/// Returns the most tile indices that there may be.
int64_t plan_lists(const Problem& p, const Kernel& kernel, int64_t ctas, SplitKvSchedule& own) {
  const int64_t tiles = packed_tiles(p, kernel);
  const int64_t rows = p.each_query(1).batch.product() * p.queries * p.heads;
  int64_t entries = tiles * own.splits, partials = own.splits > 1 ? rows * own.splits : 0;
  if (own.splits == 0) {
    const auto most = clamp<int64_t>(p.keys / kernel.tile.keys + 1, 1, kMostSplits);
    const int64_t full_tiles =
        ctas * (p.batch_invariant ? kSegmentTilesPerCta : kPartialTilesPerCta);
    entries = std::min(tiles * most, tiles + ctas * kSplitsPerCta / p.kv_heads);
    partials = std::min(
        {rows * most, full_tiles * kernel.tile.queries, 2 * ctas * kSplitsPerCta * packed_rows(p)});
  }
  check_partials(p, partials);
  own.tile_entries = entries, own.partials = partials;
  if (partials > 0) {
    own.combine = combine_shape(p, packed_rows(p), partials);
    // A split of a few rows adds half a part at most.
    own.combine_entries = ((partials / p.kv_heads >> own.combine.row_bits) + entries) / 2;
  }
  return entries * p.kv_heads;
}

Schedule plan(const Workload& workload, const Kernel& kernel, const Device& device,
              Workspace& workspace) {
  const Problem& p = workload.problem;
  const int64_t ctas = resident_workers(device, kernel);
  const int64_t tiles = packed_tiles(p, kernel) * p.kv_heads;
  check_tile_count(tiles, kernel, Side::kQueries, device);

  // Each half of the L2 keeps its own copy of what its multiprocessors read.
  SplitKvSchedule own{
      .traits = kernel.traits_as<SplitKvTraits>(),
      .splits = static_cast<int32_t>(splits_on_host(workload, kernel, device)),
      .tiles_each = static_cast<int32_t>(longest_tiles(workload, kernel)),
      .cached_keys = static_cast<int32_t>(device.cache_bytes / 3 / key_bytes(p, kernel)),
      .processors = device.processors,
      .lists_units_early = is_hoppers(kernel),
      .is_memory_bound = workload.longest(Side::kQueries) * p.group_size() <= kernel.tile.queries};
  // Only the combine kernel would write a varlen batch's padding.
  const bool even = p.varlen(Side::kQueries)
                        ? own.splits > 1 && p.num_splits == 0
                        : own.splits > 0 && (!is_hoppers(kernel) || tiles * own.splits <= ctas);
  const int64_t unit_rows = even ? 0 : stream_k_rows(workload, kernel, ctas);
  const bool listed = !even && unit_rows == 0;
  int64_t indices = p.batch.product() * own.tiles_each * own.splits * p.kv_heads;
  if (even) {
    plan_even_splits(p, own);
  } else {
    indices =
        listed ? plan_lists(p, kernel, ctas, own) : plan_stream_k(p, kernel, ctas, unit_rows, own);
  }
  Grid grid = grid_for(indices, kernel, Side::kQueries, device);
  if (!even) grid.workers = grid.at_once, grid.dynamic = false;

  if (listed) {
    own.header = workspace.add<SplitHeader>(1);
    own.tile_list = workspace.add<SplitSequence>(own.tile_entries);
  }
  if (own.combine_entries > 0) {
    if (listed) own.combine_list = workspace.add<CombineEntry>(own.combine_entries);
    if (unit_rows > 0) own.split_units = workspace.add<SplitUnit>(own.stream_k.shares);
  }
  int64_t partials = own.partials;
  if (p.batch_invariant && own.splits == 0) partials += int64_t{grid.workers} * kernel.tile.queries;
  add_partials(p, kernel, partials, own, workspace);
  return {.queries = grid, .own = Opaque(own)};
}

}  // namespace

constinit const Family kSplitKv{
    .refuse = refuse, .cost = cost, .plan = plan, .check_addresses = check_cache_addresses};

Refusal refuse_packed(const Workload& workload, const Kernel& kernel) {
  const Problem& p = workload.problem;
  if (p.heads > kMostRows || packed_rows(p) > kMostRows)
    return {"it takes up to {} heads, and as many rows for each KV head", {kMostRows}};
  const bool mla = kernel.traits_as<SplitKvTraits>().mla;
  if ((mla || is_wide(kernel)) && !has_wide_heads(p))
    return {"it is for head sizes over {}", {kWidestPlainHead}};
  // In a later launch a view might part from k.
  if (mla && !p.has_v_dim && (!p.has_values_in_keys() || !workload.loops.empty()))
    return {"it needs v_dim, or a v that is a view of the start of k's rows"};
  if (!is_hoppers(kernel)) {
    // In another layout Hopper's kernel would take it, and give other bits.
    const bool hopper_takes_it = has_whole_vectors(p) && p.q.dtype != DType::kFloat32;
    return p.batch_invariant && hopper_takes_it ? refuse_layout(p) : Refusal{};
  }
  if (p.batch_invariant && !has_whole_vectors(p))
    return {"it could not read pages of these head sizes, and so give the same bits"};
  if (kernel.cluster > 1 && !suits_tma(p)) return {"a pair of CTAs shares only what TMA loads"};
  return refuse_layout(p);
}

void check_cache_addresses(const Problem& p, const Kernel& kernel) {
  require(!kernel.traits_as<SplitKvTraits>().mla || p.has_values_in_keys(),
          "v is not a view of k, as it was when planned. Plan again with these addresses.");
  require(!is_hoppers(kernel) || pages_are_vectorized(p), "k or v is not aligned to ",
          kRowAlignment, " bytes, as it was when planned. Plan again with these addresses.");
}

void plan_even_splits(const Problem& p, SplitKvSchedule& own) {
  if (own.splits == 1) return;
  const int64_t owners = p.each_query(1).batch.product(), rows = p.queries * packed_heads(p);
  const int64_t partials = owners * p.queries * p.heads * own.splits;
  check_partials(p, partials);
  own.partials = partials, own.combine = combine_shape(p, rows, partials);
  own.combine_entries = owners * own.combine.parts(rows, own.splits);
}

void add_partials(const Problem& p, const Kernel& kernel, int64_t count, SplitKvSchedule& own,
                  Workspace& workspace) {
  if (count == 0) return;
  own.partial_rows = workspace.add<PartialRow>(count);
  own.rounds_partials = is_hoppers(kernel) && !p.batch_invariant && size_of(p.out.dtype) == 2;
  own.partial_outs =
      workspace.add<std::byte>(count * own.partial_pitch(p) * size_of(own.partial_dtype(p)));
}

}  // namespace anyattn::core

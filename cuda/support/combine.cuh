// The kernel that combines the partial results of split-KV.
//
// core::CombineShape says how the work is cut. A lane has a few vectors, of 16 bytes, of one row.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "attention/partial_results.cuh"
#include "runtime/launch.cuh"
#include "support/kv_splits.h"

namespace anyattn::support {

namespace {

struct CombineLayout {
  int rows;  ///< Of a warp
  int vectors = rows;
  bool rounded = false;
  bool in_order = false;  ///< For `batch_invariant`

  [[nodiscard]] ANYATTN_INLINE constexpr int width() const { return rounded ? 8 : 4; }
  /// The columns that a warp covers if no lanes share splits.
  [[nodiscard]] ANYATTN_INLINE constexpr int panel() const {
    return isa::kLanes / rows * vectors * width();
  }
  /// The splits that a lane has the registers to read at once.
  [[nodiscard]] ANYATTN_INLINE constexpr int in_flight() const {
    return vectors * width() > 16 ? 2 : core::CombineShape::kSplitsInFlight;
  }
};

/// As many as leave a thread enough registers. AMD's compiler needs more.
ANYATTN_INLINE constexpr int combine_ctas_per_sm(int rows) {
  return (rows == 1 ? 6 : 4) * 32 / isa::kLanes;
}

using attention::Partial;

using core::CombineShape;

/// What a CTA does at a time: one part of one panel, for one KV head.
struct Job {
  uint32_t index;
  core::CombineEntry entry;  // with no splits after the last job
  core::TokenRange tokens;
  /// The even schedule combines varlen tokens as one sequence. Those outside this are padding, and
  /// have no partial results.
  core::Span covered{0, INT32_MAX};
};

struct Combining {
  core::Problem p;
  attention::PartialResults partials;
  CombineShape shape;
  const core::SplitHeader* header;
  const core::CombineEntry* list;
  const core::SplitUnit* units;
  uint32_t shares;
  uint32_t entries, splits;  // of the even schedule
  bool has_room;             // for the next call's CTAs to spread evenly beside its own
  bool waits_for_units;
  core::Divisor panels;
  uint32_t partials_each = p.queries * p.heads * splits;
  core::Divisor entries_each{shape.parts(p.queries * core::packed_heads(p), splits)};
  core::Divisor inner{p.owners(core::Side::kQueries).inner}, group{core::packed_heads(p)},
      kv_heads{p.heads / core::packed_heads(p)};
  /// The even schedule works its tiles out before it waits, and the next call may be another.
  bool admits_next = has_room && header == nullptr && units == nullptr;
  bool vectorized = p.out.is_vectorized(p.value_dim);

  ANYATTN_DEVICE core::Batch batch_of(uint32_t owner) const {
    return {owner / inner, owner % inner};
  }

  /// Each of a warp's lanes asks for one.
  ANYATTN_DEVICE Job job(uint32_t index) const {
    const uint32_t number = index / panels / kv_heads;
    if (units != nullptr) return job_in_units(index, number);
    if (number >= (header != nullptr ? header->combined : entries)) return {};
    if (header == nullptr && p.varlen(core::Side::kQueries)) {
      const auto gap = [&](int which) {
        return p.token_range(core::Side::kQueries, {0, p.batch.inner + which});
      };
      return {index, {0, number, splits, 0}, {0, p.queries}, {gap(0).size, gap(1).first}};
    }
    const uint32_t owner = number / entries_each;
    const core::CombineEntry entry =
        header != nullptr
            ? isa::in_global(list)[number]
            : core::CombineEntry{owner, number % entries_each, splits, owner * partials_each};
    return {index, entry, p.token_range(core::Side::kQueries, batch_of(entry.owner))};
  }

  /// Each lane counts the parts of a run of units, and then searches the lanes' sums.
  ANYATTN_DEVICE Job job_in_units(uint32_t index, uint32_t number) const {
    constexpr uint32_t kAtOnce = 5;
    const core::SplitUnit* all = isa::in_global(units);
    const uint32_t each = core::ceil_div<uint32_t>(shares, isa::kLanes);
    const uint32_t first = isa::lane_index() * each, end = min(first + each, shares);
    uint32_t mine = 0;
#pragma unroll 1
    for (uint32_t run = first; run < end; run += kAtOnce) {
#pragma unroll
      for (uint32_t i = 0; i < kAtOnce; ++i) mine += run + i < end ? all[run + i].parts : 0;
    }
    const uint32_t up_to = isa::sum_up_to_lane(mine);
    int lane = 0;
#pragma unroll
    for (int step = isa::kLanes / 2; step > 0; step /= 2)
      lane += isa::shuffle(up_to, lane + step - 1) <= number ? step : 0;
    const uint32_t total = isa::shuffle(up_to, isa::kLanes - 1);
    uint32_t part = number - isa::shuffle(up_to - mine, lane);
    if (number >= total) return {};
    const core::SplitUnit* unit = all + lane * each;
#pragma unroll 1
    for (; part >= unit->parts; ++unit) part -= unit->parts;
    Job found{index, unit->first, unit->tokens};
    found.entry.part += part;
    return found;
  }
};

/// A lane's vectors start at the columns first, first + step and so on.
struct Columns {
  int first, step;

  ANYATTN_DEVICE int operator[](int vector) const { return first + vector * step; }
};

/// Some columns of a partial result, as they were loaded.
template <CombineLayout kLayout>
struct Term {
  core::PartialRow row{-INFINITY, 0, 1, 1};
  uint32_t words[kLayout.vectors][4] = {};

  ANYATTN_DEVICE Partial partial() const { return {row.reference, row.sum}; }

  ANYATTN_DEVICE void read(const Combining& c, uint32_t index, Columns columns) {
    using Element = std::conditional_t<kLayout.rounded, uint16_t, float>;
    row = c.partials.row(index);
#pragma unroll
    for (int i = 0; i < kLayout.vectors; ++i) {
      if (columns[i] >= c.p.value_dim) continue;
      const uint4 x = *reinterpret_cast<const uint4*>(c.partials.out<Element>(index) + columns[i]);
      words[i][0] = x.x, words[i][1] = x.y, words[i][2] = x.z, words[i][3] = x.w;
    }
  }

  template <class T>
  ANYATTN_DEVICE float at(int vector, int n) const {
    if constexpr (std::is_same_v<T, float>) {
      return __builtin_bit_cast(float, words[vector][n]);
    } else {
      const float2 pair = isa::unpack<T>(words[vector][n / 2]);
      return n % 2 == 0 ? pair.x : pair.y;
    }
  }
};

/// The same, summed over some splits.
template <CombineLayout kLayout>
struct SplitSum {
  static constexpr int kVectors = kLayout.vectors, kWidth = kLayout.width();
  using Terms = Term<kLayout>[kLayout.in_flight()];

  core::PartialRow row{-INFINITY, 0, 1, 1};
  float out[kVectors][kWidth] = {};

  ANYATTN_DEVICE Partial partial() const { return {row.reference, row.sum}; }

  /// One by one, as a CTA does with the segments of `batch_invariant`.
  ANYATTN_DEVICE void fold(const Terms& terms) {
#pragma unroll
    for (const auto& later : terms) {
      learn_factors(later.row);
      const attention::Fold both(partial(), later.partial(), row.scale);
      row.reference = both.whole.reference, row.sum = both.whole.sum;
      transform([&](float x, int i, int n) { return both(x, later.template at<float>(i, n)); });
    }
  }

  /// All at once, which is a shorter chain of instructions. They hold T.
  template <class T>
  ANYATTN_DEVICE void add(const Terms& terms) {
    float top = row.reference;
#pragma unroll
    for (int t = 0; t < kLayout.in_flight(); ++t)
      learn_factors(terms[t].row), top = fmaxf(top, terms[t].row.reference);
    raise_to(top);
#pragma unroll
    for (int t = 0; t < kLayout.in_flight(); ++t) {
      const Term<kLayout>& term = terms[t];
      float factor = term.partial().factor_for(top, row.scale);
      row.sum = fmaf(term.row.sum, factor, row.sum);
      if (kLayout.rounded) factor *= term.row.sum;
      transform([&](float x, int i, int n) { return fmaf(term.template at<T>(i, n), factor, x); });
    }
  }

  ANYATTN_DEVICE void add_over(uint32_t lanes) {
    float top = row.reference;
#pragma unroll 1
    for (uint32_t step = 1; step < lanes; step *= 2) {
      const auto of = [&](float x) { return isa::shuffle_xor(x, step); };
      const core::PartialRow theirs{of(top), 0, of(row.scale), of(row.gain)};
      learn_factors(theirs), top = fmaxf(top, theirs.reference);
    }
    raise_to(top);
#pragma unroll 1
    for (uint32_t step = 1; step < lanes; step *= 2) {
      row.sum += isa::shuffle_xor(row.sum, step);
      transform([&](float x, int, int) { return x + isa::shuffle_xor(x, step); });
    }
  }

 private:
  /// A split that had no keys knows neither.
  ANYATTN_DEVICE void learn_factors(core::PartialRow other) {
    const bool knows = other.reference != -INFINITY;
    row.scale = knows ? other.scale : row.scale, row.gain = knows ? other.gain : row.gain;
  }

  ANYATTN_DEVICE void raise_to(float top) {
    const float factor = partial().factor_for(top, row.scale);
    row.reference = top, row.sum *= factor;
    transform([&](float x, int, int) { return x * factor; });
  }

  template <class Change>
  ANYATTN_DEVICE void transform(Change change) {
#pragma unroll
    for (int i = 0; i < kWidth * kVectors; ++i)
      out[i / kWidth][i % kWidth] = change(out[i / kWidth][i % kWidth], i / kWidth, i % kWidth);
  }
};

/// The `lanes` that share the splits all get it.
template <CombineLayout kLayout>
ANYATTN_DEVICE SplitSum<kLayout> sum_splits(const Combining& c, uint32_t first, uint32_t splits,
                                            Columns columns, uint32_t lanes, bool exist) {
  SplitSum<kLayout> sum;
#pragma unroll 1
  for (uint32_t split = 0; split < splits;) {
    typename SplitSum<kLayout>::Terms terms;
#pragma unroll
    for (auto& term : terms) {
      const uint32_t mine = split + (isa::lane_index() & lanes - 1);
      if (mine < splits && exist) term.read(c, first + mine, columns);
      split += lanes;
    }
    if constexpr (kLayout.in_order) {
      sum.fold(terms);
    } else if constexpr (kLayout.rounded) {
      c.p.out.dtype == core::DType::kBFloat16 ? sum.template add<bf16>(terms)
                                              : sum.template add<fp16>(terms);
    } else {
      sum.template add<float>(terms);
    }
  }
  if (!kLayout.in_order && lanes > 1) sum.add_over(lanes);
  return sum;
}

/// Where a row's results go.
struct Target {
  std::byte* out;
  float* lse;  // null unless this lane stores one
  core::Batch batch;
  int32_t head;

  Target() = default;
  ANYATTN_DEVICE Target(const core::Problem& p, const attention::PackedRows& row, Columns columns)
      : out(p.out.data + offset_of_row(p.out, row, 0) * size_of(p.out.dtype)),
        lse(p.lse.present && columns.first == 0
                ? reinterpret_cast<float*>(p.lse.data) + offset_of_row(p.lse, row, 0)
                : nullptr),
        batch(row.batch),
        head(row.head_of(0)) {
    isa::hide(out), isa::hide(lse);  // or they are worked out only when the sum has come
  }
};

template <class T, int kWidth>
struct alignas(kWidth * sizeof(T)) AlignedVector {
  T values[kWidth];
};

template <CombineLayout kLayout>
ANYATTN_DEVICE void store_sum(const Combining& c, const SplitSum<kLayout>& sum, const Target& to,
                              Columns columns) {
  const core::Problem& p = c.p;
  auto totals =
      attention::RowTotals::of(tile::in_each_row(sum.partial()), tile::in_each_row(sum.row.scale));
  if (p.sinks.present)
    totals.add_sink(tile::in_each_row(attention::real_of(p.sinks, p.sinks_for(to.batch), to.head)));
  if (to.lse != nullptr) *isa::in_global(to.lse) = totals.lse[0];
  const float factor = totals.inverse[0] * sum.row.gain;
  constexpr int kWidth = kLayout.width();
  attention::with_input_type(p.out.dtype, [&]<class T>(T) {
    if (kLayout.rounded && sizeof(T) != 2) return;
    using Vector = AlignedVector<T, kLayout.width()>;
    T* out = isa::in_global(reinterpret_cast<T*>(to.out));
#pragma unroll
    for (int i = 0; i < kLayout.vectors; ++i) {
      Vector vector;
#pragma unroll
      for (int n = 0; n < kWidth; ++n)  // a row that is padding may hold NaN
        vector.values[n] = sum.row.sum == 0 ? 0 : sum.out[i][n] * factor;
      if (c.vectorized) {
        if (columns[i] < p.value_dim) *reinterpret_cast<Vector*>(out + columns[i]) = vector;
        continue;
      }
#pragma unroll
      for (int n = 0; n < kWidth; ++n) {
        if (columns[i] + n < p.value_dim)
          out[(columns[i] + n) * p.out.strides.column] = vector.values[n];
      }
    }
  });
}

/// All that it can, it does before it waits for the partial results.
template <CombineLayout kLayout>
ANYATTN_DEVICE void combine_part(const Combining& c, const Job& job) {
  constexpr int kLanesInRow = isa::kLanes / kLayout.rows, kPanelColumns = kLayout.panel();
  const auto& [index, entry, tokens, covered] = job;
  const uint32_t bits = c.shape.lane_bits(entry.splits), lanes = 1 << bits;
  const int kv_head = index / c.panels % c.kv_heads, group = c.group.value();
  const int rows = tokens.size * group;
  const int own = (entry.part >> bits << c.shape.row_bits) + threadIdx.x / kLanesInRow;
  const int slice =
      index % c.panels * kPanelColumns + (entry.part & lanes - 1) * (kPanelColumns >> bits);
  const Columns columns{slice + (isa::lane_index() % kLanesInRow >> bits) * kLayout.width(),
                        kLayout.width() * kLanesInRow >> bits};
  if (isa::all_lanes(own >= rows) || slice >= c.p.value_dim) return;
  const uint32_t first =
      entry.partials + (min(own, rows - 1) * c.kv_heads.value() + kv_head) * entry.splits;
  const auto target = [&] {
    const int first_head = job.index / c.panels % c.kv_heads * group;
    return Target(c.p, {c.batch_of(job.entry.owner), job.tokens.first, first_head, c.group, own, 1},
                  columns);
  };
  constexpr bool kHasRegisters = kLayout.rows == 1;
  const Target early = kHasRegisters ? target() : Target();
  const bool exist = covered.contains(own / c.group);
  isa::await_earlier_kernels();
  const auto sum = sum_splits<kLayout>(c, first, entry.splits, columns, lanes, exist);
  if ((isa::lane_index() & lanes - 1) == 0 && own < tokens.size * group)
    store_sum(c, sum, kHasRegisters ? early : target(), columns);
}

/// A warp's lanes look its next jobs up all at once.
///
/// nvcc cannot write the host stub of a kernel whose template argument is a CombineLayout.
template <int kRows, int kVectors, bool kRounded, bool kInOrder>
__global__ void __launch_bounds__(CombineShape::kWarps* isa::kLanes, combine_ctas_per_sm(kRows))
    combine(const __grid_constant__ Combining c) {
  constexpr CombineLayout kLayout{kRows, kVectors, kRounded, kInOrder};
  using Jobs = Job[isa::kLanes];
  __shared__ uint4
      memory[CombineShape::kWarps * sizeof(Jobs) / sizeof(uint4)];  // with no constructor
  auto* jobs = reinterpret_cast<Jobs*>(memory);
  if (c.admits_next) isa::admit_next_kernel();
  isa::prefetch_argument(c);
  // The listed schedule was complete before the kernel ahead let this one start.
  if (c.waits_for_units) isa::await_earlier_kernels();
#pragma unroll 1
  for (uint32_t done = 0;; ++done) {
    Job* own = jobs[threadIdx.x / isa::kLanes];
    if (done % isa::kLanes == 0) {
      const Job mine = c.job(blockIdx.x + (done + isa::lane_index()) * gridDim.x);
      __syncwarp();
      own[isa::lane_index()] = mine;
      __syncwarp();
    }
    if (isa::uniform(own[done % isa::kLanes].entry.splits) == 0) break;
    combine_part<kLayout>(c, own[done % isa::kLanes]);
  }
  if (blockIdx.x == 0) isa::await_earlier_kernels();  // in case that no CTA has
}

template <CombineLayout kLayout>
void launch_combine(const core::Launch& launch, const core::SplitKvSchedule& own) {
  const Combining c{
      .p = launch.problem,
      .partials = attention::PartialResults(launch),
      .shape = own.combine,
      .header = launch.at(own.header),
      .list = launch.at(own.combine_list),
      .units = launch.at(own.split_units),
      .shares = own.stream_k.shares,
      .entries = own.combine_entries,
      .splits = static_cast<uint32_t>(own.splits),
      .has_room = launch.schedule.queries.workers <= 2 * own.processors,
      .waits_for_units = own.stream_k.shares > 0 && !own.lists_units_early,
      .panels = core::Divisor(core::ceil_div(launch.problem.value_dim, kLayout.panel()))};
  const int64_t count = int64_t{c.entries} * c.kv_heads.value() * c.panels.value();
  const int64_t most = int64_t{own.processors} * combine_ctas_per_sm(kLayout.rows);
  runtime::launch<combine<kLayout.rows, kLayout.vectors, kLayout.rounded, kLayout.in_order>>(
      {.device = launch.device,
       .stream = launch.context.stream,
       .ctas = static_cast<int>(std::min(count, most)),
       .threads = CombineShape::kWarps * isa::kLanes,
       .early = true},
      c);
}

}  // namespace

void combine_splits(const core::Launch& launch) {
  const auto own = launch.own<core::SplitKvSchedule>();
  if (own.combine_entries == 0) return;
  const bool one_row = 1U << own.combine.row_bits == CombineShape::kWarps;
#ifndef ANYATTN_WITH_HIP
  if (own.rounds_partials) {
    constexpr CombineLayout kNarrow{.rows = 4, .vectors = 2, .rounded = true};
    if (one_row) return launch_combine<CombineLayout{.rows = 1, .rounded = true}>(launch, own);
    // With `num_splits` the bits may not depend on the layout, nor so on the splits in flight.
    if (launch.problem.value_dim <= kNarrow.panel() || launch.problem.num_splits > 0)
      return launch_combine<kNarrow>(launch, own);
    return launch_combine<CombineLayout{.rows = 4, .rounded = true}>(launch, own);
  }
#endif
  if (launch.problem.batch_invariant) {
    return one_row ? launch_combine<CombineLayout{.rows = 1, .in_order = true}>(launch, own)
                   : launch_combine<CombineLayout{.rows = 4, .in_order = true}>(launch, own);
  }
  one_row ? launch_combine<CombineLayout{.rows = 1}>(launch, own)
          : launch_combine<CombineLayout{.rows = 4}>(launch, own);
}

}  // namespace anyattn::support

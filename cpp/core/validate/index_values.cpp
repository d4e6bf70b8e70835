#include "core/validate/index_values.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "core/problem/require.h"
#include "core/validate/key_lists.h"
#include "core/validate/tensor_rules.h"

namespace anyattn::core {
namespace {

/// Holds the host's copies of index arrays, where it cannot read them as they are.
class Fetcher {
 public:
  Fetcher(const BackendOps& ops, int device, const Context& context, Batch batch)
      : ops_(ops), device_(device), context_(context), batch_(batch) {}

  /// Points the operand at a copy of what it spans.
  void fetch(Operand& operand, int64_t tokens = 1, int64_t heads = 1, int64_t columns = 1) {
    if (ops_.read == nullptr || operand.data == nullptr) return;
    const Strides& s = operand.strides;
    int64_t below = 0, above = 0;
    for (const auto& [stride, size] : {std::pair{s.batch.outer, batch_.outer},
                                       {s.batch.inner, batch_.inner},
                                       {s.token, tokens},
                                       {s.head, heads},
                                       {s.column, columns}}) {
      const int64_t reach = stride * std::max<int64_t>(size - 1, 0);
      (reach < 0 ? below : above) += std::abs(reach) * size_of(operand.dtype);
    }
    std::vector<std::byte>& copy = copies_.emplace_back(below + above + size_of(operand.dtype));
    ops_.read(copy.data(), operand.data - below, copy.size(), device_, context_);
    operand.data = copy.data() + below;
  }

 private:
  const BackendOps& ops_;
  int device_;
  const Context& context_;
  Batch batch_;
  std::vector<std::vector<std::byte>> copies_;
};

void check_page(int64_t page, int64_t sequence, int64_t index, Pages pages) {
  require(page >= 0 && page < pages.count, "page_table has ", page, ", for sequence ", sequence,
          "'s page ", index, "; it must be from 0 to ", pages.count - 1, ".");
}

void check_pages_of(const Problem& p, int64_t sequence, Span keys) {
  if (keys.empty()) return;
  const int32_t last = p.page_table.strides.token == 0 ? keys.begin : keys.end - 1;
  for (int32_t index = keys.begin / p.pages.size; index <= last / p.pages.size; ++index)
    check_page(p.page_table.integer(p.batch.at(sequence), index, 0), sequence, index, p.pages);
}

/// Only the pages that a query sees need exist.
void check_pages(const Problem& p) {
  for (int64_t i = 0; p.page_table.present && i < p.batch.product(); ++i) {
    const Band band = p.sequence(Side::kQueries, p.batch.at(i)).band;
    check_pages_of(p, i, band.seen_by_any(band.rows()));
  }
}

/// That no entry repeats, and that the pages of the keys that are named and seen exist. The lists
/// of padding are not read.
void check_lists(const Problem& p) {
  const int64_t size = p.lists.query_block.value(), lists = p.heads / p.lists.heads.value();
  std::vector<bool> is_named;
  for (int64_t i = 0; i < p.batch.product(); ++i) {
    const Batch at = p.batch.at(i);
    const Sequence sequence = p.sequence(Side::kQueries, at);
    const Band& band = sequence.band;
    for (int64_t n = 0; n < ceil_div<int64_t>(band.rows().end, size) * lists; ++n) {
      const int64_t block = n / lists, list = n % lists;
      const auto walk = [&](auto visit) {
        for_each_entry(p, at, sequence.rows.first + block, list, band.columns(), visit);
      };
      const int64_t end = std::min<int64_t>((block + 1) * size, band.rows().end);
      const Span seen =
          band.seen_by_any({static_cast<int32_t>(block * size), static_cast<int32_t>(end)});
      walk([&](int32_t entry) {
        if (entry >= std::ssize(is_named)) is_named.resize(entry + 1);
        require(!is_named[entry], "indices has ", entry, " twice in list ", list, " of sequence ",
                i, "'s query block ", block,
                "; an entry may not repeat. Write -1 for an empty one.");
        is_named[entry] = true;
        if (p.page_table.present) check_pages_of(p, i, seen & keys_of_entry(p, entry));
      });
      walk([&](int32_t entry) { is_named[entry] = false; });
    }
  }
}

void check_offsets(const char* name, const Operand& offsets, int64_t sequences, int32_t tokens) {
  int64_t previous = 0;
  for (int64_t i = 0; offsets.present && i <= sequences; ++i) {
    const int64_t offset = offsets.integer({}, i, 0);
    require(offset >= previous && offset <= tokens, name, "[", i, "] is ", offset,
            "; it must be from ", previous, " to ", tokens,
            ". Offsets are running totals: they never fall, and end within the tokens.");
    previous = offset;
  }
}

void check_lengths(const char* name, const Operand& lengths, const Problem& p, Side side) {
  for (int64_t i = 0; lengths.present && i < p.batch.product(); ++i) {
    const Batch at = p.batch.at(i);
    const int64_t length = lengths.integer(at, 0, 0), room = p.token_range(side, at).size;
    require(length >= 0 && length <= room, name, " has ", length, ", for sequence ", i,
            "; it must be from 0 to that sequence's ", room, " tokens.");
  }
}

double real_of(const Operand& tensor, Batch at, int64_t head) {
  if (tensor.dtype == DType::kFloat64) return *tensor.row_of<const double>(at, 0, head);
  if (tensor.dtype == DType::kFloat32) return *tensor.row_of<const float>(at, 0, head);
  const uint32_t bits = *tensor.row_of<const uint16_t>(at, 0, head);
  if (tensor.dtype == DType::kBFloat16) return std::bit_cast<float>(bits << 16);
  // float16 is float32 with 3 fewer bits of exponent, which infinities and NaN must fill.
  const uint32_t unbounded = (bits & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
  return 0x1p112 * std::bit_cast<float>((bits & 0x8000) << 16 | (bits & 0x7fff) << 13 | unbounded);
}

/// Holds each element to `rule`, which is that of a descale given as a number.
void check_descales(const char* name, Operand descales, Fetcher& host, Batch batch, int64_t heads,
                    void (*rule)(const char*, const char*, double)) {
  if (descales.data == nullptr) return;
  host.fetch(descales, 1, heads);
  for (int64_t i = 0; i < batch.product() * heads; ++i)
    rule(name, " has ", real_of(descales, batch.at(i / heads), i % heads));
}

void check_dropout_offsets(const Problem& p) {
  for (int64_t i = 0; p.dropout_offsets.present && i < 4 * p.batch.product(); ++i) {
    const int64_t offset = p.dropout_offsets.integer(p.batch.at(i / 4), i % 4, 0);
    require(offset >= 0, "dropout_offset has ", offset,
            "; none of (batch, head, query, key) may be negative.");
  }
}

}  // namespace

bool has_values_to_check(const Problem& p) {
  return p.ragged() || p.has_descales() || p.dropout_offsets.present || p.indices.present;
}

void check_indices(Problem problem, const BackendOps& ops, int device, const Context& context) {
  Fetcher host(ops, device, context, problem.batch);
  for (Operand* offsets : {&problem.cu_seqlens_q, &problem.cu_seqlens_k})
    host.fetch(*offsets, problem.batch.inner + 1);
  for (Operand* each : {&problem.q_lengths, &problem.kv_lengths, &problem.kv_starts})
    host.fetch(*each);
  if (problem.page_table.present || problem.indices.present) host.fetch(problem.q_offsets);
  if (problem.page_table.present) host.fetch(problem.page_table, problem.keys / problem.pages.size);
  const KeyLists& lists = problem.lists;
  host.fetch(problem.indices, ceil_div<int64_t>(problem.queries, lists.query_block.value()),
             problem.heads / lists.heads.value(), lists.length);
  check_offsets("cu_seqlens_q", problem.cu_seqlens_q, problem.batch.inner, problem.queries);
  check_offsets("cu_seqlens_k", problem.cu_seqlens_k, problem.batch.inner, problem.keys);
  check_lengths("q_lengths", problem.q_lengths, problem, Side::kQueries);
  check_lengths("kv_lengths", problem.kv_lengths, problem, Side::kKeys);
  check_lengths("kv_starts", problem.kv_starts, problem, Side::kKeys);
  problem.indices.present ? check_lists(problem) : check_pages(problem);
  host.fetch(problem.dropout_offsets, 4);
  check_dropout_offsets(problem);
  for (const auto& [name, descales] : {std::pair{"q_descale", problem.q_descales},
                                       {"k_descale", problem.k_descales},
                                       {"v_descale", problem.v_descales}})
    check_descales(name, descales, host, problem.batch, problem.kv_heads, check_factor);
}

void check_indices(AppendProblem problem, const BackendOps& ops, int device,
                   const Context& context) {
  AppendProblem& a = problem;
  Fetcher host(ops, device, context, a.batch);
  host.fetch(a.starts);
  host.fetch(a.slots, a.tokens);
  host.fetch(a.page_table, a.capacity / a.pages.size);
  host.fetch(a.cu_seqlens, a.batch.inner + 1);
  check_offsets("cu_seqlens", a.cu_seqlens, a.batch.inner, a.tokens);
  check_descales("k_descale", a.k.descales, host, a.batch, a.heads, check_divisor);
  check_descales("v_descale", a.v.descales, host, a.batch, a.heads, check_divisor);
  for (int64_t i = 0; i < a.batch.product(); ++i) {
    const int64_t start = a.starts.integer(a.batch.at(i), 0, 0);
    require(start >= 0, "starts has ", start, ", for sequence ", i, "; it must not be negative.");
  }
  const Batch rows = a.extents(1).batch;
  for (int64_t i = 0; i < rows.product() * a.tokens; ++i) {
    const auto place = a.place_of(rows.at(i / a.tokens), static_cast<int32_t>(i % a.tokens));
    if (!place.placed) continue;
    const int64_t sequence = place.sequence.outer * a.batch.inner + place.sequence.inner;
    check_page(place.page, sequence, place.position / a.pages.size, a.pages);
    require(!a.cos.present || place.position < a.positions, "sequence ", sequence,
            " has a token at position ", place.position, ", but rotary has only ", a.positions,
            " positions.");
  }
}

}  // namespace anyattn::core

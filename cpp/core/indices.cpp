#include "core/indices.h"

#include <algorithm>
#include <vector>

#include "core/require.h"

namespace anyattn::core {
namespace {

/// Copies what the operand spans, and points it at the copy.
std::vector<std::byte> fetch(Operand& operand, const Problem& p, const Memory& memory, int device,
                             const Context& context) {
  if (operand.data == nullptr) return {};
  int64_t below = 0, above = 0;
  for (const int64_t reach : {operand.strides.batch.outer * std::max<int64_t>(p.batch.outer - 1, 0),
                              operand.strides.batch.inner * std::max<int64_t>(p.batch.inner - 1, 0),
                              operand.strides.token * p.batch.inner}) {
    (reach < 0 ? below : above) += std::abs(reach) * size_of(operand.dtype);
  }
  std::vector<std::byte> copy(below + above + size_of(operand.dtype));
  memory.read(copy.data(), operand.data - below, copy.size(), device, context);
  operand.data = copy.data() + below;
  return copy;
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
    const int64_t length = lengths.integer(at, 0, 0), room = p.room(side, at).size;
    require(length >= 0 && length <= room, name, " has ", length, ", for sequence ", i,
            "; it must be from 0 to that sequence's ", room, " tokens.");
  }
}

}  // namespace

void check_indices(Problem problem, const Memory& memory, int device, const Context& context) {
  std::vector<std::vector<std::byte>> copies;
  for (Operand* operand : {&problem.cu_seqlens_q, &problem.cu_seqlens_k, &problem.q_lengths,
                           &problem.kv_lengths, &problem.kv_starts}) {
    if (memory.read != nullptr) copies.push_back(fetch(*operand, problem, memory, device, context));
  }
  check_offsets("cu_seqlens_q", problem.cu_seqlens_q, problem.batch.inner, problem.queries);
  check_offsets("cu_seqlens_k", problem.cu_seqlens_k, problem.batch.inner, problem.keys);
  check_lengths("q_lengths", problem.q_lengths, problem, Side::kQueries);
  check_lengths("kv_lengths", problem.kv_lengths, problem, Side::kKeys);
  check_lengths("kv_starts", problem.kv_starts, problem, Side::kKeys);
}

}  // namespace anyattn::core

#include "core/validate/workload.h"

#include <algorithm>
#include <utility>

#include "core/validate/folding.h"

namespace anyattn::core {

void Workload::set_batch(std::vector<BatchAxis> axes) {
  const auto [outer, inner, others] = fold(std::move(axes), {});
  loops = others;
  problem.batch = {outer.size, inner.size};
  for (size_t i = 0; i < kOperands.size(); ++i) {
    (problem.*kOperands[i]).strides.batch = {outer.strides[i], inner.strides[i]};
  }
}

int64_t Workload::longest(Side side) const {
  const int64_t hint = side == Side::kQueries ? max_seqlen_q : max_seqlen_k;
  const int64_t tokens = side == Side::kQueries ? problem.queries : problem.keys;
  return problem.varlen(side) && hint * problem.batch.inner >= tokens ? hint : tokens;
}

int64_t Workload::launches() const {
  const bool writes = problem.pass == Pass::kForward
                          ? problem.out.present
                          : problem.dq.present || problem.dk.present || problem.dv.present ||
                                problem.dbias.present || problem.dsinks.present ||
                                problem.tout.present;
  int64_t count = writes ? 1 : 0;
  for (const BatchAxis& loop : loops) count *= loop.size;
  return count;
}

bool Workload::sums_across_launches(Member gradient) const {
  return std::ranges::any_of(
      loops, [&](const BatchAxis& loop) { return loop.strides[index_of(gradient)] == 0; });
}

Problem Workload::problem_of(int64_t launch) const {
  Problem shifted = problem;
  for (const BatchAxis& loop : loops) {
    for (size_t i = 0; i < kOperands.size(); ++i) {
      Operand& operand = shifted.*kOperands[i];
      if (operand.data == nullptr) continue;
      operand.data += launch % loop.size * loop.strides[i] * size_of(operand.dtype);
    }
    shifted.first_number += launch % loop.size * loop.strides[index_of(&Problem::numbering)];
    launch /= loop.size;
  }
  return shifted;
}

bool Workload::same_but_for_addresses(const Workload& other) const {
  Problem moved = problem;
  for (const Member operand : kOperands) (moved.*operand).data = (other.problem.*operand).data;
  return moved == other.problem && loops == other.loops && sm_margin == other.sm_margin &&
         device.device_type == other.device.device_type &&
         device.device_id == other.device.device_id;
}

}  // namespace anyattn::core

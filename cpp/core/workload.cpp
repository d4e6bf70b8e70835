#include "core/workload.h"

#include <algorithm>

namespace anyattn::core {
namespace {

/// Whether a step along `outer` is, for every operand, a walk along all of `inner`.
bool continues(const BatchAxis& outer, const BatchAxis& inner) {
  return std::ranges::equal(outer.strides, inner.strides,
                            [&](int64_t a, int64_t b) { return a == b * inner.size; });
}

bool merge_a_pair(std::vector<BatchAxis>& axes) {
  for (auto outer = axes.begin(); outer != axes.end(); ++outer) {
    for (auto inner = axes.begin(); inner != axes.end(); ++inner) {
      if (inner == outer || !continues(*outer, *inner)) continue;
      inner->size *= outer->size;
      axes.erase(outer);
      return true;
    }
  }
  return false;
}

Problem without_addresses(Problem problem) {
  for (const auto operand : kOperands) (problem.*operand).data = nullptr;
  return problem;
}

}  // namespace

void Workload::set_batch(std::vector<BatchAxis> axes) {
  std::erase_if(axes, [](const BatchAxis& axis) { return axis.size == 1; });
  // One empty axis says as much as many, and stays in the problem: a gradient that is broadcast
  // along it must still be written.
  const auto is_empty = [](const BatchAxis& axis) { return axis.size == 0; };
  const bool empty = std::erase_if(axes, is_empty) > 0;
  while (merge_a_pair(axes)) {
  }
  if (empty) axes.push_back({.size = 0});
  while (axes.size() > 2) {
    const auto shortest =
        std::min_element(axes.begin(), axes.end() - (empty ? 1 : 0),
                         [](const auto& a, const auto& b) { return a.size < b.size; });
    loops.push_back(*shortest);
    axes.erase(shortest);
  }
  const BatchAxis outer = axes.size() == 2 ? axes.front() : BatchAxis{};
  const BatchAxis inner = axes.empty() ? BatchAxis{} : axes.back();
  problem.batch = {outer.size, inner.size};
  for (size_t i = 0; i < kOperands.size(); ++i) {
    (problem.*kOperands[i]).strides.batch = {outer.strides[i], inner.strides[i]};
  }
}

int64_t Workload::launches() const {
  const bool writes = problem.pass == Pass::kForward
                          ? problem.out.present
                          : problem.dq.present || problem.dk.present || problem.dv.present ||
                                problem.dbias.present || problem.dsinks.present;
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
  return without_addresses(problem) == without_addresses(other.problem) && loops == other.loops &&
         device.device_type == other.device.device_type &&
         device.device_id == other.device.device_id;
}

}  // namespace anyattn::core

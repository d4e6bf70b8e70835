#include "cpu/memory.h"

#include <cstring>

#include "cpu/matrix.h"
#include "cpu/rows.h"
#include "cpu/scratch.h"

namespace anyattn::cpu {
namespace {

template <class Real>
void copy_as(const core::Copy& copy) {
  const core::Extents& extents = copy.extents;
  auto* row = reinterpret_cast<baseline::Vector<Real>*>(
      thread_scratch(baseline::vectors_for<Real>(extents.column) * baseline::kVectorBytes));
  for (int64_t sequence = 0; sequence < extents.batch.product(); ++sequence) {
    const core::Batch at = extents.batch.at(sequence);
    for (int64_t head = 0; head < extents.head; ++head) {
      for (int64_t token = 0; token < extents.token; ++token) {
        baseline::load_row<Real>(copy.from, copy.from.row(at, token, head), extents.column, row);
        baseline::store_row<Real>(copy.to, copy.to.row(at, token, head), extents.column, row);
      }
    }
  }
}

}  // namespace

void copy_rows(const core::Copy& copy, int /*device*/, const Context& /*context*/) {
  if (copy.from.dtype == core::DType::kFloat64) {
    copy_as<double>(copy);
  } else {
    copy_as<float>(copy);
  }
}

void zero(void* memory, size_t bytes, int /*device*/, const Context& /*context*/) {
  std::memset(memory, 0, bytes);
}

}  // namespace anyattn::cpu

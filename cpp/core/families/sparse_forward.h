// The forward pass with `indices` on a GPU. Its kernels are the split-KV family's, with another
// tile scheduler (attention/sparse_scheduler.cuh), and it shares that family's SplitKvSchedule.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/families/split_kv.h"

namespace anyattn::core {

extern const Family kSparseForward;

/// A tile's rows share a list and a KV head.
struct SparseTiles {
  int64_t in_block;     ///< Of queries, for each `packed_heads`
  int64_t in_sequence;  ///< Likewise. A varlen q counts as one.
  int64_t all;

  SparseTiles(const Problem& p, int64_t rows) {
    const int64_t heads = packed_heads(p), block = p.lists.query_block.value();
    in_block = ceil_div(block * heads, rows);
    in_sequence = p.queries / block * in_block + ceil_div(p.queries % block * heads, rows);
    all = p.each_query(1).batch.product() * (p.heads / heads) * in_sequence;
  }
};

/// The limits of any kernel that has this family's tile scheduler.
Refusal refuse_sparse(const Workload& workload, const Kernel& kernel);

/// Makes a split-KV kernel's row one of this family.
constexpr Kernel as_sparse(Kernel row) {
  row.family = &kSparseForward;
  row.offers |= kIndices, row.needs |= kIndices;
  return row;
}

}  // namespace anyattn::core

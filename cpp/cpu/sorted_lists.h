// Sorting a list of `indices`. It is the same for every instruction set.
#pragma once

#include <cstdint>

#include "core/problem/problem.h"

namespace anyattn::cpu {

/// Writes the entries that name any of `keys`, in rising order, and returns their number. `token`
/// and `list` are the list's place in `Problem::indices`.
int32_t sort_list(const core::Problem& p, core::Batch at, int64_t token, int64_t list,
                  core::Span keys, int32_t* entries);

/// How many of those entries are less than `entry`.
int32_t entries_before(const int32_t* entries, int32_t count, int32_t entry);

}  // namespace anyattn::cpu

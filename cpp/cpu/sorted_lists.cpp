#include "cpu/sorted_lists.h"

#include <algorithm>

#include "core/validate/key_lists.h"

namespace anyattn::cpu {

int32_t sort_list(const core::Problem& p, core::Batch at, int64_t token, int64_t list,
                  core::Span keys, int32_t* entries) {
  int32_t count = 0;
  core::for_each_entry(p, at, token, list, keys, [&](int32_t entry) { entries[count++] = entry; });
  std::sort(entries, entries + count);
  return count;
}

int32_t entries_before(const int32_t* entries, int32_t count, int32_t entry) {
  return static_cast<int32_t>(std::lower_bound(entries, entries + count, entry) - entries);
}

}  // namespace anyattn::cpu

// Cutting a tile into runs: the rows that share a list of `indices`.
#pragma once

#include <cstdint>

#include "cpu/head.h"

namespace anyattn::cpu::ANYATTN_ISA {

template <class Real>
class Runs {
 public:
  Runs(const core::Problem& problem, Arena& arena)
      : p_(problem),
        entries_(reinterpret_cast<int32_t*>(
            arena.matrix<Real>(1, vectors_for<int32_t>(problem.lists.length)).data)) {}

  /// Calls visit(head, first, end) for each run among some rows that are not padding. That head
  /// has the part of the run's list that lies in `keys`, and may number its rows anew. Without
  /// `indices` the rows are one run.
  template <class Visit>
  ANYATTN_INLINE void for_each(const Head<Real>& whole, int64_t first, int64_t end, core::Span keys,
                               Visit visit) const {
    const bool has_lists = p_.indices.present;
    const int64_t group = whole.first_row_of(1);
    const int64_t heads_apart = has_lists && p_.lists.heads.value() == 1 ? group : 1;
    for (int64_t i = 0; i < heads_apart; ++i) {
      Head<Real> head =
          heads_apart == 1 ? whole : Head<Real>::alone(p_, whole.batch(), whole.head_of(i));
      const auto own_rows_before = [&](int64_t row) {
        return (row + heads_apart - 1 - i) / heads_apart;
      };
      const int64_t own_end = own_rows_before(end);
      for (int64_t row = own_rows_before(first); row < own_end && !is_abandoned();) {
        const int64_t next =
            has_lists ? lesser(head.take_list(row, keys, entries_), own_end) : own_end;
        visit(head, row, next);
        row = next;
      }
    }
  }

 private:
  const core::Problem& p_;
  int32_t* entries_;
};

}  // namespace anyattn::cpu::ANYATTN_ISA

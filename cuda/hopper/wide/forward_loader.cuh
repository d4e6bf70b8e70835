// The loader warpgroup of the forward kernel for wide heads. Each of its warps has a job:
//
//                     0              1          2                  3
//   MLA, by TMA       all of K       schedule
//   MLA, gathered     24 rows        schedule   24 rows            16 rows
//   MLA, float8       first halves   schedule   second halves      tails
//   otherwise         all of K       schedule   V's first halves   V's second halves
#pragma once

#include "hopper/split_kv/blocks.cuh"
#include "hopper/wide/forward_config.cuh"

namespace anyattn::hopper {

/// The scorer loads a work's Q itself, and should find it in L2.
template <class Config>
ANYATTN_DEVICE void prefetch_queries(const core::Problem& p, const typename Config::Work& work) {
  using T = typename Config::T;
  constexpr int kLine = 128 / sizeof(T);
  if (Config::blocks_of(work) == 0) return;
#pragma unroll 1
  for (int row = 0; row < Config::kRows; row += ptx::kLanes) {
    const T* from = reinterpret_cast<const T*>(p.q.data) +
                    offset_of_row(p.q, work.packed,
                                  work.live(WideWorker::first_row() + row + ptx::lane_index()));
#pragma unroll 1
    for (int column = 0; column < p.dim; column += kLine) ptx::prefetch_into_l2(from + column);
  }
}

enum class Loading { kTma, kGathering, kWidening };

template <class Config, Loading kLoading>
ANYATTN_DEVICE void load_parts(const typename Config::Params& p, typename Config::Shared& shared,
                               int warp) {
  constexpr bool kMla = Config::kMla, kTma = kLoading == Loading::kTma;
  constexpr int kHalf = Config::kHalf;
  const core::Problem& problem = p.problem;
  const auto each_block = [&](bool requests, auto load) {
    load_blocks_by<Config, kTma>(p, shared, requests, load);
  };
  const auto push = [&](const auto& block, auto& ring, bool of_keys, int column) {
    const core::Operand& tensor = of_keys ? problem.k : problem.v;
    const Cache& cache = of_keys ? p.k : p.v;
    if constexpr (kLoading == Loading::kWidening) {
      block.push_widened(ring, tensor, cache, column);
    } else {
      block.push(ring, tensor, cache, column);
    }
  };
  const auto prefetch_next = [&](const auto& block, bool of_keys) {
    if constexpr (kLoading == Loading::kWidening)
      block.next().prefetch(of_keys ? problem.k : problem.v, of_keys ? p.k : p.v);
  };

  tile::Ring keys(shared.keys, shared.key_barriers);
  tile::Ring tails(shared.tail, shared.tail_barriers);
  const int half = kMla || warp == 3 ? 1 : 0, ring = kMla ? 0 : half;
  tile::Ring values(shared.values[ring], shared.value_barriers[ring]);
  if constexpr (kMla && kTma) {
    if (warp != 0) return Config::for_each_work(shared, [](const auto&) {});
    each_block(true, [&](const auto& block) {
      if (p.loads_whole_rows && p.has_tail) tails.claim();
      if (p.loads_whole_rows && p.two_key_halves) values.claim();
      push(block, keys, true, 0);
      if (p.two_key_halves) push(block, values, true, kHalf);
      if (p.has_tail) push(block, tails, true, p.tail_column);
    });
  } else if constexpr (kMla && kLoading == Loading::kGathering) {
    each_block(warp == 0, [&](const auto& block) {
      const auto rows =
          block.template share<Config::kLoaderWarps>(max(warp - 1, 0), problem.k, p.k);
      rows.push(keys, 0);
      if (p.two_key_halves) rows.push(values, kHalf);
      if (p.has_tail) rows.push(tails, p.tail_column);
    });
  } else if (warp == 0) {
    each_block(true, [&](const auto& block) {
#pragma unroll 1
      for (int column = 0; column < (kMla ? kHalf : p.tail_column); column += kHalf)
        push(block, keys, true, column);
      if (!kMla && p.has_tail) push(block, tails, true, p.tail_column);
    });
  } else if (kMla && warp == 3) {
    each_block(false, [&](const auto& block) {
      if (p.has_tail) push(block, tails, true, p.tail_column), prefetch_next(block, true);
    });
  } else {
    each_block(false, [&](const auto& block) {
      if (half == 0 || p.two_value_halves) push(block, values, kMla, half * kHalf);
      if (!kMla) prefetch_next(block, half == 1);
    });
  }
}

template <class Element, bool kValuesInKeys, class Base>
ANYATTN_DEVICE void WideForward<Element, kValuesInKeys, Base>::produce(const Params& p,
                                                                       Shared& shared, int warp) {
  if (warp == 1) {
    Base::template schedule_works<true>(
        p, shared, [&](const Work& work) { prefetch_queries<WideForward>(p.problem, work); });
  } else if (p.run != 0) {
    if (warp == 0 && ptx::elect_one()) ptx::prefetch(p.k.mapped.map), ptx::prefetch(p.v.mapped.map);
    __syncwarp();
    load_parts<WideForward, Loading::kTma>(p, shared, warp);
  } else {
    widens(p.problem) ? load_parts<WideForward, Loading::kWidening>(p, shared, warp)
                      : load_parts<WideForward, Loading::kGathering>(p, shared, warp);
    ptx::wait_for_copies();
  }
}

}  // namespace anyattn::hopper

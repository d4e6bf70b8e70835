// The loader warpgroup of the split-KV kernel. Each of its warps has a job:
//
//             0              1                   2          3
//   16 bits   load K         schedule            load V     load Q
//   float8    load K and V   schedule, load Q    widen K    widen V
#pragma once

#include <cstdint>

#include "hopper/split_kv/blocks.cuh"
#include "hopper/split_kv/config.cuh"

namespace anyattn::hopper {

/// A lane takes a row, so that the swizzles spread a warp's accesses over the banks.
template <class Wide, class Narrow>
ANYATTN_DEVICE void widen_tile(Wide& to, const Narrow& from) {
  constexpr int kAhead = 3, kVector = 16, kDown = Wide::kRows / ptx::kLanes,
                kSteps = kDown * Wide::kColumns / kVector;
  // Shuffled, or each step's addresses are worked out before the first block, and spilled.
  const int lane = ptx::shuffle_xor(ptx::lane_index(), 0);
  const auto source = from.cursor(lane, 0);
  const auto target = to.cursor(lane, 0);
  uint4 ahead[kAhead];
#pragma unroll
  for (int step = -kAhead; step < kSteps; ++step) {
    const int next = step + kAhead, row = step % kDown * ptx::kLanes,
              column = step / kDown * kVector;
    uint4& vector = ahead[next % kAhead];
    if (step >= 0) {
      ptx::store_vector(target.at(row, column), isa::widen_eight<fp16>(vector.x, vector.y));
      ptx::store_vector(target.at(row, column + kVector / 2),
                        isa::widen_eight<fp16>(vector.z, vector.w));
    }
    if (next < kSteps)
      vector = ptx::load_vector(source.at(next % kDown * ptx::kLanes, next / kDown * kVector));
  }
}

template <class Config, class Wide, class Narrow>
ANYATTN_DEVICE void widen_blocks(typename Config::Shared& shared, Wide wide, Narrow narrow) {
  Config::for_each_work(shared, [&](const typename Config::Work& work) {
#pragma unroll 1
    for (int blocks = Config::blocks_of(work); blocks > 0; --blocks) {
      const auto& from = narrow.wait();
      widen_tile(wide.claim(), from);
      ptx::expose_to_async_units();
      __syncwarp();
      wide.publish();
      narrow.release();
    }
  });
}

/// Only the warpgroups that have rows get any. `counts` has two bits for each one's ring.
template <class Config>
ANYATTN_DEVICE void load_queries(const typename Config::Params& p, typename Config::Shared& shared,
                                 const typename Config::Work& work, uint32_t& counts) {
  static_assert(Config::kQStages <= 2);
  if (Config::blocks_of(work) == 0) return;
#pragma unroll 1
  for (int first = 0; first < ptx::uniform(work.live_rows); first += tile::kGroupRows) {
    const int group = ptx::uniform(work.first_group) + first / tile::kGroupRows;
    tile::Ring queries(shared.q[group], shared.q_barriers[group], counts >> 2 * group);
    queries.push_copies([&](typename Config::QTile& to) {
#pragma unroll 1
      for (int row = 0; row < tile::kGroupRows; row += ptx::kLanes) {
        const int64_t offset =
            offset_of_row(p.problem.q, work.packed, work.live(first + row + ptx::lane_index()));
        copy_rows<typename Config::T>(to, row, p.problem.q.data, offset, sizeof(typename Config::T),
                                      Span{0, work.live_rows - first}, p.problem.dim);
      }
    });
    counts = (counts & ~(3 << 2 * group)) | queries.count() % 4 << 2 * group;
  }
}

template <class Cached, SplitKvShape kShape, class Base>
ANYATTN_DEVICE void SplitKv<Cached, kShape, Base>::produce(const Params& p, Shared& shared,
                                                           int warp) {
  const core::Problem& problem = p.problem;
  tile::Ring keys(shared.k, shared.k_barriers);
  tile::Ring values(shared.v, shared.v_barriers);
  if (warp == 0 && p.run != 0 && ptx::elect_one())
    ptx::prefetch(p.k.mapped.map), ptx::prefetch(p.v.mapped.map);
  __syncwarp();
  if (warp == 1) {
    uint32_t counts = 0;
    Base::template schedule_works<kFloat8>(p, shared, [&](const auto& work) {
      if (kFloat8) load_queries<SplitKv>(p, shared, work, counts);
    });
  } else if constexpr (kFloat8) {
    tile::Ring narrow_keys(shared.narrow_k, shared.narrow_k_barriers);
    tile::Ring narrow_values(shared.narrow_v, shared.narrow_v_barriers);
    if (warp == 2) widen_blocks<SplitKv>(shared, keys, narrow_keys);
    if (warp == 3) widen_blocks<SplitKv>(shared, values, narrow_values);
    if (warp != 0) return;
    load_blocks<SplitKv>(p, shared, true, [&](const auto& block) {
      tile::Ring in_step(shared.narrow_v, shared.narrow_v_barriers, narrow_keys.count());
      block.push(narrow_keys, problem.k, p.k);
      block.push(in_step, problem.v, p.v);
    });
  } else if (warp == 0) {
    load_blocks<SplitKv>(p, shared, true, [&](const auto& block) {
      block.throttle(keys), block.push(keys, problem.k, p.k);
    });
  } else if (warp == 2) {
    load_blocks<SplitKv>(p, shared, false, [&](const auto& block) {
      block.throttle(values), block.push(values, problem.v, p.v);
    });
  } else {
    uint32_t counts = 0;
    Base::for_each_work(shared,
                        [&](const auto& work) { load_queries<SplitKv>(p, shared, work, counts); });
  }
  ptx::wait_for_copies();
}

}  // namespace anyattn::hopper

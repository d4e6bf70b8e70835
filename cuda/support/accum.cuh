// The kernels behind support/accum.h. Only support/kernels.cu includes this.
#pragma once

#include <array>

#include "attention/accum.cuh"
#include "attention/real.cuh"
#include "runtime/memory.h"
#include "support/accum.h"
#include "support/chunks.cuh"

namespace anyattn::support {
namespace {

using attention::AccumFragment;
using attention::AccumOrder;
constexpr int kQuads = AccumFragment::kLanes / 4;

/// The tokens that some rows of the sums stand for, and whether anything was written there.
struct Source {
  int64_t first, end;
  bool written = true;
};

struct SameRows {
  int64_t tokens;

  __device__ Source operator()(const Chunk&, int64_t row) const { return {row, tokens}; }
};

/// See Problem::first_accum_row and Problem::dq_states.
struct DqRows {
  core::Problem p;
  uint32_t block;

  __device__ Source operator()(const Chunk& at, uint32_t row) const {
    int sequence = -1;
    for (int after = p.spaces_dq_accum() ? p.batch.inner + 1 : 0; after - sequence > 1;) {
      const int middle = sequence + (after - sequence) / 2;
      (p.first_accum_row(middle, start_of(middle)) <= row ? sequence : after) = middle;
    }
    const uint32_t first = start_of(sequence), within = row - p.first_accum_row(sequence, first);
    const uint32_t of_block = (row - (within & (block - 1))) / AccumFragment::kRows;
    return {
        int64_t{first} + within, p.spaces_dq_accum() ? start_of(sequence + 1) : p.queries,
        !p.dq_states.present || *p.dq_states.row_of<uint32_t>(at.batch, of_block, at.head) != 0};
  }

  __device__ uint32_t start_of(int sequence) const {
    if (sequence < 0) return 0;
    if (sequence > p.batch.inner) return p.queries;
    return core::clamp<int64_t>(p.cu_seqlens_q.integer({}, sequence, 0), 0, p.queries);
  }
};

/// A thread takes what one quad added to a fragment: a chunk of each of two rows. So a Chunk's
/// token counts fragments here, and its column runs over the quads of one fragment after another.
template <class T, class SourceOf>
struct ScaleAndRound {
  core::Operand sums, result;
  SourceOf source_of;
  int64_t columns;
  int64_t parts;  // adjacent heads of the sums that make one of the result
  float scale;
  AccumOrder order;
  bool dense = result.fits_tensor_map(columns);

  __device__ void operator()(const Chunk& at) const {
    const int quad = at.column / kChunk % kQuads, fragment = at.column / kChunk / kQuads;
    const int64_t row = at.token * AccumFragment::kRows;
    float upper[kChunk] = {}, lower[kChunk] = {};
#pragma unroll 1
    for (int64_t head = at.head * parts; head < (at.head + 1) * parts; ++head) {
      const float4* from = attention::first_fragment(sums, at.batch, row, head)[fragment].lanes;
      const std::array<float4, 4> lanes = read_quad(from, quad);
#pragma unroll
      for (int lane = 0; lane < 4; ++lane) {
        const float4 x = lanes[lane];
        upper[2 * lane] += x.x, upper[2 * lane + 1] += x.y;
        lower[2 * lane] += x.z, lower[2 * lane + 1] += x.w;
      }
    }
    const Source source = source_of(at, row);
    store(upper, {at.batch, source.first + quad, at.head, fragment * kChunk}, source);
    store(lower, {at.batch, source.first + quad + kQuads, at.head, fragment * kChunk}, source);
  }

  __device__ std::array<float4, 4> read_quad(const float4* fragment, int quad) const {
    const bool by_lane = order == AccumOrder::kByLane;
    const int step = by_lane ? 1 : kQuads;
    fragment += by_lane ? 4 * quad : quad;
    const float4 a = fragment[0], b = fragment[step], c = fragment[2 * step],
                 d = fragment[3 * step];
    if (by_lane) return {a, b, c, d};
    return {
        {{a.x, b.x, c.x, d.x}, {a.y, b.y, c.y, d.y}, {a.z, b.z, c.z, d.z}, {a.w, b.w, c.w, d.w}}};
  }

  __device__ void store(const float (&values)[kChunk], const Chunk& at,
                        const Source& source) const {
    float scaled[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) scaled[i] = source.written ? scale * values[i] : 0;
    if (at.token < source.end) store_chunk<T>(scaled, result, at, columns, dense);
  }
};

/// `extents` are the result's, but with as many tokens as the sums have rows.
template <class T, class SourceOf>
void scale_and_round(const ScaleAndRound<T, SourceOf>& body, const core::Extents& extents,
                     const core::Launch& launch) {
  core::Extents quads = core::Problem::in_whole_fragments(extents);
  quads.token /= AccumFragment::kRows, quads.column *= kQuads;
  for_each_chunk(quads, launch.device, launch.context, body);
}

}  // namespace

void clear_dq_accum(const core::Launch& launch) {
  const core::Problem& p = launch.problem;
  const core::Extents extents = p.dq_accum_extents();
  const int64_t floats = extents.batch.product() * extents.token * extents.head * extents.column;
  if (!p.dq_states.present)
    runtime::zero(p.dq_accum.data, floats * sizeof(float), launch.device, launch.context);
}

void finish_dq(const core::Launch& launch, AccumOrder order) {
  const core::Problem& p = launch.problem;
  const DqRows rows{p, static_cast<uint32_t>(launch.schedule.keys.tile.queries)};
  attention::with_half_type(p.dq.dtype, [&]<class T>(T) {
    scale_and_round<T, DqRows>(
        {p.dq_accum, p.dq, rows, p.dim, 1, attention::narrowed(p.scale), order},
        p.dq_accum_extents(), launch);
  });
}

void finish_dbias(const core::Launch& launch, int64_t parts, AccumOrder order) {
  const core::Problem& p = launch.problem;
  const core::Extents own = p.extents_of(p.dbias);
  attention::with_type(p.dbias.dtype, [&]<class T>(T) {
    scale_and_round<T, SameRows>({p.dbias_accum, p.dbias, {own.token}, own.column, parts, 1, order},
                                 own, launch);
  });
}

}  // namespace anyattn::support

#include "attention/real.cuh"
#include "attention/sums.cuh"
#include "portable/chunks.cuh"
#include "portable/sums.h"
#include "runtime/memory.h"

namespace anyattn::portable {
namespace {

using attention::SumPiece;
constexpr int kQuads = ptx::kLanes / 4;

/// A thread takes what one quad added to a piece: a chunk of each of two rows. So a Chunk's token
/// counts pieces here, and its column runs over the quads of one piece after another.
template <class T>
struct ScaleAndRound {
  core::Operand sums, dq;
  float scale;
  int queries, columns;
  bool dense;

  __device__ void operator()(const Chunk& at) const {
    const int quad = at.column / kChunk % kQuads, piece = at.column / kChunk / kQuads;
    const int64_t first = at.token * SumPiece::kRows;
    const float4* from =
        attention::first_piece(sums, at.batch, first, at.head)[piece].lanes + 4 * quad;
    Elements<T> rows[tile::kHalves];
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {
      const float4 x = from[lane];
      rows[0].values[2 * lane] = scale * x.x, rows[0].values[2 * lane + 1] = scale * x.y;
      rows[1].values[2 * lane] = scale * x.z, rows[1].values[2 * lane + 1] = scale * x.w;
    }
    store(rows[0], {at.batch, first + quad, at.head, piece * kChunk});
    store(rows[1], {at.batch, first + quad + kQuads, at.head, piece * kChunk});
  }

  __device__ void store(const Elements<T>& chunk, const Chunk& at) const {
    if (at.token < queries) store_chunk(chunk, dq, at, columns, dense);
  }
};

template <class T>
void scale_and_round(const core::Launch& launch) {
  const core::Problem& p = launch.problem;
  const ScaleAndRound<T> body{p.dq_sums, p.dq,  attention::narrowed(p.scale),
                              p.queries, p.dim, p.dq.fits_tensor_map(p.dim)};
  core::Extents extents = p.dq_sums_extents();
  extents.token /= SumPiece::kRows, extents.column *= kQuads;
  for_each_chunk(extents, launch.device, launch.context, body);
}

}  // namespace

void clear_dq_sums(const core::Launch& launch) {
  const core::Problem& p = launch.problem;
  const core::Extents extents = p.dq_sums_extents();
  const int64_t floats = extents.batch.product() * extents.token * extents.head * extents.column;
  runtime::zero(p.dq_sums.data, floats * sizeof(float), launch.device, launch.context);
}

void finish_dq(const core::Launch& launch) {
  attention::with_half_type(launch.problem.dq.dtype,
                            [&]<class T>(T) { scale_and_round<T>(launch); });
}

}  // namespace anyattn::portable

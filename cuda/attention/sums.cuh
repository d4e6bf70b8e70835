// Float32 rows that many blocks add to.
//
// They are stored as a warp holds them, in pieces of 16 rows by 8 columns with four floats for each
// lane. An addition then covers whole cache lines, as L2 needs to keep up.
#pragma once

#include "attention/sum_order.h"
#include "core/problem.h"
#include "ptx/tma.cuh"
#include "tile/registers.cuh"

namespace anyattn::attention {

struct SumPiece {
  static constexpr int kRows = core::Problem::kSumRows, kColumns = core::Problem::kSumColumns;

  float4 lanes[ptx::kLanes];
};

/// The first of the pieces that hold a token's row.
ANYATTN_DEVICE SumPiece* first_piece(const core::Operand& sums, core::Batch batch, uint32_t token,
                                     int64_t head) {
  return reinterpret_cast<SumPiece*>(
      sums.row_of<float>(batch, token - token % SumPiece::kRows, head));
}

/// Adds some rows of a warp's tile to sums that are kByValue. Each 16 of its columns go `kEvery`
/// times 16 after those before. Only `count` pieces exist from `to` on.
template <int kEvery, int kColumns>
ANYATTN_DEVICE void add_by_value(SumPiece* to, int count, core::Span rows,
                                 tile::Accumulator<kColumns>& terms) {
  constexpr int kValues = sizeof(SumPiece) / sizeof(float) / ptx::kLanes;
  constexpr int kIn16 = 16 / SumPiece::kColumns;
  if (!rows.covers({0, SumPiece::kRows})) {
    if ((rows & core::Span{0, SumPiece::kRows}).empty()) return;
    terms.transform(
        [&](float x, int half, int) { return rows.contains(tile::row_of(half)) ? x : 0; });
  }
  float* mine = reinterpret_cast<float*>(to) + ptx::lane_index();
#pragma unroll
  for (int i = 0; i < kColumns / SumPiece::kColumns; ++i) {
    const int piece = i / kIn16 * kIn16 * kEvery + i % kIn16;
    if (piece >= count) return;
#pragma unroll
    for (int value = 0; value < kValues; ++value) {
      ptx::add_to_global(mine + (piece * kValues + value) * ptx::kLanes,
                         terms.values[i * kValues + value]);
    }
  }
}

/// One addition of a warp's tile, kByLane. The first `kStaged` pieces go through shared memory and
/// TMA, which does not hold the warp up. It comes in three steps, of which only `add` needs the
/// tile.
template <int kStaged>
class Addition {
 public:
  /// Only the first `count` pieces are added, which may be none.
  ANYATTN_DEVICE Addition(SumPiece* to, int count, SumPiece* staged)
      : to_(to), staged_(staged), count_(count) {
    ptx::wait_for_tma_stores();
    __syncwarp();
  }

  template <int kColumns>
  ANYATTN_DEVICE void add(const tile::Accumulator<kColumns>& terms) const {
    const int lane = ptx::lane_index();
#pragma unroll
    for (int i = 0; i < kColumns / SumPiece::kColumns; ++i) {
      const float4 piece{terms.values[4 * i], terms.values[4 * i + 1], terms.values[4 * i + 2],
                         terms.values[4 * i + 3]};
      if (i < kStaged) {
        staged_[i].lanes[lane] = piece;
      } else if (i < count_) {
        ptx::add_to_global(&to_[i].lanes[lane], piece);
      }
    }
  }

  ANYATTN_DEVICE void send() const {
    if (count_ <= 0) return;
    ptx::expose_to_async_units();
    __syncwarp();
    if (ptx::elect_one())
      ptx::tma_add_floats(to_, staged_, min(count_, kStaged) * sizeof(SumPiece));
    __syncwarp();
  }

 private:
  SumPiece *to_, *staged_;
  int count_;
};

}  // namespace anyattn::attention

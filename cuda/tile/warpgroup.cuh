// A warpgroup's asynchronous matrix products, 64 rows at a time, and the order they run in.
//
// Between a product's start and its `finish`, its registers must be neither read nor written:
// ptxas would serialise every wgmma of the kernel, and say so only in a "(C75" note.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ptx/wgmma.cuh"
#include "tile/registers.cuh"
#include "tile/shared.cuh"

namespace anyattn::tile {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * ptx::kLanes;
inline constexpr int kGroupRows = kGroupWarps * kWarpRows;

/// How `kGroups` math warpgroups and a loader warpgroup divide a multiprocessor's registers. The
/// launch gives every thread an equal share, in steps of 8, and trading must keep the total.
template <int kGroups, int kLeastForLoader = 32>
struct RegisterSplit {
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;
  static constexpr int kTotal = 65536 / kThreads / 8 * 8 * (kGroups + 1);
  static constexpr int kMath = (kTotal - kLeastForLoader) / kGroups / 8 * 8;
  static constexpr int kLoader = kTotal - kGroups * kMath;
};

/// Pins a tile's registers, or the first `kMost`.
template <size_t kMost = SIZE_MAX, class Registers>
ANYATTN_DEVICE void pin(Registers& tile) {
#pragma unroll
  for (size_t i = 0; i < kMost && i < std::extent_v<decltype(tile.values)>; ++i)
    ptx::pin(tile.values[i]);
}

/// For a result that a product will overwrite. Otherwise its old value stays live through every
/// branch since it was made, and the copies that this takes serialise the products.
template <int kColumns>
ANYATTN_DEVICE void forget(Accumulator<kColumns>& c) {
#pragma unroll
  for (float& value : c.values) ptx::forget(value);
}

/// Gives a function from a step to its columns, in the form that wgmma takes.
template <class T, int kInner>
ANYATTN_DEVICE auto left_operand(const Fragment<T, kInner>& a) {
  return [&a](int step) { return a.block(step); };
}
template <class T, int kInner>
ANYATTN_DEVICE auto left_operand(const SharedTile<T, kGroupRows, kInner>& a) {
  return [parts = a.descriptors()](int step) { return parts.at(0, kDepth<T> * step); };
}

/// Starts c = a b^T. If it `kAdds` that to c, an earlier product into c need not have finished.
template <bool kAdds = false, class Left, class T, int kColumns, int kInner>
ANYATTN_DEVICE void start_times_transposed(Accumulator<kColumns>& c, const Left& a,
                                           const SharedTile<T, kColumns, kInner>& b) {
  const auto left = left_operand(a);
  const auto right = b.descriptors();
  if (!kAdds) forget(c);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kInner / kDepth<T>; ++step) {
    ptx::wgmma<T, ptx::RowPer::kOutputIndex>(c.values, left(step), right.at(0, kDepth<T> * step),
                                             kAdds || step > 0);
  }
  ptx::wgmma_commit();
}

/// Starts c += a b, as `kParts` products that each take some of a's columns. If it `kFollows`
/// another product into c, that need not have finished.
template <int kParts = 1, bool kFollows = false, class T, int kColumns, int kInner>
ANYATTN_DEVICE void start_add_times(Accumulator<kColumns>& c, Fragment<T, kInner>& a,
                                    const SharedTile<T, kInner, kColumns>& b) {
  static_assert(kInner / 16 % kParts == 0);
  const auto right = b.descriptors();
  if (!kFollows) pin(c);
  pin(a);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < kInner / 16; ++step) {
    ptx::wgmma<T, ptx::RowPer::kSummedIndex>(c.values, a.block(step), right.at(16 * step, 0), true);
    if ((step + 1) % (kInner / 16 / kParts) == 0) ptx::wgmma_commit();
  }
}

/// The same with a in shared memory, for as many of b's columns as c has, from the `first` on. It
/// takes 128 at a time: ptxas refuses an instruction that has more registers than a thread starts
/// with, and a CTA of four warpgroups starts with 128.
template <class T, int kColumns, int kInner, int kWidth>
ANYATTN_DEVICE void start_add_times(Accumulator<kColumns>& c,
                                    const SharedTile<T, kGroupRows, kInner>& a,
                                    const SharedTile<T, kInner, kWidth>& b, uint32_t first = 0) {
  constexpr int kAtOnce = kColumns < 128 ? kColumns : 128;
  const auto left = a.descriptors();
  const auto right = b.descriptors_from(first);
  pin(c);
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < kInner; i += 16) {
#pragma unroll
    for (int column = 0; column < kColumns; column += kAtOnce) {
      auto& part = *reinterpret_cast<float (*)[kAtOnce / 2]>(c.from(column));
      ptx::wgmma<T, ptx::RowPer::kSummedIndex>(part, left.at(0, i), right.at(i, column), true);
    }
  }
  ptx::wgmma_commit();
}

/// Starts c = a^T b, where b is two tiles, one above the other. c has as many of their columns as
/// fit, from `column` on.
template <class T, int kColumns, int kInner, int kWidth>
ANYATTN_DEVICE void start_transposed_times(Accumulator<kColumns>& c,
                                           const SharedTile<T, 2 * kInner, kGroupRows>& a,
                                           const SharedTile<T, kInner, kWidth>& upper,
                                           const SharedTile<T, kInner, kWidth>& lower,
                                           uint32_t column = 0) {
  constexpr ptx::RowPer kSummed = ptx::RowPer::kSummedIndex;
  const auto left = a.descriptors();
  const auto first = kColumns < kWidth ? upper.descriptors_from(column) : upper.descriptors();
  const auto second = kColumns < kWidth ? lower.descriptors_from(column) : lower.descriptors();
  ptx::wgmma_fence();
#pragma unroll
  for (int row = 0; row < 2 * kInner; row += 16) {
    ptx::wgmma<T, kSummed, kSummed>(c.values, left.at(row, 0),
                                    (row < kInner ? first : second).at(row % kInner, 0), row > 0);
  }
  ptx::wgmma_commit();
}

/// Waits for the product into c. The `kLater` products started after it may run on.
template <int kLater = 0, int kColumns>
ANYATTN_DEVICE void finish(Accumulator<kColumns>& c) {
  ptx::wgmma_wait<kLater>();
  pin(c);
}

/// Makes `kGroups` warpgroups start their products in rotation, so that the tensor cores serve one
/// while the others do their arithmetic. All must take the same number of turns.
template <int kGroups>
class PingPong {
 public:
  ANYATTN_DEVICE explicit PingPong(int group) : group_(group) {
    if (group == kGroups - 1) pass();
  }
  ANYATTN_DEVICE ~PingPong() {
    if (group_ == 0) take();  // absorbs the last pass
  }

  ANYATTN_DEVICE void take() { ptx::barrier_sync(1 + group_, 2 * kGroupThreads); }
  ANYATTN_DEVICE void pass() {
    ptx::barrier_arrive(group_ == kGroups - 1 ? 1 : 2 + group_, 2 * kGroupThreads);
  }

 private:
  int group_;
};

}  // namespace anyattn::tile

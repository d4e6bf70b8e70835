// Tiles of 16-bit or float8 elements in shared memory, swizzled as TMA writes them and wgmma reads
// them.
#pragma once

#include <cstdint>

#include "ptx/cache_policy.cuh"
#include "ptx/cluster.cuh"
#include "ptx/matrix.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"
#include "tile/mapped.h"
#include "tile/registers.cuh"
#include "tile/swizzled.cuh"

namespace anyattn::tile {

/// The coordinates of a box of `rows` rows, but for its column. See MappedTensor.
struct Box {
  int32_t row, fine, coarse;

  ANYATTN_DEVICE Box(const MappedTensor& tensor, const TileCoord& at, int rows)
      : row(rows - core::clamp(at.rows, 0, rows)) {
    const core::Strides& s = tensor.strides;
    const uint64_t offset = at.batch.outer * s.batch.outer + at.batch.inner * s.batch.inner +
                            (at.token - row) * s.token + at.head * s.head;
    coarse = offset >> MappedTensor::kCoarseShift;
    fine = offset % (uint64_t{1} << MappedTensor::kCoarseShift) >> MappedTensor::kFineShift;
  }
};

/// Starts loading a box of `kRows` rows, from `column` on.
template <int kRows>
ANYATTN_DEVICE void start_box(void* to, const MappedTensor& tensor, const TileCoord& at, int column,
                              ptx::Mbarrier& landed) {
  const Box box(tensor, at, kRows);
  ptx::tma_load(to, tensor.map, {column, box.row, box.fine, box.coarse}, landed);
}

template <int kRows>
ANYATTN_DEVICE void start_box(void* to, const WholeTensor& tensor, const TileCoord& at, int column,
                              ptx::Mbarrier& landed) {
  const int32_t inner = at.batch.inner, outer = at.batch.outer;
  ptx::tma_load(to, tensor.map, {column, at.token, at.head, inner, outer}, landed);
}

/// A 16-byte item for each row, as it lies.
template <class Item, int kRowCount>
struct alignas(128) SharedList {
  static constexpr int kRows = kRowCount;
  static constexpr uint32_t kRowBytes = sizeof(Item);

  Item items[kRows];

  template <class Tensor>
  ANYATTN_DEVICE void start_load(const Tensor& tensor, const TileCoord& at, ptx::Mbarrier& landed) {
    start_box<kRows>(items, tensor, at, 0, landed);
  }
};

template <class T, int kRows, int kColumns>
struct alignas(1024) SharedTile
    : Swizzled<T, kRows, kColumns, kColumns * sizeof(T) <= 64 ? 64 : 128> {
  using Layout = Swizzled<T, kRows, kColumns, kColumns * sizeof(T) <= 64 ? 64 : 128>;
  using Layout::kPanelColumns, Layout::kPanels, Layout::kRowBytes, Layout::kPanelBytes;
  using Layout::panels;
  static_assert(sizeof(T) <= 2 && kPanelBytes % 1024 == 0);

  ANYATTN_DEVICE const auto& panel(int index) const {
    return reinterpret_cast<const SharedTile<T, kRows, kPanelColumns>&>(panels[index]);
  }

  /// Some whole panels, from the column `first` on.
  template <int kWidth>
  ANYATTN_DEVICE const auto& columns_from(uint32_t first) const {
    return reinterpret_cast<const SharedTile<T, kRows, kWidth>&>(panels[first / kPanelColumns]);
  }

  /// Some rows of a tile that has one panel.
  template <int kHeight>
  ANYATTN_DEVICE const auto& rows_from(uint32_t first) const {
    static_assert(kPanels == 1);
    return reinterpret_cast<const SharedTile<T, kHeight, kColumns>&>(panels[0][first]);
  }

  /// One thread calls this. `tensor`'s box must be one panel; `landed` gets sizeof(*this) bytes.
  template <class Tensor>
  ANYATTN_DEVICE void start_load(const Tensor& tensor, const TileCoord& at, ptx::Mbarrier& landed,
                                 int first_column = 0) {
#pragma unroll
    for (int i = 0; i < kPanels; ++i)
      start_box<kRows>(panels[i], tensor, at, first_column + i * kPanelColumns, landed);
  }

  /// The same in both CTAs of a cluster, each of which loads half the panels for both.
  ANYATTN_DEVICE void start_load_in_pair(const MappedTensor& tensor, const TileCoord& at,
                                         ptx::Mbarrier& landed) {
    const Box box(tensor, at, kRows);
#pragma unroll
    for (int pair = 0; pair < kPanels; pair += 2) {
      const int i = pair + ptx::cluster_rank();
      if (i >= kPanels) break;
      ptx::tma_load_to_pair(panels[i], tensor.map,
                            {i * kPanelColumns, box.row, box.fine, box.coarse}, landed,
                            ptx::cache_policy(false));
    }
  }

  /// The same for the rows of one lower box, from a multiple of 8 on.
  ANYATTN_DEVICE void start_load(const MappedTensor& tensor, const Box& box, int first_row,
                                 ptx::Mbarrier& landed) {
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      ptx::tma_load(panels[i][first_row], tensor.map,
                    {i * kPanelColumns, box.row, box.fine, box.coarse}, landed);
    }
  }

  /// Likewise, for a tile of one panel that goes to the tensor's columns from `column` on.
  ANYATTN_DEVICE void start_store(const MappedTensor& tensor, const Box& box, int column) const {
    static_assert(kPanels == 1);
    ptx::tma_store(tensor.map, {column, box.row, box.fine, box.coarse}, panels);
  }

  ANYATTN_DEVICE void start_store(const WholeTensor& tensor, const TileCoord& at) const {
    static_assert(kPanels == 1);
    const int32_t inner = at.batch.inner, outer = at.batch.outer;
    ptx::tma_store(tensor.map, {0, at.token, at.head, inner, outer}, panels);
  }

  /// A warp reads, or writes, the 16 rows from `row` on.
  ANYATTN_DEVICE void read(int row, Fragment<T, kColumns>& to) const {
#pragma unroll
    for (int step = 0; step < kColumns / kDepth<T>; ++step) {
      ptx::load_matrix(to.block(step), block_address(row, step));
    }
  }

  ANYATTN_DEVICE void write(int row, const Fragment<T, kColumns>& from) {
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      ptx::store_matrix(block_address(row, step), from.block(step));
    }
  }

  /// A warp rounds `from`'s columns from `column` on, as many as fit, into the rows from `row` on.
  template <int kFromColumns>
  ANYATTN_DEVICE void write(int row, const Accumulator<kFromColumns>& from, int column = 0) {
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      const int first = column / 4 + 4 * step;
      if (first >= from.kPerRow) break;
      Fragment<T, 16> block;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int half = i % 2, n = i / 2 * 2;
        block.set_pair(half, n, from.at(half, first + n), from.at(half, first + n + 1));
      }
      ptx::store_matrix(block_address(row, step), block.values);
    }
  }

  /// A warp zeroes the first rows of a tile that it holds. Any other warp that holds it may too.
  ANYATTN_DEVICE void clear_rows(int count) const {
#pragma unroll 1
    for (uint32_t chunk = ptx::lane_index(); chunk < count * kRowBytes / 16; chunk += ptx::kLanes) {
#pragma unroll
      for (int i = 0; i < kPanels; ++i)
        reinterpret_cast<uint4*>(const_cast<T*>(panels[i][0]))[chunk] = {};
    }
    ptx::expose_to_async_units();
    __syncwarp();
  }

  /// Makes wgmma's descriptors of a tile's parts. Their fields count 16 bytes: the start, the step
  /// to the next panel, and the step to the next 8 rows.
  struct Descriptors {
    uint32_t low;

    /// For the operand that starts at (row, column); row is a multiple of 8.
    ANYATTN_DEVICE uint64_t at(int row, int column) const {
      constexpr uint32_t kSwizzle = kRowBytes == 128 ? 1 : 2;
      const uint32_t offset = column / kPanelColumns * kPanelBytes + row * kRowBytes +
                              column % kPanelColumns * sizeof(T);
      return uint64_t{kSwizzle << 30 | 8 * kRowBytes / 16} << 32 | (low + offset / 16);
    }
  };

  /// Pinned, or the compiler works out every part's descriptor before the loop, a register each.
  ANYATTN_DEVICE Descriptors descriptors() const {
    return descriptors_at(ptx::shared_address(panels));
  }

  /// The same, with columns that count from the `first`, in a CTA that may be a cluster's second.
  /// Its addresses then have its rank in their high bits, which would change the step to a panel.
  ANYATTN_DEVICE Descriptors descriptors_from(uint32_t first) const {
    return descriptors_at(
        ptx::shared_address(&panels[first / kPanelColumns][0][first % kPanelColumns]) % (1 << 18));
  }

 private:
  ANYATTN_DEVICE static Descriptors descriptors_at(uint32_t address) {
    uint32_t low = address / 16 + (kPanelBytes / 16 << 16);
    ptx::pin(low);
    return {low};
  }

  /// This lane's address for a step's block of the 16 rows from `row` on, which is a multiple of 8.
  ANYATTN_DEVICE uint32_t block_address(int row, int step) const {
    const uint32_t lane = ptx::lane_index();
    return this->cursor(lane % 16, lane / 16 * (kDepth<T> / 2)).at(0, kDepth<T> * step) +
           row * kRowBytes;
  }
};

}  // namespace anyattn::tile

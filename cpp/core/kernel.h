// The contract between the core and a back end: a table of kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "anyattn/attention.h"
#include "core/device.h"
#include "core/problem.h"

namespace anyattn::core {

/// Of D and Dv. Forward, D may be a little more: latent attention has 576.
inline constexpr int kWidestGpuHead = 512, kWidestForwardKeys = 576;

inline constexpr Extents kOnce{{1, 1}, 1, 1, 1};

/// How the planner spreads one side's tiles over the workers.
struct Schedule {
  Tile tile;
  int workers = 1;  ///< Threads, or blocks

  // The rest is for GPUs.

  /// About how many of the blocks run together.
  int at_once = 1;
  /// Whether blocks draw tiles from a queue at the start of the workspace. Otherwise each has one.
  bool queued = false;
  /// For a packed side, the most tiles that a head can have, and so the size of the queue's table.
  int64_t table_entries = 0;
  /// Heads are interleaved, longest tile first, while their columns add up to no more than this,
  /// which L2 can hold. 0 where tiles have one length.
  int64_t cached_columns = 0;
  /// Key side: the tiles into which the query heads that read a key head are divided.
  int64_t splits = 1;
  /// The float32 heads of dk and dv that those add into: one each, or one for all. On the query
  /// side, those of dbias.
  int64_t parts = 1;
  /// Query side: what an element of dbias sums. Along the queries, or the keys, tiles add into the
  /// same rows, or columns, of a float32 sum that is one tile long, and that is summed afterwards.
  Extents dbias_terms = kOnce;
  /// Query side: the tiles that add to the same part of dbias go to one block, one after another.
  bool ordered = false;
  /// For strips: this many tiles, whose bias L2 can hold, go through all the sequences together.
  int64_t cached_tiles = 0;
  /// For decoding, whose `splits` cut the keys, and are 0 if the device chooses them: the most
  /// pieces that can have partial results, and the rows of each.
  int64_t partials = 0, partial_rows = 0;
};

/// A GPU's queue: this header, then for a packed side the table.
struct alignas(16) QueueHeader {
  uint32_t drawn;
  uint32_t entries;  ///< In use
};
struct alignas(8) QueueEntry {
  uint32_t sequence;
  uint32_t first;  ///< The sequence's first entry
};

/// One kernel launch, with inputs that the kernel can read.
struct Launch {
  const Problem& problem;
  Schedule queries, keys;
  int device;
  const Context& context;

  [[nodiscard]] ANYATTN_INLINE const Schedule& of(Side side) const {
    return side == Side::kQueries ? queries : keys;
  }
};

/// How a kernel gets q, k, v, dout and bias. On a GPU they are copied unless they fit a tensor map.
enum class Loading : uint8_t {
  kAnyLayout,
  kTensorMaps,
  /// Threads copy pieces of 16 bytes, so rows must be whole ones. They can leave out any row.
  kPieces,
};

/// What a GPU's kernel reads as float8. Any other float8 input is widened as it is copied.
enum class Float8 : uint8_t { kNothing, kQueriesAndKeys, kKeysAndValues };

struct Kernel {
  static constexpr int32_t kAnyDim = INT32_MAX;

  std::string_view family;
  Target target;
  Pass pass = Pass::kForward;
  DType dtype;
  Float8 float8 = Float8::kNothing;
  int32_t max_dim = kAnyDim;
  int32_t max_value_dim = kAnyDim;
  Tile tile;
  Tile key_tile;             ///< That of the backward pass's key side
  int row_step = 1;          ///< A part-filled tile costs as if its rows were rounded up to this
  bool packs_heads = false;  ///< Whether a tile's rows run over the query heads of one key head
  /// Scores a second on full tiles, relative to the other kernels for the same head sizes.
  double speed = 1;
  int64_t shared_bytes = 0;
  /// The blocks that share a multiprocessor, each with one tile. 0 for a persistent grid.
  int residents = 0;
  int saturating = 0;  ///< If it decodes: as few of those as keep the memory busy
  Loading loading = Loading::kAnyLayout;
  bool needs_statistics = false;
  /// Whether the key side's sweep adds dq up in `dq_sums`, in an order that varies.
  bool adds_dq = false;
  bool general = false;  ///< Whether it takes more than plain scores
  /// A paged k and v are read in place. Through tensor maps, that needs whole blocks in each page.
  bool takes_pages = false;
  bool decodes = false;  ///< See core/decoding.h
  bool needs_values_in_keys = false;
  /// If it works in strips, the sequences in one, on each side. See core/strips.h.
  int strip = 0, key_strip = 0;
  void (*launch)(const Launch&) = nullptr;

  /// The type in which it reads q, k, v or dout.
  [[nodiscard]] DType dtype_of(Member input) const {
    const Member other = float8 == Float8::kQueriesAndKeys ? &Problem::q : &Problem::v;
    const bool narrow = float8 != Float8::kNothing && (input == &Problem::k || input == other);
    return narrow ? DType::kFloat8 : dtype;
  }

  /// Whether `mask` and `key_range` are summed up in the workspace, and dbias is added up there.
  [[nodiscard]] bool surveys_masks() const { return general && target.platform != Platform::kCpu; }
};

/// A back end's rows, as constant data.
using KernelList = std::span<const Kernel>;

/// Each element of `to` becomes the sum of `terms` adjacent tokens, heads and columns of `from`.
struct Copy {
  Operand from, to;
  Extents extents;  ///< `to`'s
  Extents terms = kOnce;
};

struct Appending;
struct Merging;

/// What the core has a platform do besides its kernels. All of it is ordered on the context's
/// stream.
struct Memory {
  /// One term, into aligned, padded rows of float32 or narrower. Null where none is needed.
  void (*gather)(const Copy&, int device, const Context&);
  /// From aligned, padded rows of float32 or wider.
  void (*sum)(const Copy&, int device, const Context&);
  void (*zero)(void* memory, size_t bytes, int device, const Context&);
  /// Waits, and copies to the host. Null where the host can read the memory as it is.
  void (*read)(void* to, const void* from, size_t bytes, int device, const Context&);
  void (*append)(const Appending&, const Device&, const Context&);
  void (*merge)(const Merging&, const Device&, const Context&);
};

}  // namespace anyattn::core

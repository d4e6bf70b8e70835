// Attention over DLPack tensors: describe a call, plan it, run it.
//
// The structs are aggregates, meant for designated initialisers. New fields are only ever added
// last, with a default.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "anyattn/errors.h"
#include "anyattn/export.h"

namespace anyattn {

/// A query at position p sees key j where p - left <= j <= p + right. An empty side is no limit.
struct Window {
  std::optional<int64_t> left{};
  std::optional<int64_t> right{};
};

/// Query i sees key j where start[i] <= j < end[i]. Each is an int32 or int64 tensor that
/// broadcasts to [*batch, Sq], or null for no limit. With `cu_seqlens_q` the shape is [total].
/// Keys count from the start of their sequence.
struct KeyRange {
  const DLTensor* start = nullptr;
  const DLTensor* end = nullptr;
};

/// Where a shard's first sequence, head, query and key lie in the whole problem.
struct DropoutOffset {
  int64_t batch = 0;
  int64_t head = 0;
  int64_t query = 0;
  int64_t key = 0;

#if __cplusplus > 201703L
  bool operator==(const DropoutOffset&) const = default;
#endif
};

/// The tokens in a block of `Options::indices`.
struct BlockSize {
  int64_t queries = 1;
  int64_t keys = 1;

#if __cplusplus > 201703L
  bool operator==(const BlockSize&) const = default;
#endif
};

/// How a GPU multiplies float32.
enum class Precision : uint8_t {
  kFloat32,  ///< To 21 bits, with three TF32 products for each
  kTf32,     ///< With factors rounded to 11 bits, as float16 has
};

/// A float8 element stands for itself times this: a positive number, or a float tensor that
/// broadcasts to [*batch, Hk].
using Descale = std::variant<std::monostate, double, const DLTensor*>;

struct Options {
  /// Multiplies q.k. Any finite number; D ** -0.5 if empty.
  std::optional<double> scale{};
  /// A query at position p sees key j where j <= p.
  bool causal = false;
  /// Query i is at position p = i + q_offset. One integer, or an int32 or int64 tensor that
  /// broadcasts to [*batch]. The default, Sk - Sq, lines the last query up with the last key.
  std::variant<std::monostate, int64_t, const DLTensor*> q_offset{};
  Window window{};

  // Variable lengths. Each is an int32 or int64 tensor on q's device.

  /// [*batch]: where each sequence's queries, and its keys, end. They replace Sq and Sk above.
  const DLTensor* q_lengths = nullptr;
  const DLTensor* kv_lengths = nullptr;
  /// [*batch]: the keys before it are padding.
  const DLTensor* kv_starts = nullptr;
  /// [n + 1] offsets: that side's sequences are packed along its token axis, and it has no batch
  /// axis. `*batch` is then [n] everywhere else.
  const DLTensor* cu_seqlens_q = nullptr;
  const DLTensor* cu_seqlens_k = nullptr;
  /// Hints, which no kernel needs.
  std::optional<int64_t> max_seqlen_q{};
  std::optional<int64_t> max_seqlen_k{};

  /// Promises gradients that are bit-identical from run to run.
  bool deterministic = false;

  // What happens to the scores: softcap, then bias and ALiBi, then the masks, then the softmax with
  // its sink, then dropout. The tensors lie on q's device.

  /// A query sees the keys in the same chunk as its position, counting from `kv_starts`.
  std::optional<int64_t> chunk{};
  KeyRange key_range{};
  /// Any float type; broadcasts to [*batch, H, Sq, Sk]. At or below -2^29 it counts as -inf.
  /// Neither it nor `mask` is for packed sequences.
  const DLTensor* bias = nullptr;
  /// Boolean, and true keeps; broadcasts likewise.
  const DLTensor* mask = nullptr;
  /// A score x becomes c * tanh(x / c).
  std::optional<double> softcap{};
  /// [H] or [*batch, H], of any float type: adds -slope * |p - j|.
  const DLTensor* alibi_slopes = nullptr;
  /// Likewise: one more logit for each query, whose value is zero. It is counted in lse.
  const DLTensor* sinks = nullptr;
  /// The share of the weights that is dropped, from 0 to under 1. It needs a seed.
  double dropout = 0;
  /// One integer, or a tensor of its high and low 32 bits, as uint32, int32 or int64. Axes before
  /// those two give seeds to the first batch axes, which then do not count in a sequence's number.
  std::variant<std::monostate, int64_t, const DLTensor*> seed{};
  /// As a tensor, the same four integers: int32 or int64, broadcasting to [*batch, 4].
  std::variant<DropoutOffset, const DLTensor*> dropout_offset{};

  Precision precision = Precision::kFloat32;

  /// [*batch, pages for a sequence], int32 or int64. k and v are then [pages, page_size, Hk, D],
  /// and key j lies in page page_table[j / page_size]. It needs `kv_lengths`, and is forward only.
  const DLTensor* page_table = nullptr;
  /// The parts into which a GPU's decoding kernel cuts each sequence's keys. Given, it also makes a
  /// sequence's result independent of the rest of the batch.
  std::optional<int64_t> num_splits{};

  /// Forward only, k and v may be float8 e4m3, under a q of that type, float16 or bfloat16.
  Descale q_descale{};
  Descale k_descale{};
  Descale v_descale{};

  /// Promises that a row's out and lse have the same bits whatever else is in the call. It excludes
  /// `num_splits` and dropout, and does nothing to the backward pass.
  bool batch_invariant = false;
  /// Boolean: which of its sequence's last m keys each query sees. It broadcasts to
  /// [*batch, Sq, m], or with `cu_seqlens_q` to [total, m]. Forward only.
  const DLTensor* draft_mask = nullptr;

  /// With a null v: v is the first `v_dim` columns of k, as in MLA. Its gradient is added into dk.
  std::optional<int64_t> v_dim{};

  /// [*batch, ceil(Sq / block_size.queries), 1 or Hk or H, n], int32 or int64: the blocks of keys
  /// that each block of queries sees. An entry that is negative, or past the keys, is empty. With
  /// `cu_seqlens_q` it is [total, 1 or Hk or H, n].
  const DLTensor* indices = nullptr;
  BlockSize block_size{};

  /// A GPU's multiprocessors to leave free for other streams' kernels, such as NCCL's. Default:
  /// ANYATTN_SM_MARGIN, else 0.
  std::optional<int64_t> sm_margin{};
};

/// out = softmax(scale * q k^T, masked) v. The tensors share a device and may have any strides.
struct Forward {
  const DLTensor* q = nullptr;    ///< [*batch, Sq, H, D]
  const DLTensor* k = nullptr;    ///< [*batch, Sk, Hk, D]; a batch axis of size 1 broadcasts
  const DLTensor* v = nullptr;    ///< [*batch, Sk, Hk, Dv]; likewise
  const DLTensor* out = nullptr;  ///< [*batch, Sq, H, Dv]: float32, or as `output_layouts` has it
  const DLTensor* lse = nullptr;  ///< Optional. [*batch, H, Sq], float32 (float64 if q is)
  Options options{};
  /// Optional, and like lse: each row's largest score, without the sink. -inf if it sees no key.
  const DLTensor* max = nullptr;
};

/// The gradients of a `Forward` call with the same q, k, v and options. If out and lse cover more
/// keys than k, these are k's part of them.
struct Backward {
  const DLTensor* dout = nullptr;  ///< Like out
  const DLTensor* q = nullptr;
  const DLTensor* k = nullptr;
  const DLTensor* v = nullptr;
  const DLTensor* out = nullptr;
  const DLTensor* lse = nullptr;
  const DLTensor* dlse = nullptr;  ///< Optional. Like lse
  /// The results, each with its input's shape and type. One that is null is not computed.
  const DLTensor* dq = nullptr;
  const DLTensor* dk = nullptr;
  const DLTensor* dv = nullptr;
  Options options{};
  /// Likewise. Each is summed over the axes along which its input broadcasts.
  const DLTensor* dbias = nullptr;
  const DLTensor* dsinks = nullptr;
};

/// Forward mode: the tangents of the results of a `Forward` call with the same q, k, v and options.
/// It takes no `page_table`, `draft_mask`, `indices` or float8.
struct Jvp {
  const DLTensor* q = nullptr;
  const DLTensor* k = nullptr;
  const DLTensor* v = nullptr;
  const DLTensor* out = nullptr;
  const DLTensor* lse = nullptr;
  /// The inputs' tangents, each with its input's shape and type. One that is null counts as zeros.
  const DLTensor* tq = nullptr;
  const DLTensor* tk = nullptr;
  const DLTensor* tv = nullptr;
  const DLTensor* tout = nullptr;  ///< The result. Like out
  const DLTensor* tlse = nullptr;  ///< Optional. Like lse
  Options options{};
};

/// Where and how a call runs.
struct Context {
  /// GPU: the cudaStream_t to enqueue on. The call does not wait for it.
  void* stream = nullptr;
  /// `Plan::workspace_bytes()` bytes on the tensors' device, aligned to 16. They need not be
  /// zeroed, and are the call's until its work has ended.
  void* workspace = nullptr;
  /// CPU: the most threads to use. 0 is ANYATTN_NUM_THREADS, else every core the caller may use.
  int threads = 0;
  /// CPU: polled often, on the calling thread. Returning true makes `run` throw `Cancelled`.
  std::function<bool()> cancel{};
};

/// A tensor without its memory. Strides count elements.
struct Layout {
  DLDataType dtype{};
  std::vector<int64_t> shape{};
  std::vector<int64_t> strides{};
};

struct OutputLayouts {
  Layout out{};  ///< Dense, of q's type (bfloat16 for float8), with its axes in q's order
  Layout lse{};  ///< Row-major
};

/// Each is dense, with its axes in its input's order in memory.
struct GradientLayouts {
  Layout dq{};
  Layout dk{};
  Layout dv{};                    ///< Has no axes with `v_dim`, since there is then no dv
  std::optional<Layout> dbias{};  ///< If the call has a bias
  std::optional<Layout> dsinks{};

  /// It unpacks as `auto [dq, dk, dv]`, however many fields follow those.
  template <size_t kIndex>
  [[nodiscard]] Layout& get() {
    return std::get<kIndex>(std::tie(dq, dk, dv));
  }
  template <size_t kIndex>
  [[nodiscard]] const Layout& get() const {
    return std::get<kIndex>(std::tie(dq, dk, dv));
  }
};

/// The queries that one worker takes at a time, and the keys that it takes in one step.
struct Tile {
  int queries = 0;
  int keys = 0;

#if __cplusplus > 201703L
  bool operator==(const Tile&) const = default;
#endif
};

/// Checks a call's inputs and options, and says which outputs to allocate for it.
ANYATTN_API OutputLayouts output_layouts(const Forward& call);
ANYATTN_API GradientLayouts output_layouts(const Backward& call);
ANYATTN_API OutputLayouts output_layouts(const Jvp& call);  ///< Of tout, in out's type, and tlse

class Plan;

/// Checks a call and chooses its kernel. Reads no tensor's memory, so `data` may still be null,
/// which counts as aligned. A `target` such as "sm90" plans for hardware that need not be present;
/// such a plan can be inspected but not run.
ANYATTN_API Plan plan(const Forward& call, std::string_view target = {});
ANYATTN_API Plan plan(const Backward& call, std::string_view target = {});
ANYATTN_API Plan plan(const Jvp& call, std::string_view target = {});

/// Runs a call that has the shapes, strides, types, options and device of the planned one. An
/// input that the plan reads in place must be aligned as the kernel needs (16 bytes on a GPU).
ANYATTN_API void run(const Plan& plan, const Forward& call, const Context& context = {});
ANYATTN_API void run(const Plan& plan, const Backward& call, const Context& context = {});
ANYATTN_API void run(const Plan& plan, const Jvp& call, const Context& context = {});

/// The decisions made for a call. Immutable, cheap to copy and safe to share between threads.
class ANYATTN_API Plan {
 public:
  [[nodiscard]] std::string kernel() const;
  [[nodiscard]] std::string target() const;
  [[nodiscard]] Tile tile() const;
  /// A GPU block's shared memory; 0 on the CPU.
  [[nodiscard]] size_t shared_bytes() const;
  [[nodiscard]] size_t workspace_bytes() const;
  /// The inputs, such as "q", that the kernel cannot read in place and so go to the workspace.
  [[nodiscard]] std::vector<std::string> copies() const;
  /// More than 1 when the batch axes' strides do not fold into two axes.
  [[nodiscard]] int64_t launches() const;
  /// All of the above, for people, and which feature or limit ruled out each faster kernel.
  [[nodiscard]] std::string to_string() const;

 private:
  struct State;
  explicit Plan(std::shared_ptr<const State> state);
  friend Plan plan(const Forward& call, std::string_view target);
  friend Plan plan(const Backward& call, std::string_view target);
  friend Plan plan(const Jvp& call, std::string_view target);
  friend void run(const Plan& plan, const Forward& call, const Context& context);
  friend void run(const Plan& plan, const Backward& call, const Context& context);
  friend void run(const Plan& plan, const Jvp& call, const Context& context);

  std::shared_ptr<const State> state_;
};

}  // namespace anyattn

template <>
struct std::tuple_size<anyattn::GradientLayouts> : std::integral_constant<size_t, 3> {};
template <size_t kIndex>
struct std::tuple_element<kIndex, anyattn::GradientLayouts> {
  using type = anyattn::Layout;
};

// For libFuzzer: any tensors and options give a plan or an error. `make test-fuzz` runs it.
//
// Random shapes would all be refused at once. So a call starts out valid, from a few sizes that may
// be absurd, and each part of it is then spoilt now and again.
#include <fuzzer/FuzzedDataProvider.h>

#include <bit>
#include <cstdlib>
#include <deque>

#include "testing.h"

namespace anyattn::testing {
namespace {

using Sizes = std::vector<int64_t>;

constexpr DLDataType kFloat16{kDLFloat, 16, 1}, kFloat64{kDLFloat, 64, 1}, kFloat8{10, 8, 1};
constexpr DLDataType kInt32{kDLInt, 32, 1}, kBool{kDLBool, 8, 1};

class Draw {
 public:
  Draw(const uint8_t* data, size_t size) : bytes_(data, size) {}

  /// Makes a call, and plans or checks it.
  void try_a_call() {
    const char* target =
        bytes_.PickValueInArray({"sm90", "sm80", "sm86", "sm80-64k", "gfx942", "avx2", "amx", ""});
    const int kind = bytes_.ConsumeIntegralInRange(0, 7);
    draw_sizes();
    if (kind == 6) return validate(append());
    const Sizes out = rows(packed_q_, queries_, heads_, value_dim_);
    const Sizes lse = with(packed_q_ ? Sizes{} : batch_, {heads_, queries_});
    if (kind == 7) {
      const std::vector<Partial> parts(seldom() ? bytes_.ConsumeIntegralInRange(0, 20) : 1,
                                       {tensor(out, type_), tensor(lse, kFloat32), seldom()});
      return require_sane(workspace_bytes(Merge{parts}));
    }
    const Options chosen = options();
    const DLDataType cached = seldom() ? kFloat8 : type_;
    const Sizes q = rows(packed_q_, queries_, heads_, dim_), k = cache(dim_), v = cache(value_dim_);
    const DLDataType real = type_.bits == 64 ? kFloat64 : kFloat32;
    if (kind < 3) {
      return inspect(Forward{tensor(q, seldom() ? cached : type_), tensor(k, cached),
                             chosen.v_dim ? nullptr : tensor(v, cached), tensor(out, type_),
                             maybe(lse, real), chosen, option(lse, real)},
                     target);
    }
    const auto like = [&](const DLTensor* input) {
      return input == nullptr || input->ndim < 0 || input->ndim > 16 || input->shape == nullptr
                 ? nullptr
                 : maybe({input->shape, input->shape + input->ndim}, input->dtype);
    };
    inspect(Backward{tensor(out, type_), tensor(q, type_), tensor(k, type_),
                     chosen.v_dim ? nullptr : tensor(v, type_), tensor(out, type_),
                     tensor(lse, real), maybe(lse, real), maybe(q, type_), maybe(k, type_),
                     maybe(v, type_), chosen, like(chosen.bias), like(chosen.sinks)},
            target);
  }

 private:
  static void require_sane(size_t bytes) {
    if (bytes >> 62 != 0) std::abort();
  }

  static void inspect(const auto& call, const char* target) {
    output_layouts(call);
    const Plan planned = plan(call, target);
    require_sane(planned.workspace_bytes()), require_sane(planned.launches());
    if (planned.to_string().empty()) std::abort();
  }

  static Sizes with(Sizes first, const Sizes& last) {
    first.insert(first.end(), last.begin(), last.end());
    return first;
  }

  bool coin() { return bytes_.ConsumeBool(); }
  bool seldom() { return bytes_.ConsumeIntegral<uint8_t>() >= 240; }

  int64_t size() {
    const int kind = bytes_.ConsumeIntegral<uint8_t>();
    if (kind < 128) return (kind + 1) % 129;
    if (kind < 250) return (int64_t{1} << kind % 53) - bytes_.ConsumeIntegralInRange(0, 1);
    return kind == 250 ? 0 : bytes_.ConsumeIntegral<int64_t>();
  }

  std::optional<int64_t> integer() { return seldom() ? std::optional(size()) : std::nullopt; }

  std::optional<double> real() {
    if (!seldom()) return {};
    return coin() ? 0.25 : std::bit_cast<double>(bytes_.ConsumeIntegral<uint64_t>());
  }

  void draw_sizes() {
    type_ = bytes_.PickValueInArray({kBFloat16, kFloat16, kFloat32, kFloat64});
    packed_q_ = seldom(), packed_k_ = packed_q_ ? coin() : seldom(), paged_ = seldom();
    batch_.resize(packed_q_ || packed_k_ ? 1 : bytes_.ConsumeIntegralInRange(0, 4));
    for (int64_t& axis : batch_) axis = size();
    queries_ = size(), keys_ = size(), kv_heads_ = size(), dim_ = size();
    heads_ = static_cast<int64_t>(static_cast<uint64_t>(kv_heads_) * size());
    value_dim_ = seldom() ? size() : dim_;
    pages_ = size();
  }

  [[nodiscard]] Sizes rows(bool packed, int64_t tokens, int64_t heads, int64_t dim) const {
    return with(packed ? Sizes{} : batch_, {tokens, heads, dim});
  }

  Sizes cache(int64_t dim) {
    if (paged_) return {pages_, keys_, kv_heads_, dim};
    return with(packed_k_ ? Sizes{} : broadcast(batch_), {keys_, kv_heads_, dim});
  }

  Sizes broadcast(Sizes shape) {
    const int ones = coin() ? bytes_.ConsumeIntegral<uint8_t>() : 0;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if ((ones >> axis & 1) != 0) shape[axis] = 1;
    }
    return shape;
  }

  const DLTensor* tensor(Sizes shape, DLDataType dtype) {
    const int fault = seldom() ? bytes_.ConsumeIntegralInRange(1, 9) : 0;
    if (fault == 1) return nullptr;
    if (fault == 2) shape.resize(bytes_.ConsumeIntegralInRange(0, 8), size());
    if (fault == 3 && !shape.empty())
      shape[bytes_.ConsumeIntegralInRange<size_t>(0, shape.size() - 1)] = size();
    if (fault == 4) dtype = std::bit_cast<DLDataType>(bytes_.ConsumeIntegral<uint32_t>());
    Sizes strides(fault == 5 ? shape.size() : 0);
    for (int64_t& stride : strides) stride = coin() ? ~size() : size();
    DLTensor& made = arrays_.emplace_back(shape, dtype, strides).tensor;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): no memory is read
    if (fault == 6) made.data = reinterpret_cast<void*>(bytes_.ConsumeIntegral<uint32_t>());
    if (fault == 7) made.device = {coin() ? kDLCUDA : kDLMetal, bytes_.ConsumeIntegral<int>()};
    if (fault == 8) made.ndim = coin() ? -1 : 65;
    if (fault == 9) made.shape = nullptr;
    return &made;
  }

  const DLTensor* maybe(const Sizes& shape, DLDataType dtype) {
    return coin() ? nullptr : tensor(shape, dtype);
  }
  const DLTensor* option(const Sizes& shape, DLDataType dtype) {
    return seldom() ? tensor(broadcast(shape), dtype) : nullptr;
  }
  const DLTensor* offsets(bool wanted) {
    return wanted ? tensor({batch_[0] == INT64_MAX ? 0 : batch_[0] + 1}, kInt32) : nullptr;
  }
  const DLTensor* table() { return paged_ ? tensor(with(batch_, {size()}), kInt32) : nullptr; }

  Descale descale() {
    if (const std::optional<double> number = real()) return *number;
    return option(with(batch_, {kv_heads_}), kFloat32);
  }

  Options options() {
    const Sizes scores = with(batch_, {heads_, queries_, keys_});
    const Sizes each = with(packed_q_ ? Sizes{} : batch_, {queries_});
    Options chosen{.scale = real(),
                   .causal = coin(),
                   .window = {integer(), integer()},
                   .q_lengths = option(batch_, kInt32),
                   .kv_lengths = paged_ ? tensor(batch_, kInt32) : option(batch_, kInt32),
                   .kv_starts = option(batch_, kInt32),
                   .cu_seqlens_q = offsets(packed_q_),
                   .cu_seqlens_k = offsets(packed_k_),
                   .max_seqlen_q = integer(),
                   .deterministic = coin(),
                   .chunk = integer(),
                   .key_range = {option(each, kInt32), option(each, kInt32)},
                   .bias = option(scores, coin() ? type_ : kFloat32),
                   .mask = option(scores, kBool),
                   .softcap = real(),
                   .alibi_slopes = option({heads_}, kFloat32),
                   .sinks = option({heads_}, kFloat32),
                   .dropout = real().value_or(0),
                   .seed = int64_t{1},
                   .dropout_offset = DropoutOffset{.query = integer().value_or(0)},
                   .page_table = table(),
                   .num_splits = integer(),
                   .k_descale = descale(),
                   .v_descale = descale(),
                   .batch_invariant = seldom(),
                   .draft_mask = option(with(each, {size()}), kBool)};
    if (seldom()) {
      chosen.block_size = {integer().value_or(1), integer().value_or(1)};
      chosen.indices = tensor(with(each, {coin() ? heads_ : kv_heads_, size()}), kInt32);
    }
    if (seldom()) chosen.v_dim = value_dim_;
    if (seldom()) chosen.q_offset = coin() ? ~size() : size();
    if (seldom()) chosen.q_offset = tensor(batch_, kInt32);
    if (seldom()) chosen.seed = tensor(with(coin() ? batch_ : Sizes{}, {2}), kInt32);
    return chosen;
  }

  Append append() {
    const Sizes angles = {size(), size()};
    return {.k_cache = tensor(cache(dim_), seldom() ? kFloat8 : type_),
            .v_cache = tensor(cache(value_dim_), type_),
            .k = tensor(rows(packed_q_, queries_, kv_heads_, dim_), type_),
            .v = tensor(rows(packed_q_, queries_, kv_heads_, value_dim_), type_),
            .starts = maybe(batch_, kInt32),
            .slots = option(with(packed_q_ ? Sizes{} : batch_, {queries_}), kInt32),
            .page_table = table(),
            .cu_seqlens = offsets(packed_q_),
            .rotary = {option(angles, kFloat32), option(angles, kFloat32)},
            .k_descale = descale()};
  }

  FuzzedDataProvider bytes_;
  std::deque<Array> arrays_;
  DLDataType type_{};
  Sizes batch_;
  int64_t queries_ = 0, keys_ = 0, heads_ = 0, kv_heads_ = 0, dim_ = 0, value_dim_ = 0, pages_ = 0;
  bool packed_q_ = false, packed_k_ = false, paged_ = false;
};

}  // namespace
}  // namespace anyattn::testing

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    anyattn::testing::Draw(data, size).try_a_call();
  } catch (const std::invalid_argument&) {  // NOLINT(bugprone-empty-catch): a refusal is an answer
  } catch (const anyattn::UnsupportedError&) {  // NOLINT(bugprone-empty-catch)
  }
  return 0;
}

#include "core/validate/score_options.h"

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <string>
#include <vector>

#include "core/problem/require.h"
#include "core/validate/qkv.h"

namespace anyattn::core {
namespace {

using Sizes = std::vector<int64_t>;

Sizes after_batch(const Inputs& in, std::initializer_list<int64_t> last) {
  Sizes sizes = in.batch;
  sizes.insert(sizes.end(), last);
  return sizes;
}

/// Such as "[:, None, None, :]": the indexing that makes `given` broadcast to `wanted`, if there is
/// one. Its leading axes are taken for batch axes where they can be, and the others for the last.
std::string indexing_for(std::span<const int64_t> given, const Sizes& wanted, size_t batch_axes) {
  const auto fits = [](int64_t mine, int64_t theirs) { return mine == 1 || mine == theirs; };
  if (given.size() >= wanted.size()) return {};
  for (size_t leading = std::min(batch_axes, given.size()) + 1; leading-- > 0;) {
    std::vector<bool> kept(wanted.size());
    size_t mine = 0, axis = 0;
    for (; mine < leading && fits(given[mine], wanted[mine]); ++mine) kept[mine] = true;
    if (mine < leading) continue;
    for (mine = given.size(), axis = wanted.size(); mine > leading && axis > leading; --axis) {
      kept[axis - 1] = fits(given[mine - 1], wanted[axis - 1]);
      if (kept[axis - 1]) --mine;
    }
    if (mine > leading) continue;
    std::string text;
    for (const bool keeps : kept) text += join(text.empty() ? "[" : ", ", keeps ? ":" : "None");
    return text + "]";
  }
  return {};
}

/// The likeliest way to make a tensor broadcast to the scores.
std::string advice_for(const Tensor& tensor, const Sizes& wanted, size_t batch_axes) {
  const std::string indexing = indexing_for(tensor.shape().sizes, wanted, batch_axes);
  if (!indexing.empty()) return join("Did you mean ", tensor.name(), indexing, "?");
  for (const auto& [a, b] : {std::pair{-2, -1}, {-3, -2}, {-3, -1}}) {
    if (tensor.rank() < -a) continue;
    Sizes swapped = wanted;
    std::swap(swapped.end()[a], swapped.end()[b]);
    if (tensor.broadcasts_to(swapped))
      return join("Did you mean ", tensor.name(), ".swapaxes(", a, ", ", b, ")?");
  }
  return "Each axis, from the last, must have that size or 1.";
}

void check_like_scores(const Tensor& tensor, const Inputs& in) {
  in.check_placement(tensor);
  const Sizes scores = after_batch(in, {in.q.size(kHead), in.q.size(kToken), in.keys()});
  if (tensor.broadcasts_to(scores)) return;
  fail(tensor.name(), " has shape ", tensor.shape(), "; it must broadcast to the scores' shape ",
       Shape{scores}, ", which is (*batch, heads, queries, keys). ",
       advice_for(tensor, scores, in.batch.size()));
}

void check_bias(const Tensor& bias, const Inputs& in) {
  require<TypeError>(bias.holds_floats(), "bias is ", bias.type_name(),
                     "; it must be float16, bfloat16, float32 or float64. Pass booleans as mask.");
  check_like_scores(bias, in);
}

void check_mask(const Tensor& mask, const Inputs& in) {
  require<TypeError>(mask.dtype() == DType::kBool, "mask is ", mask.type_name(),
                     "; it must be bool, with True for the keys to keep. ",
                     mask.holds_floats() ? "Pass an additive mask as bias." : "Write mask != 0.");
  check_like_scores(mask, in);
}

/// That it broadcasts to q's axes up to the tokens, and then to `columns`, if there are any.
void check_per_query(const Tensor& tensor, const Inputs& in, std::optional<int64_t> columns) {
  const bool varlen = in.options.cu_seqlens_q != nullptr;
  Sizes wanted = varlen ? Sizes{in.q.size(kToken)} : after_batch(in, {in.q.size(kToken)});
  if (columns) wanted.push_back(*columns);
  if (tensor.broadcasts_to(wanted)) return;
  const std::string indexing =
      indexing_for(tensor.shape().sizes, wanted, varlen ? 0 : in.batch.size());
  fail(tensor.name(), " has shape ", tensor.shape(), "; it must broadcast to ", Shape{wanted},
       varlen ? ", which with cu_seqlens_q is (total queries" : ", which is (*batch, queries",
       columns ? ", last keys)." : ").", indexing.empty() ? "" : " Try indexing it with ",
       indexing);
}

void check_range(const Tensor& side, const Inputs& in) {
  in.check_integers(side);
  check_per_query(side, in, std::nullopt);
}

void check_draft_mask(const Tensor& mask, const Inputs& in) {
  require<TypeError>(mask.dtype() == DType::kBool, "draft_mask is ", mask.type_name(),
                     "; it must be bool, with True for the keys to keep.");
  in.check_placement(mask);
  require(mask.rank() > 0 && mask.size(-1) <= kLongestAxis, "draft_mask has shape ", mask.shape(),
          "; it needs a last axis, of under 2^31, for a sequence's last keys.");
  check_per_query(mask, in, mask.size(-1));
}

void check_block_size(const Options& options) {
  const Sizes sizes = {options.block_size.queries, options.block_size.keys};
  require(std::ranges::min(sizes) > 0, "block_size is ", Shape{sizes},
          "; both of (queries, keys) must be positive.");
  require(options.indices != nullptr || options.block_size == BlockSize{}, "block_size is ",
          Shape{sizes}, ", but there are no indices for it to describe.");
  require(options.cu_seqlens_q == nullptr || sizes[0] == 1, "block_size is ", Shape{sizes},
          "; with cu_seqlens_q each query has its own list, so the first must be 1.");
}

void check_key_lists(const Tensor& indices, const Inputs& in) {
  in.check_integers(indices);
  const bool varlen = in.options.cu_seqlens_q != nullptr;
  const int64_t block = in.options.block_size.queries, blocks = ceil_div(in.q.size(kToken), block);
  const int64_t heads = in.q.size(kHead), kv_heads = in.k.size(kHead);
  Sizes wanted = varlen ? Sizes{blocks} : after_batch(in, {blocks});
  const auto fits = [&] {
    if (indices.rank() < 3 || indices.size(kToken) != blocks) return false;
    const int64_t lists = indices.size(kHead);
    Sizes whole = wanted;
    whole.insert(whole.end(), {lists, indices.size(kColumn)});
    return (lists == 1 || lists == kv_heads || lists == heads) && indices.broadcasts_to(whole);
  };
  require(fits(), "indices has shape ", indices.shape(), "; its first axes must be ", Shape{wanted},
          varlen ? ", which with cu_seqlens_q is (total queries)"
                 : ", which is (*batch, ceil(queries / block_size[0]))",
          ". Then come 1, ", kv_heads, " or ", heads,
          " lists (for all heads, each key head or each query head), and their entries. For one "
          "list, index it with [..., None, :].");
  require(indices.size(kColumn) <= kLongestAxis, "indices has lists of ", indices.size(kColumn),
          " entries; they must have under 2^31.");
}

void check_per_head(const Tensor& tensor, const Inputs& in) {
  check_floats(tensor, in.q);
  const int64_t heads = in.q.size(kHead);
  const Sizes each = after_batch(in, {heads});
  require(tensor.rank() > 0 && tensor.size(-1) == heads && tensor.broadcasts_to(each),
          tensor.name(), " has shape ", tensor.shape(), "; it must be (", heads,
          ",), a number for each of q's heads, or ", Shape{each}, ".");
}

void check_seed(const Tensor& seed, const Inputs& in) {
  const auto dtype = seed.dtype();
  require<TypeError>(dtype == DType::kUInt32 || dtype == DType::kInt32 || dtype == DType::kInt64,
                     "seed is ", seed.type_name(), "; it must be uint32, int32 or int64.");
  in.check_placement(seed);
  const auto leading = std::min<int64_t>(std::max(seed.rank() - 1, 0), std::ssize(in.batch));
  Sizes words(in.batch.begin(), in.batch.begin() + leading);
  words.push_back(2);
  require(seed.rank() > 0 && seed.size(-1) == 2 && seed.broadcasts_to(words), "seed has shape ",
          seed.shape(), "; it must be an integer, or two 32-bit words in an array of shape (2,).");
}

void check_dropout_offset(const Tensor& offset, const Inputs& in) {
  in.check_integers(offset);
  require(offset.rank() > 0 && offset.size(-1) == 4 && offset.broadcasts_to(after_batch(in, {4})),
          "dropout_offset has shape ", offset.shape(),
          "; it must be four integers: (batch, head, query, key).");
}

void check_numbers(const Options& options) {
  constexpr const char* kOff = " For none, write None (C++: std::nullopt).";
  require(options.chunk.value_or(1) > 0, "chunk is ", options.chunk.value_or(1),
          "; it must be positive.", kOff);
  require(options.num_splits.value_or(1) > 0, "num_splits is ", options.num_splits.value_or(1),
          "; it must be positive. To let the planner choose, write None (C++: std::nullopt).");
  const double softcap = options.softcap.value_or(1);
  require(softcap > 0 && std::isfinite(softcap), "softcap is ", softcap,
          "; it must be positive and finite.", kOff);
  require(options.dropout >= 0 && options.dropout < 1, "dropout is ", options.dropout,
          "; it is the share of the weights to drop, and must be at least 0 and under 1.");
  if (const auto* offset = std::get_if<DropoutOffset>(&options.dropout_offset)) {
    const Sizes four = {offset->batch, offset->head, offset->query, offset->key};
    require(std::ranges::min(four) >= 0, "dropout_offset is ", Shape{four},
            "; none of (batch, head, query, key) may be negative.");
  }
}

void check_combinations(const Options& options) {
  require(options.draft_mask == nullptr || options.dropout == 0,
          "draft_mask cannot be used with dropout, since it is only for inference. To train, use "
          "mask.");
  if (!options.batch_invariant) return;
  require(!options.num_splits,
          "batch_invariant cannot be used with num_splits, since it fixes the order of the sums "
          "itself. Leave num_splits out.");
  require(options.dropout == 0,
          "batch_invariant cannot be used with dropout, whose mask depends on a sequence's number "
          "in the batch. Leave one of them out.");
}

}  // namespace

ScoreOptions check_score_options(const Inputs& in) {
  const Options& options = in.options;
  check_numbers(options);
  check_combinations(options);
  check_block_size(options);
  ScoreOptions found{named("bias", options.bias),
                     named("mask", options.mask),
                     named("draft_mask", options.draft_mask),
                     named("key_range's start", options.key_range.start),
                     named("key_range's end", options.key_range.end),
                     named("alibi_slopes", options.alibi_slopes),
                     named("sinks", options.sinks),
                     named("seed", tensor_in(options.seed)),
                     named("dropout_offset", tensor_in(options.dropout_offset)),
                     named("indices", options.indices)};
  const bool varlen = options.cu_seqlens_q != nullptr || options.cu_seqlens_k != nullptr;
  for (const auto& tensor : {found.bias, found.mask}) {
    if (!tensor || !varlen) continue;
    fail(tensor->name(),
         " cannot be used with cu_seqlens_q or cu_seqlens_k. Pad the sequences and "
         "pass their lengths, or lay them in one row and tell them apart with key_range.");
  }
  const auto check = [&](const std::optional<Tensor>& tensor, auto rule) {
    if (tensor) rule(*tensor, in);
  };
  check(found.bias, check_bias);
  check(found.mask, check_mask);
  check(found.draft_mask, check_draft_mask);
  check(found.range_start, check_range);
  check(found.range_end, check_range);
  check(found.alibi_slopes, check_per_head);
  check(found.sinks, check_per_head);
  check(found.seed, check_seed);
  check(found.dropout_offset, check_dropout_offset);
  check(found.indices, check_key_lists);
  if (options.dropout == 0) found.seed = found.dropout_offset = std::nullopt;
  require(options.dropout == 0 || found.seed || std::holds_alternative<int64_t>(options.seed),
          "dropout is ", options.dropout,
          " but there is no seed. Pass a fresh one to each forward call, and the same to its "
          "backward pass.");
  return found;
}

}  // namespace anyattn::core

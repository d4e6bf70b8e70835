#include "core/validate/qkv.h"

#include <algorithm>
#include <cmath>

#include "core/problem/require.h"

namespace anyattn::core {
namespace {

DType checked_dtype(const Tensor& q, const Tensor& k, const Tensor& v) {
  const DType dtype = q.dtype().value_or(DType::kBool);
  require<TypeError>(is_float(dtype) || dtype == DType::kFloat8, "q is ", q.type_name(),
                     "; it must be float16, bfloat16, float32, float64 or float8_e4m3fn. Cast q, k "
                     "and v.");
  const bool quantised = k.dtype() == DType::kFloat8 || v.dtype() == DType::kFloat8;
  if (quantised) {
    require<TypeError>(k.dtype() == v.dtype() && size_of(dtype) <= 2, "q is ", q.type_name(),
                       ", k is ", k.type_name(), " and v is ", v.type_name(),
                       "; with float8, k and v must both have it, and q that or float16 or "
                       "bfloat16.");
    return computed_as(dtype);
  }
  for (const Tensor& other : {k, v}) {
    require<TypeError>(other.dtype() == dtype, other.name(), " is ", other.type_name(),
                       " but q is ", q.type_name(),
                       "; q, k and v must have the same dtype. Cast them to one.");
  }
  return dtype;
}

std::vector<IndexOption> index_options(const Options& options) {
  std::vector<IndexOption> found;
  const auto add = [&](const char* name, const DLTensor* tensor, Member operand) {
    if (tensor != nullptr) found.push_back({{name, tensor}, operand});
  };
  add("q_offset", tensor_in(options.q_offset), &Problem::q_offsets);
  add("q_lengths", options.q_lengths, &Problem::q_lengths);
  add("kv_lengths", options.kv_lengths, &Problem::kv_lengths);
  add("kv_starts", options.kv_starts, &Problem::kv_starts);
  add("cu_seqlens_q", options.cu_seqlens_q, &Problem::cu_seqlens_q);
  add("cu_seqlens_k", options.cu_seqlens_k, &Problem::cu_seqlens_k);
  return found;
}

std::vector<int64_t> padded_batch(const Inputs& in) {
  const int rank = in.q.rank();
  require(rank >= 3, "q has ", rank, " axes; it needs at least 3. ", in,
          " For one head, add an axis of size 1 before the last.");
  for (const Tensor& other : {in.k, in.v}) {
    if (in.page_table) break;
    require(other.rank() == rank, other.name(), " has ", other.rank(), " axes but q has ", rank,
            "; they must have the same rank. ", in,
            " To share it across a batch axis, give it that axis with size 1.");
    for (int axis = 0; axis < rank - 3; ++axis) {
      require(other.size(axis) == in.q.size(axis) || other.size(axis) == 1, other.name(),
              "'s batch axis ", axis, " has size ", other.size(axis), " but q's has size ",
              in.q.size(axis), "; they must be equal, or ", other.name(),
              "'s must be 1, to broadcast. ", in);
    }
  }
  return {in.q.shape().sizes.begin(), in.q.shape().sizes.end() - 3};
}

std::vector<int64_t> varlen_batch(const Inputs& in) {
  int64_t count = -1;
  for (const IndexOption& option : in.indices) {
    if (!option.is_offsets()) continue;
    const Tensor& offsets = option.tensor;
    const int64_t sequences = check_offsets_shape(offsets);
    require(count < 0 || sequences == count, "cu_seqlens_k has ", offsets.size(0),
            " offsets but cu_seqlens_q has ", count + 1, "; they must have as many.");
    count = sequences;
  }
  const auto check_side = [&](const Tensor& tensor, const char* option, bool varlen,
                              bool broadcasts) {
    if (varlen) {
      require(tensor.rank() == 3, tensor.name(), " has shape ", tensor.shape(), "; with ", option,
              " it must be (total tokens, heads, dim), with no batch axis.");
    } else {
      require(
          tensor.rank() == 4 && (tensor.size(0) == count || (broadcasts && tensor.size(0) == 1)),
          tensor.name(), " has shape ", tensor.shape(), "; it must be (", count,
          ", seq, heads, dim), a row for each packed sequence. If it is packed too, pass ", option,
          ".");
    }
  };
  check_side(in.q, "cu_seqlens_q", in.options.cu_seqlens_q != nullptr, false);
  if (in.page_table) return {count};
  check_side(in.k, "cu_seqlens_k", in.options.cu_seqlens_k != nullptr, true);
  check_side(in.v, "cu_seqlens_k", in.options.cu_seqlens_k != nullptr, true);
  return {count};
}

void check_paging(const Tensor& table, const Inputs& in) {
  require(in.options.cu_seqlens_k == nullptr,
          "cu_seqlens_k cannot be used with page_table. Pass each sequence's keys as kv_lengths.");
  require(in.options.kv_lengths != nullptr,
          "page_table needs kv_lengths: the number of keys that each sequence has in the cache.");
  for (const Tensor& cache : {in.k, in.v}) {
    require(cache.rank() == 4 && cache.size(0) == in.k.size(0), cache.name(), " has shape ",
            cache.shape(), "; with page_table, k and v must be (pages, page size, heads, dim), ",
            "with as many pages.");
  }
  in.check_integers(table);
  check_page_table(table, in.batch, in.k.size(kToken));
}

void check_sizes(const Inputs& in) {
  const Tensor &q = in.q, &k = in.k, &v = in.v;
  require(k.size(kToken) == v.size(kToken), "k has ", k.size(kToken), " tokens but v has ",
          v.size(kToken), "; the lengths must be equal. ", in);
  const int64_t heads = q.size(kHead), kv_heads = k.size(kHead);
  require(kv_heads == v.size(kHead), "k has ", kv_heads, " heads but v has ", v.size(kHead),
          "; they must be equal. ", in);
  require(kv_heads > 0 ? heads % kv_heads == 0 : heads == 0, "q's ", heads,
          " heads cannot be shared evenly among k's ", kv_heads, ". ", in,
          " If your layout is (batch, heads, seq, dim), swap the heads and seq axes.");
  require(q.size(kColumn) == k.size(kColumn), "q has head size ", q.size(kColumn), " but k has ",
          k.size(kColumn), "; they must be equal. ", in);
  for (const Tensor& tensor : {q, v}) {
    require(tensor.size(kColumn) >= 1 && tensor.size(kColumn) <= kLongestAxis, tensor.name(),
            " has head size ", tensor.size(kColumn), "; it must be at least 1 and under 2^31. ",
            in);
  }
  for (const Tensor& tensor : {q, k}) {
    require(tensor.size(kToken) <= kLongestAxis, tensor.name(), " has ", tensor.size(kToken),
            " tokens; a sequence must have under 2^31. ", in);
  }
}

void check_index_option(const IndexOption& option, const Inputs& in) {
  in.check_integers(option.tensor);
  if (!option.is_offsets()) check_one_each(option.tensor, in.batch);
}

void check_options(const Options& options) {
  const double scale = options.scale.value_or(1);
  require(std::isfinite(scale), "scale is ", scale, "; it must be finite.");
  for (const auto& [name, side] :
       {std::pair{"left", options.window.left}, {"right", options.window.right}}) {
    require(side.value_or(0) >= 0, "window's ", name, " side is ", side.value_or(0),
            "; it must not be negative. For no limit on a side write None (C++: std::nullopt).");
  }
  for (const auto& [name, hint] : {std::pair{"max_seqlen_q", options.max_seqlen_q},
                                   {"max_seqlen_k", options.max_seqlen_k},
                                   {"sm_margin", options.sm_margin}}) {
    require(hint.value_or(0) >= 0, name, " is ", hint.value_or(0),
            "; it must not be negative. It can be left out.");
  }
}

/// In right-padded self-attention, kv_lengths alone would shift every query's position.
void check_positions_are_meant(const Inputs& in) {
  const Options& options = in.options;
  const bool positional = options.causal || options.window.left || options.window.right ||
                          options.chunk || options.alibi_slopes != nullptr;
  const bool padded =
      options.cu_seqlens_q == nullptr && options.cu_seqlens_k == nullptr && !in.page_table;
  const bool placed = options.q_lengths != nullptr || is_given(options.q_offset);
  const int64_t length = in.q.size(kToken);
  require(!positional || !padded || placed || options.kv_lengths == nullptr || length <= 1 ||
              length != in.k.size(kToken),
          "kv_lengths is given without q_lengths or q_offset, and q and k both have ", length,
          " tokens, so each sequence's last padded query would line up with its last real key. For "
          "right-padded self-attention, also pass q_lengths=kv_lengths (or q_offset=0). If the "
          "shift is meant, pass q_offset=kv_lengths - ",
          length, ".");
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Inputs& in) {
  return out << "Got q " << in.q.shape() << ", k " << in.k.shape() << " and v " << in.v.shape()
             << ", read as (*batch, seq, heads, dim).";
}

Values::Values(const DLTensor* k_tensor, const DLTensor* v_tensor, std::optional<int64_t> v_dim)
    : tensor_(v_dim ? &view_ : v_tensor) {
  if (!v_dim) return;
  require(
      v_tensor == nullptr,
      "v_dim is given, and so is v. With v_dim, v is the start of k: pass None (C++: nullptr).");
  const Tensor k("k", k_tensor);
  const int64_t dim = k.rank() > 0 ? k.size(kColumn) : 0;
  require(*v_dim >= 1 && *v_dim <= dim, "v_dim is ", *v_dim,
          "; it must be from 1 to k's head size, ", dim, ". k has shape ", k.shape(), ".");
  shape_ = shape_of(k);
  shape_.back() = *v_dim;
  for (int axis = 0; axis < k.rank(); ++axis) strides_.push_back(k.stride(axis));
  view_ = *k_tensor;
  view_.shape = shape_.data(), view_.strides = strides_.data();
}

Inputs::Inputs(const DLTensor* q_tensor, const DLTensor* k_tensor, const DLTensor* v_tensor,
               const Options& given)
    : values(k_tensor, v_tensor, given.v_dim),
      q("q", q_tensor),
      k("k", k_tensor),
      v(values.tensor()),
      options(given),
      dtype(checked_dtype(q, k, v)),
      indices(index_options(given)),
      page_table(named("page_table", given.page_table)) {
  for (const Tensor& input : {q, k, v}) {
    check_device(input, q);
    if (q.device().device_type != kDLCPU) check_placement(input);
  }
  batch = std::ranges::any_of(indices, &IndexOption::is_offsets) ? varlen_batch(*this)
                                                                 : padded_batch(*this);
  if (page_table) check_paging(*page_table, *this);
  check_sizes(*this);
  for (const IndexOption& option : indices) check_index_option(option, *this);
  check_options(options);
  score_options = check_score_options(*this);
  check_positions_are_meant(*this);
  q_descales = check_descale("q_descale", options.q_descale, q, batch, k.size(kHead));
  k_descales = check_descale("k_descale", options.k_descale, k, batch, k.size(kHead));
  require(!options.v_dim || !is_given(options.v_descale),
          "v_descale cannot be used with v_dim, since v is then part of k and takes k_descale.");
  v_descales = options.v_dim
                   ? k_descales
                   : check_descale("v_descale", options.v_descale, v, batch, k.size(kHead));
}

std::vector<int64_t> Inputs::out_shape() const {
  std::vector<int64_t> shape(q.shape().sizes.begin(), q.shape().sizes.end());
  shape.back() = v.size(kColumn);
  return shape;
}

int64_t Inputs::keys() const { return k.size(kToken) * (page_table ? page_table->size(-1) : 1); }

}  // namespace anyattn::core

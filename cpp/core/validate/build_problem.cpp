#include "core/validate/build_problem.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "core/problem/require.h"
#include "core/validate/qkv.h"

namespace anyattn::core {
namespace {

/// A cap beyond this is held to it, so that a score over the cap stays within float32's range.
constexpr double kLargestSoftcap = 0x1p100;

constexpr size_t kUsualTensors = 12;

enum class Access : uint8_t { kRead, kWrite };

/// Checks each further tensor of a call as it is added, and turns the whole into a workload.
class Builder {
 public:
  Builder(const Inputs& in, Pass pass) : in_(in), workload_{.device = in.q.device()} {
    bound_.reserve(kUsualTensors);
    for (const int64_t size : in.batch) axes_.push_back({.size = size});
    Problem& p = workload_.problem;
    p.pass = pass;
    p.heads = in.q.size(kHead);
    p.kv_heads = in.k.size(kHead);
    p.queries = static_cast<int32_t>(in.q.size(kToken));
    p.keys = static_cast<int32_t>(in.keys());
    p.dim = static_cast<int32_t>(in.q.size(kColumn));
    p.value_dim = static_cast<int32_t>(in.v.size(kColumn));

    const Options& options = in.options;
    const auto* q_offset = std::get_if<int64_t>(&options.q_offset);
    p.scale =
        options.scale.value_or(1 / std::sqrt(p.dim)) * in.q_descales.number * in.k_descales.number;
    workload_.max_seqlen_q = std::min<int64_t>(options.max_seqlen_q.value_or(0), p.queries);
    workload_.max_seqlen_k = std::min<int64_t>(options.max_seqlen_k.value_or(0), p.keys);
    workload_.sm_margin = options.sm_margin;
    p.v_descale = in.v_descales.number;
    p.has_v_dim = options.v_dim.has_value();
    p.deterministic = options.deterministic;
    p.tf32 = options.precision == Precision::kTf32;
    p.num_splits = pass == Pass::kForward ? options.num_splits.value_or(0) : 0;
    p.batch_invariant = pass == Pass::kForward && options.batch_invariant;
    p.has_q_offset = q_offset != nullptr;
    p.q_offset = p.has_q_offset ? *q_offset : 0;
    p.window = {
        .left = options.window.left.value_or(WindowBounds::kUnlimited),
        .right = options.causal ? 0 : options.window.right.value_or(WindowBounds::kUnlimited)};

    bind_rows(&Problem::q, in.q, Access::kRead);
    if (in.page_table) {
      bind_pages(*in.page_table);
    } else {
      bind_rows(&Problem::k, in.k, Access::kRead);
      bind_rows(&Problem::v, in.v, Access::kRead);
    }
    for (const IndexOption& option : in.indices) {
      const bool along_tokens = option.is_offsets();
      bind(option.operand, option.tensor, Access::kRead, along_tokens ? 1 : 0,
           {.token = along_tokens ? option.tensor.stride(0) : 0});
    }
    bind_score_options();
    if (in.score_options.indices) bind_key_lists(*in.score_options.indices);
    if (options.dropout > 0) bind_dropout();
  }

  /// out, or its gradient or tangent.
  void add_like_out(Member operand, const Tensor& tensor, Access access) {
    require<TypeError>(tensor.dtype() == in_.dtype || tensor.dtype() == DType::kFloat32,
                       tensor.name(), "'s dtype is ", tensor.type_name(),
                       "; with this q it must be ", TypeName{to_dlpack(in_.dtype)}, " or float32.");
    check(tensor, in_.out_shape(), access);
    bind_rows(operand, tensor, access);
  }

  /// lse, its gradient or tangent, or max.
  void add_like_lse(Member operand, const Tensor& tensor, Access access) {
    check_dtype(tensor, in_.lse_dtype());
    check(tensor, in_.lse_shape(), access);
    bind(operand, tensor, access, 2, strides_of_lse(tensor));
  }

  void add_gradients(const Backward& call) {
    const auto add = [&](Member operand, const char* name, const DLTensor* given,
                         const std::optional<Tensor>& of, auto bind_as) {
      if (given == nullptr) return;
      if (!of) fail(name, " is asked for, but the options have no ", name + 1, ".");
      const Tensor tensor(name, given);
      check_dtype(tensor, of->dtype().value_or(in_.dtype));
      check(tensor, shape_of(*of), Access::kWrite);
      (this->*bind_as)(operand, tensor, Access::kWrite);
    };
    add(&Problem::dq, "dq", call.dq, in_.q, &Builder::bind_rows);
    add(&Problem::dk, "dk", call.dk, in_.k, &Builder::bind_rows);
    if (in_.options.v_dim) {
      require(call.dv == nullptr, "dv is asked for, but with v_dim it is added into dk.");
      if (call.dk != nullptr) bind_rows(&Problem::dv, {"dk", call.dk}, Access::kWrite);
    }
    add(&Problem::dv, "dv", call.dv, in_.v, &Builder::bind_rows);
    add(&Problem::dbias, "dbias", call.dbias, in_.score_options.bias, &Builder::bind_scores);
    add(&Problem::dsinks, "dsinks", call.dsinks, in_.score_options.sinks, &Builder::bind_heads);
  }

  void add_tangents(const Jvp& call) {
    const auto add = [&](Member operand, const char* name, const DLTensor* given,
                         const Tensor& of) {
      if (given == nullptr) return;
      const Tensor tensor(name, given);
      check_dtype(tensor, in_.dtype);
      check(tensor, shape_of(of), Access::kRead);
      bind_rows(operand, tensor, Access::kRead);
    };
    add(&Problem::tq, "tq", call.tq, in_.q);
    add(&Problem::tk, "tk", call.tk, in_.k);
    if (in_.options.v_dim) {
      require(call.tv == nullptr, "tv is given, but with v_dim it is the start of tk.");
      if (call.tk != nullptr) bind_rows(&Problem::tv, {"tk", call.tk}, Access::kRead);
    }
    add(&Problem::tv, "tv", call.tv, in_.v);
  }

  Workload finish() && {
    workload_.set_batch(std::move(axes_));
    if (in_.page_table) {
      workload_.problem.k.strides.batch.inner = in_.k.stride(0);
      workload_.problem.v.strides.batch.inner = in_.v.stride(0);
    }
    return std::move(workload_);
  }

 private:
  /// Outputs are added after all inputs, so each is compared with everything before it.
  void check(const Tensor& tensor, const std::vector<int64_t>& shape, Access access) const {
    require(std::ranges::equal(tensor.shape().sizes, shape), tensor.name(), " has shape ",
            tensor.shape(), "; it must be ", Shape{shape}, ". ", in_);
    in_.check_placement(tensor);
    if (access == Access::kRead) return;
    check_writable(tensor, bound_);
  }

  /// `tensor`'s batch axes come before its last `trailing` ones, and line up from the right, but
  /// for the call's last `skipped`.
  void bind(Member operand, const Tensor& tensor, Access access, int trailing, Strides strides,
            int skipped = 0) {
    bound_.push_back(tensor);
    if (tensor.data() == nullptr && !tensor.empty() && workload_.lacks_memory == nullptr) {
      workload_.lacks_memory = tensor.name();
    }
    if (access == Access::kWrite && tensor.empty()) return;  // nothing to write
    workload_.problem.*operand = {tensor.data(), strides, tensor.dtype().value_or(DType{}), true};
    auto axis = axes_.rbegin() + skipped;
    for (int mine = tensor.rank() - trailing - 1; mine >= 0; --mine, ++axis) {
      axis->strides[index_of(operand)] = tensor.stride(mine);
    }
  }

  void bind_rows(Member operand, const Tensor& tensor, Access access) {
    bind(operand, tensor, access, 3, strides_of_rows(tensor));
  }

  void bind_scores(Member operand, const Tensor& tensor, Access access) {
    bind(operand, tensor, access, 3, {{}, tensor.stride(-2), tensor.stride(-3), tensor.stride(-1)});
  }

  void bind_heads(Member operand, const Tensor& tensor, Access access) {
    bind(operand, tensor, access, 1, {.head = tensor.stride(-1)});
  }

  void bind_tokens(Member operand, const Tensor& tensor, Access access) {
    bind(operand, tensor, access, 1, {.token = tensor.stride(-1)});
  }

  void bind_draft_mask(Member operand, const Tensor& tensor, Access access) {
    bind(operand, tensor, access, 2, {.token = tensor.stride(-2), .column = tensor.stride(-1)});
    workload_.problem.draft_keys = static_cast<int32_t>(tensor.size(-1));
  }

  /// Even with no entries, since then no query sees a key. A block that is longer than all the
  /// tokens means the same as one that is as long, but moves the later entries' keys in the sums.
  void bind_key_lists(const Tensor& indices) {
    bind_rows(&Problem::indices, indices, Access::kRead);
    Problem& p = workload_.problem;
    const int64_t longest = std::max(p.keys, p.batch_invariant ? 1 << 16 : 0);
    p.lists = {.length = static_cast<int32_t>(indices.size(kColumn)),
               .heads = Divisor(p.heads / std::max<int64_t>(indices.size(kHead), 1)),
               .query_block = Divisor(std::min<int64_t>(in_.options.block_size.queries, p.queries)),
               .key_block = Divisor(std::min<int64_t>(in_.options.block_size.keys, longest))};
  }

  void bind_pages(const Tensor& table) {
    bind(&Problem::k, in_.k, Access::kRead, 4, strides_of_rows(in_.k));
    bind(&Problem::v, in_.v, Access::kRead, 4, strides_of_rows(in_.v));
    bind_tokens(&Problem::page_table, table, Access::kRead);
    Problem& p = workload_.problem;
    p.pages = {in_.k.size(0), static_cast<int32_t>(in_.k.size(kToken))};
    if (p.pages.count == 0) p.keys = 0;  // no page number could be clamped
  }

  void bind_score_options() {
    // An empty one belongs to no score.
    const auto add = [&](Member operand, const std::optional<Tensor>& tensor, auto bind_as) {
      if (tensor && !tensor->empty()) (this->*bind_as)(operand, *tensor, Access::kRead);
    };
    const ScoreOptions& score_options = in_.score_options;
    add(&Problem::bias, score_options.bias, &Builder::bind_scores);
    add(&Problem::mask, score_options.mask, &Builder::bind_scores);
    add(&Problem::draft_mask, score_options.draft_mask, &Builder::bind_draft_mask);
    add(&Problem::range_starts, score_options.range_start, &Builder::bind_tokens);
    add(&Problem::range_ends, score_options.range_end, &Builder::bind_tokens);
    add(&Problem::alibi_slopes, score_options.alibi_slopes, &Builder::bind_heads);
    add(&Problem::sinks, score_options.sinks, &Builder::bind_heads);
    add(&Problem::q_descales, in_.q_descales.tensor, &Builder::bind_heads);
    add(&Problem::k_descales, in_.k_descales.tensor, &Builder::bind_heads);
    add(&Problem::v_descales, in_.v_descales.tensor, &Builder::bind_heads);
    add(&Problem::dropout_offsets, score_options.dropout_offset, &Builder::bind_tokens);
    Problem& p = workload_.problem;
    p.flat_bias = p.bias.present && p.bias.strides.column == 0;
    p.chunk = in_.options.chunk.value_or(0);
    p.softcap = std::min(in_.options.softcap.value_or(0), kLargestSoftcap);
  }

  /// Sequences are numbered in row-major order, along the axes that the seed does not have.
  void bind_dropout() {
    const Options& options = in_.options;
    Dropout& dropout = workload_.problem.dropout;
    dropout.rate = options.dropout;
    if (const auto* offset = std::get_if<DropoutOffset>(&options.dropout_offset))
      dropout.offset = *offset;
    auto numbered = static_cast<int>(axes_.size());
    if (const std::optional<Tensor>& seed = in_.score_options.seed) {
      numbered -= seed->rank() - 1;
      bind(&Problem::seeds, *seed, Access::kRead, 1, {.token = seed->stride(-1)}, numbered);
    } else {
      dropout.seed = std::get<int64_t>(options.seed);
    }
    int64_t step = 1;
    for (auto axis = axes_.rbegin(); numbered-- > 0; step *= axis++->size)
      axis->strides[index_of(&Problem::numbering)] = step;
  }

  const Inputs& in_;
  Workload workload_;
  std::vector<BatchAxis> axes_;
  std::vector<Tensor> bound_;
};

void refuse_inference(const Inputs& in, Pass pass) {
  const char* derivative = pass == Pass::kJvp ? "forward mode" : "backward pass";
  require<UnsupportedError>(!in.page_table, "a call with page_table has no ", derivative,
                            ". To train, gather the pages into k and v first.");
  require<UnsupportedError>(!in.score_options.draft_mask, "a call with draft_mask has no ",
                            derivative, ". To train, use mask.");
  require<UnsupportedError>(in.k.dtype() != DType::kFloat8, "k is float8, which has no ",
                            derivative,
                            ". To train, cast q, k and v to bfloat16, times their descales.");
  require<UnsupportedError>(pass != Pass::kJvp || !in.score_options.indices,
                            "a call with indices has no forward mode. Use mask, or reverse mode.");
}

}  // namespace

OutputLayouts output_layouts(const Forward& call) {
  const Inputs in(call.q, call.k, call.v, call.options);
  return {dense("out", in.dtype, in.out_shape(), &in.q),
          dense("lse", in.lse_dtype(), in.lse_shape())};
}

GradientLayouts output_layouts(const Backward& call) {
  const Inputs in(call.q, call.k, call.v, call.options);
  refuse_inference(in, Pass::kBackward);
  const auto like = [&](const Tensor& input) {
    return dense(input.name(), input.dtype().value_or(in.dtype), shape_of(input), &input);
  };
  GradientLayouts layouts{like(in.q), like(in.k), in.options.v_dim ? Layout{} : like(in.v)};
  if (in.score_options.bias) layouts.dbias = like(*in.score_options.bias);
  if (in.score_options.sinks) layouts.dsinks = like(*in.score_options.sinks);
  return layouts;
}

OutputLayouts output_layouts(const Jvp& call) {
  const Inputs in(call.q, call.k, call.v, call.options);
  refuse_inference(in, Pass::kJvp);
  const Tensor out("out", call.out), lse("lse", call.lse);
  return {dense("tout", out.dtype().value_or(in.dtype), shape_of(out), &out),
          dense("tlse", in.lse_dtype(), shape_of(lse), &lse)};
}

Workload validate(const Forward& call) {
  const Inputs in(call.q, call.k, call.v, call.options);
  Builder builder(in, Pass::kForward);
  builder.add_like_out(&Problem::out, {"out", call.out}, Access::kWrite);
  if (call.lse != nullptr) builder.add_like_lse(&Problem::lse, {"lse", call.lse}, Access::kWrite);
  if (call.max != nullptr)
    builder.add_like_lse(&Problem::row_max, {"max", call.max}, Access::kWrite);
  return std::move(builder).finish();
}

Workload validate(const Backward& call) {
  const Inputs in(call.q, call.k, call.v, call.options);
  refuse_inference(in, Pass::kBackward);
  Builder builder(in, Pass::kBackward);
  builder.add_like_out(&Problem::dout, {"dout", call.dout}, Access::kRead);
  builder.add_like_out(&Problem::out, {"out", call.out}, Access::kRead);
  builder.add_like_lse(&Problem::lse, {"lse", call.lse}, Access::kRead);
  if (call.dlse != nullptr)
    builder.add_like_lse(&Problem::dlse, {"dlse", call.dlse}, Access::kRead);
  builder.add_gradients(call);
  return std::move(builder).finish();
}

Workload validate(const Jvp& call) {
  const Inputs in(call.q, call.k, call.v, call.options);
  refuse_inference(in, Pass::kJvp);
  Builder builder(in, Pass::kJvp);
  builder.add_like_out(&Problem::out, {"out", call.out}, Access::kRead);
  builder.add_like_lse(&Problem::lse, {"lse", call.lse}, Access::kRead);
  builder.add_tangents(call);
  builder.add_like_out(&Problem::tout, {"tout", call.tout}, Access::kWrite);
  if (call.tlse != nullptr)
    builder.add_like_lse(&Problem::tlse, {"tlse", call.tlse}, Access::kWrite);
  return std::move(builder).finish();
}

}  // namespace anyattn::core

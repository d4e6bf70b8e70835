#include "core/validate.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <numeric>

#include "core/overlap.h"
#include "core/require.h"
#include "core/tensor.h"

namespace anyattn::core {
namespace {

// The axes of q, k, v and out.
constexpr int kToken = -3, kHead = -2, kColumn = -1;
constexpr int64_t kLongestAxis = std::numeric_limits<int32_t>::max();

std::optional<Tensor> optional_tensor(const char* name, const DLTensor* tensor) {
  if (tensor == nullptr) return std::nullopt;
  return Tensor(name, tensor);
}

const DLTensor* q_offsets_of(const Options& options) {
  const auto* tensor = std::get_if<const DLTensor*>(&options.q_offset);
  return tensor != nullptr ? *tensor : nullptr;
}

/// q, k, v and the options, checked on construction.
struct Inputs {
  Tensor q, k, v;
  std::optional<Tensor> q_offsets;
  DType dtype;

  explicit Inputs(const Forward& call);

  [[nodiscard]] int batch_rank() const { return q.rank() - 3; }
  [[nodiscard]] Shape batch() const { return {q.shape().sizes.first(batch_rank())}; }
};

/// The end of most messages about shapes.
std::ostream& operator<<(std::ostream& out, const Inputs& in) {
  return out << "Got q " << in.q.shape() << ", k " << in.k.shape() << " and v " << in.v.shape()
             << ", read as (*batch, seq, heads, dim).";
}

DType checked_dtype(const Tensor& q, const Tensor& k, const Tensor& v) {
  const std::optional<DType> dtype = q.dtype();
  if (!dtype || dtype == DType::kInt32 || dtype == DType::kInt64) {
    fail<TypeError>("q is ", q.type_name(),
                    "; it must be float16, bfloat16, float32 or float64. Cast q, k and v.");
  }
  for (const Tensor& other : {k, v}) {
    require<TypeError>(other.dtype() == dtype, other.name(), " is ", other.type_name(),
                       " but q is ", q.type_name(),
                       "; q, k and v must have the same dtype. Cast them to one.");
  }
  return *dtype;
}

void check_placement(const Tensor& tensor, const Tensor& q) {
  const DLDevice device = tensor.device(), expected = q.device();
  require(device.device_type == expected.device_type && device.device_id == expected.device_id,
          tensor.name(), " is on ", DeviceName{device}, " but q is on ", DeviceName{expected},
          "; all arrays must be on one device. Move ", tensor.name(), " there.");
}

void check_aligned(const Tensor& tensor) {
  require(reinterpret_cast<uintptr_t>(tensor.data()) % tensor.element_bytes() == 0, tensor.name(),
          "'s address is not a multiple of its element size, ", tensor.element_bytes(),
          " bytes. Use a fresh array.");
}

void check_shapes(const Inputs& in) {
  const auto& [q, k, v, q_offsets, dtype] = in;
  require(q.rank() >= 3, "q has ", q.rank(), " axes; it needs at least 3. ", in,
          " For one head, add an axis of size 1 before the last.");
  for (const Tensor& other : {k, v}) {
    require(other.rank() == q.rank(), other.name(), " has ", other.rank(), " axes but q has ",
            q.rank(), "; they must have the same rank. ", in,
            " To share it across a batch axis, give it that axis with size 1.");
    for (int axis = 0; axis < in.batch_rank(); ++axis) {
      require(other.size(axis) == q.size(axis) || other.size(axis) == 1, other.name(),
              "'s batch axis ", axis, " has size ", other.size(axis), "; it must be q's, ",
              q.size(axis), ", or 1. ", in);
    }
  }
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

void check_q_offsets(const Tensor& offsets, const Inputs& in) {
  require<TypeError>(offsets.dtype() == DType::kInt32 || offsets.dtype() == DType::kInt64,
                     "q_offset is ", offsets.type_name(), "; it must be int32 or int64.");
  bool broadcasts = offsets.rank() <= in.batch_rank();
  for (int axis = -1; broadcasts && axis >= -offsets.rank(); --axis) {
    broadcasts = offsets.size(axis) == 1 || offsets.size(axis) == in.q.size(axis - 3);
  }
  require(broadcasts, "q_offset has shape ", offsets.shape(),
          "; it must be one integer, or broadcast to the batch shape ", in.batch(), ".");
  check_placement(offsets, in.q);
  check_aligned(offsets);
}

void check_options(const Options& options) {
  const double scale = options.scale.value_or(1);
  require(std::isfinite(scale), "scale is ", scale, "; it must be finite.");
  for (const auto& [name, side] :
       {std::pair{"left", options.window.left}, {"right", options.window.right}}) {
    require(side.value_or(0) >= 0, "window's ", name, " side is ", side.value_or(0),
            "; it must not be negative. For no limit on a side write None (C++: std::nullopt).");
  }
}

Inputs::Inputs(const Forward& call)
    : q("q", call.q),
      k("k", call.k),
      v("v", call.v),
      q_offsets(optional_tensor("q_offset", q_offsets_of(call.options))),
      dtype(checked_dtype(q, k, v)) {
  for (const Tensor& input : {q, k, v}) {
    check_placement(input, q);
    if (q.device().device_type != kDLCPU) check_aligned(input);
  }
  check_shapes(*this);
  if (q_offsets) check_q_offsets(*q_offsets, *this);
  check_options(call.options);
}

std::vector<int64_t> out_shape(const Inputs& in) {
  std::vector<int64_t> shape(in.q.shape().sizes.begin(), in.q.shape().sizes.end());
  shape.back() = in.v.size(kColumn);
  return shape;
}

std::vector<int64_t> lse_shape(const Inputs& in) {
  std::vector<int64_t> shape(in.q.shape().sizes.begin(), in.q.shape().sizes.end() - 1);
  std::iter_swap(shape.rbegin(), shape.rbegin() + 1);
  return shape;
}

DType lse_dtype(const Inputs& in) {
  return in.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

/// Axes from outermost to innermost. Those that do not step through memory keep their place.
std::vector<int> memory_order(const Tensor& tensor) {
  std::vector<int> order(tensor.rank());
  std::iota(order.begin(), order.end(), 0);
  const auto step = [&](int axis) { return std::abs(tensor.stride(axis)); };
  for (auto a = order.begin(); a != order.end(); ++a) {
    for (auto b = a + 1; b != order.end(); ++b) {
      if (step(*a) != 0 && step(*a) < step(*b)) std::iter_swap(a, b);
    }
  }
  return order;
}

Layout dense(const char* name, DType dtype, std::vector<int64_t> shape,
             std::span<const int> order) {
  const DLTensor sized{.ndim = static_cast<int>(shape.size()), .shape = shape.data()};
  [[maybe_unused]] const Tensor within_limits(name, &sized);
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    strides[*axis] = stride;
    stride *= std::max<int64_t>(shape[*axis], 1);
  }
  return {to_dlpack(dtype), std::move(shape), std::move(strides)};
}

void check_output(const Tensor& output, const std::vector<int64_t>& shape, const Inputs& in) {
  require(std::ranges::equal(output.shape().sizes, shape), output.name(), " has shape ",
          output.shape(), "; it must be ", Shape{shape}, ". ", in);
  check_placement(output, in.q);
  check_aligned(output);
  require(!may_overlap_itself(output), output.name(),
          "'s elements overlap in memory, as a broadcast array's do. Pass a dense array.");
}

void check_disjoint(const Tensor& output, const Tensor& other) {
  require(!may_overlap(output, other), output.name(), " overlaps ", other.name(),
          " in memory; attention does not work in place. Give it memory of its own.");
}

void check_outputs(const Tensor& out, const std::optional<Tensor>& lse, const Inputs& in) {
  require<TypeError>(out.dtype() == in.dtype || out.dtype() == DType::kFloat32, "out's dtype is ",
                     out.type_name(), "; out (or out_dtype) must be q's dtype, ", in.q.type_name(),
                     ", or float32.");
  check_output(out, out_shape(in), in);
  if (lse) {
    require<TypeError>(lse->dtype() == lse_dtype(in), "lse is ", lse->type_name(), "; it must be ",
                       TypeName{to_dlpack(lse_dtype(in))}, ".");
    check_output(*lse, lse_shape(in), in);
    check_disjoint(*lse, out);
  }
  for (const std::optional<Tensor>& input : {{in.q}, {in.k}, {in.v}, in.q_offsets}) {
    if (input) check_disjoint(out, *input);
    if (input && lse) check_disjoint(*lse, *input);
  }
}

/// Fills in a workload's operands, and gathers their strides along q's batch axes.
class Binder {
 public:
  Binder(Problem& problem, Shape batch) : problem_(problem) {
    for (const int64_t size : batch.sizes) axes_.push_back({.size = size});
  }

  /// `tensor`'s batch axes come before its last `trailing` ones, and line up from the right.
  void bind(Operand Problem::* member, const Tensor& tensor, int trailing, Strides strides) {
    problem_.*member = {tensor.data(), strides, tensor.dtype().value_or(DType{}), true};
    auto axis = axes_.rbegin();
    for (int mine = tensor.rank() - trailing - 1; mine >= 0; --mine, ++axis) {
      axis->strides[index_of(member)] = tensor.stride(mine);
    }
  }

  void bind_rows(Operand Problem::* member, const Tensor& tensor) {
    bind(member, tensor, 3,
         {{}, tensor.stride(kToken), tensor.stride(kHead), tensor.stride(kColumn)});
  }

  std::vector<BatchAxis> axes() && { return std::move(axes_); }

 private:
  Problem& problem_;
  std::vector<BatchAxis> axes_;
};

}  // namespace

OutputLayouts output_layouts(const Forward& call) {
  const Inputs in(call);
  std::vector<int> row_major(in.q.rank() - 1);
  std::iota(row_major.begin(), row_major.end(), 0);
  return {dense("out", in.dtype, out_shape(in), memory_order(in.q)),
          dense("lse", lse_dtype(in), lse_shape(in), row_major)};
}

Workload validate(const Forward& call) {
  const Inputs in(call);
  const Tensor out("out", call.out);
  const std::optional<Tensor> lse = optional_tensor("lse", call.lse);
  check_outputs(out, lse, in);

  Workload workload{.device = in.q.device()};
  Problem& p = workload.problem;
  p.heads = in.q.size(kHead);
  p.kv_heads = in.k.size(kHead);
  p.queries = static_cast<int32_t>(in.q.size(kToken));
  p.keys = static_cast<int32_t>(in.k.size(kToken));
  p.dim = static_cast<int32_t>(in.q.size(kColumn));
  p.value_dim = static_cast<int32_t>(in.v.size(kColumn));

  const Options& options = call.options;
  const auto* q_offset = std::get_if<int64_t>(&options.q_offset);
  p.scale = options.scale.value_or(1 / std::sqrt(p.dim));
  p.q_offset = q_offset != nullptr ? *q_offset : p.keys - p.queries;
  p.reach = {.left = options.window.left.value_or(Reach::kUnlimited),
             .right = options.causal ? 0 : options.window.right.value_or(Reach::kUnlimited)};

  Binder binder(p, in.batch());
  binder.bind_rows(&Problem::q, in.q);
  binder.bind_rows(&Problem::k, in.k);
  binder.bind_rows(&Problem::v, in.v);
  binder.bind_rows(&Problem::out, out);
  if (lse) binder.bind(&Problem::lse, *lse, 2, {.token = lse->stride(-1), .head = lse->stride(-2)});
  if (in.q_offsets) binder.bind(&Problem::q_offsets, *in.q_offsets, 0, {});
  workload.set_batch(std::move(binder).axes());
  return workload;
}

void require_memory(const Forward& call) {
  for (const auto& [name, tensor] : {std::pair{"q", call.q},
                                     {"k", call.k},
                                     {"v", call.v},
                                     {"out", call.out},
                                     {"lse", call.lse},
                                     {"q_offset", q_offsets_of(call.options)}}) {
    require(tensor == nullptr || tensor->data != nullptr || Tensor(name, tensor).empty(), name,
            "'s data pointer is null.");
  }
}

}  // namespace anyattn::core

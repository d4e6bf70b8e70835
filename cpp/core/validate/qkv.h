// The checks that both passes share: q, k, v and the options.
#pragma once

#include <optional>
#include <ostream>
#include <vector>

#include "anyattn/attention.h"
#include "core/problem/problem.h"
#include "core/validate/score_options.h"
#include "core/validate/tensor.h"
#include "core/validate/tensor_rules.h"

namespace anyattn::core {

/// An option that is an array of integers.
struct IndexOption {
  Tensor tensor;
  Member operand;

  [[nodiscard]] bool is_offsets() const {
    return operand == &Problem::cu_seqlens_q || operand == &Problem::cu_seqlens_k;
  }
};

/// v under `v_dim`: a view of the first columns of k. Otherwise it is the caller's v.
class Values {
 public:
  Values(const DLTensor* k_tensor, const DLTensor* v_tensor, std::optional<int64_t> v_dim);
  Values(const Values&) = delete;
  Values& operator=(const Values&) = delete;

  [[nodiscard]] Tensor tensor() const { return {"v", tensor_}; }

 private:
  std::vector<int64_t> shape_, strides_;
  DLTensor view_{};
  const DLTensor* tensor_;
};

/// Checked on construction.
struct Inputs {
  Values values;
  Tensor q, k, v;
  const Options& options;
  DType dtype;  ///< q's, or bfloat16 if that is float8
  std::vector<IndexOption> indices;
  std::optional<Tensor> page_table;
  std::vector<int64_t> batch;  ///< With a varlen side, the number of sequences
  ScoreOptions score_options;
  Descales q_descales, k_descales, v_descales;

  Inputs(const DLTensor* q_tensor, const DLTensor* k_tensor, const DLTensor* v_tensor,
         const Options& given);

  [[nodiscard]] std::vector<int64_t> out_shape() const;
  [[nodiscard]] std::vector<int64_t> lse_shape() const { return lse_shape_for(q.shape().sizes); }
  [[nodiscard]] DType lse_dtype() const { return lse_dtype_for(dtype); }
  /// The size of the keys' token axis, or in a paged cache the most that a sequence can have.
  [[nodiscard]] int64_t keys() const;

  void check_placement(const Tensor& tensor) const { core::check_placement(tensor, q); }
  void check_integers(const Tensor& tensor) const { core::check_integers(tensor, q); }
};

/// The end of most messages about shapes.
std::ostream& operator<<(std::ostream& out, const Inputs& in);

}  // namespace anyattn::core

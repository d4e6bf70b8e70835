// The checks that both passes share: q, k, v and the options.
#pragma once

#include <optional>
#include <ostream>
#include <vector>

#include "anyattn/attention.h"
#include "core/problem.h"
#include "core/scoring.h"
#include "core/tensor.h"

namespace anyattn::core {

/// The axes of q, k, v, out and their gradients.
inline constexpr int kToken = -3, kHead = -2, kColumn = -1;

/// An option that is an array of integers.
struct IndexOption {
  Tensor tensor;
  Member operand;

  [[nodiscard]] bool is_offsets() const {
    return operand == &Problem::cu_seqlens_q || operand == &Problem::cu_seqlens_k;
  }
};

/// Checked on construction.
struct Inputs {
  Tensor q, k, v;
  const Options& options;
  DType dtype;
  std::vector<IndexOption> indices;
  std::vector<int64_t> batch;  ///< With a packed side, the number of sequences
  Scoring scoring;

  Inputs(const DLTensor* q_tensor, const DLTensor* k_tensor, const DLTensor* v_tensor,
         const Options& given);

  [[nodiscard]] std::vector<int64_t> out_shape() const;
  [[nodiscard]] std::vector<int64_t> lse_shape() const;
  [[nodiscard]] DType lse_dtype() const;

  /// Checks that another tensor of the call is on q's device, and at an address fit for its type.
  void check_placement(const Tensor& tensor) const;
  /// The same, and that it holds int32 or int64.
  void check_integers(const Tensor& tensor) const;
};

/// The end of most messages about shapes.
std::ostream& operator<<(std::ostream& out, const Inputs& in);

}  // namespace anyattn::core

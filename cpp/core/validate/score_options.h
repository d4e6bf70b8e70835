// The checks of the options that change the scores.
#pragma once

#include <optional>

#include "core/validate/tensor.h"

namespace anyattn::core {

struct Inputs;

/// Those of them that are tensors. Without dropout there is no seed or offset.
struct ScoreOptions {
  std::optional<Tensor> bias, mask, draft_mask, range_start, range_end, alibi_slopes, sinks;
  std::optional<Tensor> seed, dropout_offset;
  std::optional<Tensor> indices;
};

/// `in` must have its q, k, v and batch checked.
ScoreOptions check_score_options(const Inputs& in);

}  // namespace anyattn::core

// The kernel behind support/row_max.h. Only support/kernels.cu includes this.
#pragma once

#include <cmath>

#include "support/chunks.cuh"
#include "support/row_max.h"

namespace anyattn::support {
namespace {

struct ClearRowMax {
  core::Operand row_max;

  __device__ void operator()(const Chunk& at) const {
    *row_max.row_of<float>(at.batch, at.token, at.head) = -INFINITY;
  }
};

}  // namespace

void clear_row_max(const core::Launch& launch) {
  const core::Problem& p = launch.problem;
  if (p.row_max.present)
    for_each_chunk(p.each_query(1), launch.device, launch.context, ClearRowMax{p.row_max});
}

}  // namespace anyattn::support

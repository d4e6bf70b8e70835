// The kernels behind support/lse_delta.h. Only support/kernels.cu includes this.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "attention/gradient.cuh"
#include "attention/real.cuh"
#include "support/chunks.cuh"
#include "support/lse_delta.h"

namespace anyattn::support {
namespace {

/// Padding gets an LSE and a delta too, of whatever it holds. A kernel that loads them masks those
/// rows.
template <class T>
struct Summarise {
  /// A Chunk's token counts runs of so many. With one, a thread would spend longer on its addresses
  /// than on its loads.
  static constexpr int kTokens = 8 / sizeof(T);

  core::Operand dout, out, lse, dlse, lse_delta;
  int queries, columns;
  int lanes;  // of a row: a power of 2, from kTokens to a warp
  bool out_is_like_dout;

  __device__ void add_products(const Chunk& at, float (&sums)[kTokens]) const {
    const int first = static_cast<int>(at.token) * kTokens;
    const T* douts = dout.row_of<T>(at.batch, first, at.head) + at.column;
    const int64_t outs = out.offset(at.batch, first, at.head) + at.column * out.strides.column;
    if (out_is_like_dout && at.column + kChunk <= columns) {
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        const int down = min(i, queries - 1 - first);  // a branch would keep the loads apart
        const auto a = *reinterpret_cast<const Elements<T>*>(douts + down * dout.strides.token);
        const auto b = *reinterpret_cast<const Elements<T>*>(reinterpret_cast<const T*>(out.data) +
                                                             outs + down * out.strides.token);
#pragma unroll
        for (int j = 0; j < kChunk; ++j)
          sums[i] += static_cast<float>(a.values[j]) * static_cast<float>(b.values[j]);
      }
      return;
    }
#pragma unroll 1
    for (int j = 0; j < kChunk && at.column + j < columns; ++j) {
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        const int down = min(i, queries - 1 - first);
        const int64_t index = outs + down * out.strides.token + j * out.strides.column;
        const float value = out.dtype == core::DType::kFloat32
                                ? reinterpret_cast<const float*>(out.data)[index]
                                : static_cast<float>(reinterpret_cast<const T*>(out.data)[index]);
        sums[i] += value * static_cast<float>(douts[down * dout.strides.token + j]);
      }
    }
  }

  /// A row's first lanes each finish one of the tokens.
  __device__ void operator()(Chunk at) const {
    const int place = static_cast<int>(at.column) / kChunk;
    const int64_t token = at.token * kTokens + place;
    const bool finishes = place < kTokens && token < queries;
    const auto scalar = [&](const core::Operand& tensor) {
      return tensor.present && finishes ? *tensor.row_of<float>(at.batch, token, at.head) : 0;
    };
    float log_sum = scalar(lse), delta = -scalar(dlse), sums[kTokens] = {};
#pragma unroll 1
    for (; at.column < columns; at.column += kChunk * isa::kLanes) add_products(at, sums);
    const isa::Lanes row_lanes = isa::kAllLanes >> (isa::kLanes - lanes)
                                                       << (isa::lane_index() & -lanes);
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
#pragma unroll
      for (float& sum : sums) sum += isa::shuffle_xor(sum, step, row_lanes);
    }
    if (!finishes) return;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) delta += i == place ? sums[i] : 0;
    // A query that sees no key has no gradient, whatever arrives at its results.
    if (log_sum == -INFINITY) log_sum = INFINITY, delta = 0;
    auto* mine =
        reinterpret_cast<attention::LseDelta*>(lse_delta.row_of<float>(at.batch, token, at.head));
    for (int back = 0; back < 2 && back <= token; ++back) {
      mine[-back].lse_log2[back] = log_sum * std::numbers::log2e_v<float>;
      mine[-back].delta[back] = delta;
    }
    if (token == queries - 1) mine->lse_log2[1] = mine->delta[1] = 0;
  }
};

template <class T>
void summarise(const core::Launch& launch) {
  constexpr int kTokens = Summarise<T>::kTokens;
  const core::Problem& p = launch.problem;
  const int lanes = static_cast<int>(std::bit_ceil<uint32_t>(
      std::clamp(core::ceil_div(p.value_dim, kChunk), int{kTokens}, int{isa::kLanes})));
  if (p.batch.product() == 0) return;
  const bool alike = p.out.dtype == p.dout.dtype && p.out.fits_tensor_map(p.value_dim);
  core::Extents runs = p.each_query(lanes * kChunk);
  runs.token = core::ceil_div<int64_t>(runs.token, kTokens);
  for_each_chunk(runs, launch.device, launch.context,
                 Summarise<T>{p.dout, p.out, p.lse, p.dlse, p.lse_delta, p.queries, p.value_dim,
                              lanes, alike});
}

}  // namespace

void compute_lse_delta(const core::Launch& launch) {
  attention::with_input_type(launch.problem.q.dtype, [&]<class T>(T) { summarise<T>(launch); });
}

}  // namespace anyattn::support

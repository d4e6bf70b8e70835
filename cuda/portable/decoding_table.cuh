// The kernels that decode, and how they are launched. Listing a row builds its kernel.
#pragma once

#include <algorithm>
#include <cstddef>

#include "portable/decoding.cuh"
#include "portable/helpers/pieces.h"
#include "runtime/launch.cuh"

namespace anyattn::portable {

template <class Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kResidents)
    decode(const __grid_constant__ typename Config::Params p) {
  extern __shared__ __align__(128) std::byte memory[];
  typename Config::Job job;
  DecodeBlock<Config>(p, job).run(*reinterpret_cast<typename DecodeBlock<Config>::Shared*>(memory));
}

template <class Config>
void launch_decoding(const core::Launch& launch) {
  const runtime::OnDevice current(launch.device);
  list_pieces(launch);
  runtime::launch<decode<Config>>(
      {launch.device, launch.context.stream, launch.queries.workers, Config::kThreads,
       sizeof(typename DecodeBlock<Config>::Shared), 1, true},
      typename Config::Params(launch));
  join_pieces(launch);
}

template <class T, class Cached, int kDim, Shape kShape, class Kind = Decoding>
constexpr core::Kernel decoding(int saturating, double speed = 1) {
  using Config = Decode<T, Cached, kDim, Kind, kShape>;
  constexpr const char* kFamilies[2][2] = {
      {"portable_forward_decoding", "portable_forward_decoding_float8"},
      {"portable_forward_latent", "portable_forward_latent_float8"}};
  return {.family = kFamilies[Config::kValuesInKeys][Config::kFloat8],
          .dtype = attention::kDTypeOf<T>,
          .float8 = Config::kFloat8 ? core::Float8::kKeysAndValues : core::Float8::kNothing,
          .max_dim = kDim,
          .max_value_dim = Config::kResult,
          .tile = {Config::kRows, Config::kColumns},
          .packs_heads = true,
          .speed = speed,
          .shared_bytes = sizeof(typename DecodeBlock<Config>::Shared),
          .residents = Config::kResidents,
          .saturating = saturating,
          .loading = core::Loading::kPieces,
          .takes_pages = true,
          .decodes = true,
          .needs_values_in_keys = Config::kValuesInKeys,
          .launch = launch_decoding<Config>};
}

using enum Feeding;

// A Shape is: warps, stack, columns, residents, feeding, and then perhaps team, slice, result and
// blocks ahead.
// clang-format off
template <class T>
constexpr core::Kernel kDecodingKernels[] = {
    decoding<T, T,    64, Shape{4, 1, 128, 2, kDouble, 4, 0,   0, 2}>(1),
    decoding<T, T,    64, Shape{4, 1,  64, 2, kDouble}>(2, 0.6),
    decoding<T, T,   128, Shape{4, 1,  64, 2, kDouble, 4, 0,   0, 2}>(1),
    decoding<T, T,   128, Shape{4, 1,  32, 2, kDouble}>(2, 0.6),
    decoding<T, T,   256, Shape{2, 1,  32, 2, kDouble, 2, 0,   0, 2}>(1),
    decoding<T, T,   256, Shape{4, 1,  16, 2, kDouble}>(2, 0.6),
    decoding<T, T,   576, Shape{2, 1,  16, 4, kDouble, 2, 0, 512}, Latent>(4),
    decoding<T, T,   576, Shape{4, 1,  16, 2, kDouble, 4, 0, 512}>(2, 0.5),
    decoding<T, fp8,  64, Shape{4, 1, 128, 3, kDouble, 4}>(2),
    decoding<T, fp8,  64, Shape{4, 1,  64, 2, kDouble}>(2, 0.6),
    decoding<T, fp8, 128, Shape{1, 1,  16, 8, kDouble, 1, 0,   0, 2}>(8),
    decoding<T, fp8, 128, Shape{4, 1,  32, 2, kDouble}>(2, 0.6),
    decoding<T, fp8, 256, Shape{2, 1,  32, 3, kDouble, 2}>(3),
    decoding<T, fp8, 256, Shape{4, 1,  16, 2, kDouble}>(2, 0.6),
    decoding<T, fp8, 576, Shape{2, 1,  16, 4, kDouble, 2, 0, 512}, Latent>(4),
    decoding<T, fp8, 576, Shape{2, 1,  16, 2, kDouble, 2, 0, 512}>(2, 0.5),
};
// clang-format on

}  // namespace anyattn::portable

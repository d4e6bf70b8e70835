// Hopper's forward kernels for wide heads. Rows that differ only in `ctas` or `float8` are one
// kernel.
#pragma once

#include "hopper/wide/forward.cuh"

namespace anyattn::hopper {

struct WideRow {
  bool mla = false, float8 = false, sparse = false;
  int ctas = 1;
};

template <class T, WideRow kRow>
constexpr core::Kernel wide() {
  constexpr const char* kNames[3][2] = {
      {"hopper_forward_wide", "hopper_forward_wide_float8"},
      {"hopper_forward_latent", "hopper_forward_latent_float8"},
      {"hopper_forward_sparse_wide", "hopper_forward_sparse_wide_float8"}};
  constexpr core::SplitKvTraits kTraits{
      .memory_cost = (kRow.mla ? 230 : 330) / kRow.ctas / (kRow.float8 ? 2 : 1), .mla = kRow.mla};
  core::Kernel row = split_kv_row<WideForward<T, kRow.mla, WideBase<kRow.sparse>>, T, kTraits>(
      kNames[kRow.sparse ? 2 : kRow.mla][kRow.float8], kRow.float8);
  row.cluster = kRow.ctas, row.tile.queries *= kRow.ctas;
  row.speed = (kRow.mla ? 1 : 0.7) * (kRow.ctas == 1 ? 1 : 1.1);
  return row;
}

template <class T>
constexpr core::Kernel kWideKernels[] = {
    wide<T, WideRow{.mla = true}>(),
    wide<T, WideRow{.mla = true, .ctas = 2}>(),
    wide<T, WideRow{.mla = true, .float8 = true}>(),
    wide<T, WideRow{}>(),
    wide<T, WideRow{.ctas = 2}>(),
    wide<T, WideRow{.float8 = true}>(),
};

/// The models that select keys for wide heads are all MLA.
template <class T>
constexpr core::Kernel kWideSparseKernels[] = {
    wide<T, WideRow{.mla = true, .sparse = true}>(),
    wide<T, WideRow{.mla = true, .float8 = true, .sparse = true}>(),
};

}  // namespace anyattn::hopper

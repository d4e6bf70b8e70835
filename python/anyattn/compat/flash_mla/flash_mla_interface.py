"""FlashMLA's module, `flash_mla.flash_mla_interface`. Nothing in it has a gradient."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..._api import attention
from ..._core import UnsupportedError

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]


class FlashMLASchedMeta:
    """A token to pass as `tile_scheduler_metadata`. Each call schedules itself, on the device."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Return `tile_scheduler_metadata` and `num_splits`. The arguments are unused."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor, k_cache: Tensor, block_table: Tensor | None, cache_seqlens: Tensor | None,
    head_dim_v: int, tile_scheduler_metadata: Any, num_splits: Any = None,
    softmax_scale: float | None = None, causal: bool = False, is_fp8_kvcache: bool = False,
    indices: Tensor | None = None, attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None, extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None, extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Decode q, `[batch, queries, H, D]`, on a paged latent cache, `[pages, page_size, Hk, D]`.

    Returns:
        out, `[batch, queries, H, head_dim_v]`, and lse, `[batch, H, queries]`.
    """
    of_sparse_decoding = {
        "is_fp8_kvcache": is_fp8_kvcache or None, "indices": indices, "attn_sink": attn_sink,
        "extra_k_cache": extra_k_cache, "extra_indices_in_kvcache": extra_indices_in_kvcache,
        "topk_length": topk_length, "extra_topk_length": extra_topk_length,
    }  # fmt: skip
    for name, value in of_sparse_decoding.items():
        if value is not None:
            raise UnsupportedError(
                f"attention: {name} belongs to FlashMLA's sparse decoding, whose cache has float8 "
                "scales for each token. anyattn does not read that format."
            )
    if block_table is None or cache_seqlens is None:
        raise ValueError("attention: dense decoding needs both block_table and cache_seqlens.")
    out, lse = attention(
        q.detach(), k_cache.detach(), None, v_dim=head_dim_v, scale=softmax_scale, causal=causal,
        page_table=block_table, kv_lengths=cache_seqlens, return_lse=True,
    )  # fmt: skip
    return out, _as_flash_mla_has_it(lse)


def flash_mla_sparse_fwd(
    q: Tensor, kv: Tensor, indices: Tensor, sm_scale: float, d_v: int = 512,
    attn_sink: Tensor | None = None, topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Attend from q, `[Sq, H, D]`, to the rows of kv, `[Sk, Hk, D]`, that each query's list names.

    Args:
        indices: `[Sq, Hk, n]`. An entry that is negative, or past the keys, is empty.
        attn_sink: `[H]`. It takes its share of the weight, but does not count in lse.
        topk_length: `[Sq]`: how many of each list's first entries count.

    Returns:
        out, `[Sq, H, d_v]`, and each row's largest score and lse, both `[Sq, H]`.
    """
    for name, given, axis in ("attn_sink", attn_sink, 1), ("topk_length", topk_length, 0):
        if given is not None and given.shape != q.shape[axis : axis + 1]:
            raise ValueError(
                f"attention: {name} has shape {tuple(given.shape)}; for q of shape "
                f"{tuple(q.shape)} it must be {tuple(q.shape[axis : axis + 1])}."
            )
    if topk_length is not None:
        places = torch.arange(indices.shape[-1], device=indices.device)
        indices = indices.masked_fill(places >= topk_length[:, None, None], -1)
    out, lse, largest = attention(
        q.detach(), kv.detach(), None, v_dim=d_v, scale=sm_scale, indices=indices, return_lse=True,
        return_max=True,
    )  # fmt: skip
    lse = _as_flash_mla_has_it(lse.mT.contiguous())
    if attn_sink is not None:  # `sinks` would count in lse. NaN is for a row of zeros.
        out *= (lse - attn_sink.detach()).sigmoid().nan_to_num()[..., None]
    return out, largest.mT.contiguous(), lse


def _as_flash_mla_has_it(lse: Tensor) -> Tensor:
    """A row that sees no key has +inf."""
    return torch.nan_to_num(lse, nan=math.nan, posinf=math.inf, neginf=math.inf)

"""FlashAttention-3's module, `flash_attn_interface`.

`pack_gqa`, `scheduler_metadata` and the longest lengths are tuning hints that the planner has no
use for.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._api import attention
from .._core import UnsupportedError
from .._inference import merge
from . import _kvcache
from ._flash import (
    Window,
    absorb_qv,
    backward_into,
    options_of,
    split_qkv,
    used_keys,
    used_lengths,
    written,
)
from ._install import VERSIONS

__version__ = VERSIONS[3]

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: Window = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """Attend over `[batch, tokens, heads, dim]`. Return out, or `(out, lse)`."""
    if qv is None:  # passing on every argument would cost the call some time
        options = options_of(
            softmax_scale, causal, window_size, softcap, num_splits, chunk=attention_chunk or None,
            deterministic=deterministic, sm_margin=sm_margin,
        )  # fmt: skip
        if not q_descale is k_descale is v_descale is None:
            options.update(q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
        return attention(q, k, v, return_lse=return_attn_probs, **options)
    return flash_attn_varlen_func(
        q, k, v, None, None, None, None, None, None, softmax_scale, causal, qv, q_descale,
        k_descale, v_descale, window_size, attention_chunk, softcap, num_splits, pack_gqa,
        deterministic, sm_margin, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None, max_seqlen_k: int | None, seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: Window = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """Like `flash_attn_func`. A side that has offsets is `[total, heads, dim]`."""
    options = options_of(
        softmax_scale, causal, window_size, softcap, num_splits, chunk=attention_chunk or None,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, q_lengths=seqused_q, deterministic=deterministic,
        sm_margin=sm_margin, return_lse=return_attn_probs,
    )  # fmt: skip
    if seqused_k is not None:
        options = {**used_keys(q, k, seqused_k), **options}
    if qv is not None:
        q, k, v = absorb_qv(q, k, v, qv, options)
    return attention(q, k, v, **options)


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: Window = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, deterministic: bool = False, num_heads_q: int | None = None,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """qkv is `[batch, tokens, 3, H, dim]`, or `[batch, tokens, num_heads_q + 2 Hk, dim]`."""
    q, k, v = split_qkv("attention", qkv, num_heads_q)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, deterministic=deterministic, sm_margin=sm_margin,
        return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None, rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False,
    window_size: Window = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    rotary_interleaved: bool = True, scheduler_metadata: Tensor | None = None, num_splits: int = 0,
    pack_gqa: bool | None = None, sm_margin: int = 0, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """Write k and v into the cache, in place, and attend to it. There is no gradient.

    Returns:
        out, or `(out, lse, out_accum, lse_accum)`, of which the last two are empty.
    """
    cache = _kvcache.Cache(
        k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table
    )
    new = None
    if not (k is v is cu_seqlens_k_new is rotary_cos is rotary_sin is None):
        queries = q.shape[-3] if cu_seqlens_q is None or max_seqlen_q is None else int(max_seqlen_q)
        no_limit = cache.capacity - 1, queries - 1
        angles = rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens
        new = _kvcache.New(k, v, _kvcache.Rotary(*angles, no_limit), cu_seqlens_k_new)
    options = options_of(
        softmax_scale, causal, window_size, softcap, num_splits, chunk=attention_chunk or None,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, cu_seqlens_q=cu_seqlens_q,
        sm_margin=sm_margin, return_lse=return_softmax_lse,
    )  # fmt: skip
    result = _kvcache.attend(q, qv, cache, new, options, may_overflow=k is not None)
    if not return_softmax_lse:
        return result
    out, lse = result
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Join `[parts, batch, tokens, heads, dim]` by `[parts, batch, tokens, heads]`."""
    merged, lse = merge(out_partial, lse_partial.transpose(-1, -2))
    if out is None:
        out = merged.to(out_dtype or merged.dtype)
    elif out.shape == merged.shape and out_dtype in (None, out.dtype):
        out.copy_(merged)
    else:
        raise ValueError(
            f"attention: out is {out.dtype} of shape {tuple(out.shape)}; it must be "
            f"{out_dtype or out.dtype} of shape {tuple(merged.shape)}."
        )
    return out, lse.transpose(-1, -2)


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, num_heads_q: int, num_heads_kv: int,
    headdim: int, cache_seqlens: Tensor, qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, cache_leftpad: Tensor | None = None,
    page_size: int | None = None, max_seqlen_k_new: int = 0, causal: bool = False,
    window_size: Window = (-1, -1), attention_chunk: int = 0, has_softcap: bool = False,
    num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    """Return a token to pass as `scheduler_metadata`. Each call schedules itself, on the device."""
    return torch.zeros(1, dtype=torch.int32, device=cache_seqlens.device)


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, k_new: Tensor | None = None, v_new: Tensor | None = None,
    qv: Tensor | None = None, out_: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None, max_seqlen_k: int | None = None,
    page_table: Tensor | None = None, kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None, rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None, seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False,
    window_size_left: int = -1, window_size_right: int = -1, attention_chunk: int = 0,
    softcap: float = 0.0, rotary_interleaved: bool = True, scheduler_metadata: Tensor | None = None,
    num_splits: int = 1, pack_gqa: bool | None = None, sm_margin: int = 0, *,
    out: Tensor | None = None, window_size: Window | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """`flash_attn_varlen_func` or `flash_attn_with_kvcache`, with the latter's four results.

    The last two arguments are an earlier version's names, which programs still use.
    """
    window = (window_size_left, window_size_right) if window_size is None else window_size
    common: dict[str, Any] = {
        "qv": qv, "q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale,
        "softmax_scale": softmax_scale, "causal": causal, "attention_chunk": attention_chunk,
        "softcap": softcap, "num_splits": num_splits, "window_size": window, "sm_margin": sm_margin,
    }  # fmt: skip
    of_a_cache = k_new, v_new, cu_seqlens_k_new, page_table, kv_batch_idx, leftpad_k, rotary_cos
    if rotary_sin is None and all(x is None for x in of_a_cache):
        result, lse = flash_attn_varlen_func(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k,
            return_attn_probs=True, **common,
        )  # fmt: skip
    elif cu_seqlens_k is None and seqused_q is None:
        result, lse, *_ = flash_attn_with_kvcache(
            q, k, v, k_new, v_new, rotary_cos=rotary_cos, rotary_sin=rotary_sin,
            cache_seqlens=seqused_k, cache_batch_idx=kv_batch_idx, cache_leftpad=leftpad_k,
            page_table=page_table, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new,
            max_seqlen_q=max_seqlen_q, rotary_seqlens=seqlens_rotary,
            rotary_interleaved=rotary_interleaved, return_softmax_lse=True, **common,
        )  # fmt: skip
    else:
        raise UnsupportedError(
            "attention: cu_seqlens_k and seqused_q cannot be given with a KV cache's arguments, "
            "such as k_new, page_table, kv_batch_idx and leftpad_k."
        )
    result = written("out", out if out_ is None else out_, result)
    return result, lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None, sequed_k: Tensor | None = None, max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None, dq: Tensor | None = None, dk: Tensor | None = None,
    dv: Tensor | None = None, softmax_scale: float | None = None, is_causal: bool = False,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    deterministic: bool = False, sm_margin: int = 0, *,
    causal: bool = False, window_size: Window | None = None,
) -> Tensor:  # fmt: skip
    """Write the gradients into dq, dk and dv. Return `softmax_d`, which is empty.

    `sequed` is the original's spelling. The last two arguments are an earlier version's names.
    """
    window = (window_size_left, window_size_right) if window_size is None else window_size
    options = options_of(
        softmax_scale, is_causal or causal, window, softcap, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, deterministic=deterministic, sm_margin=sm_margin,
        **used_lengths(q, k, sequed_q, sequed_k),
    )  # fmt: skip
    backward_into((dq, dk, dv), dout, q, k, v, out, softmax_lse, options)
    return softmax_lse.new_empty(0)

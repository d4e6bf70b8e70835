"""`cuequivariance_torch.triangle_attention`."""

from __future__ import annotations

import math
import os
from typing import Any

import torch
from torch import Tensor

from ... import _api
from ..._options import Precision
from ._contract import MASKED, check_shapes, mean_where_masked

__all__ = ["triangle_attention"]

_OVERRIDES: dict[str, Precision] = {"0": "float32", "1": "tf32"}


def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
) -> Any:
    """Compute triangle attention. An array of fewer axes gains leading ones, which stay.

    Args:
        q, k, v: `[B, N, H, S, D]`.
        bias: `[B, 1, H, Sq, Sk]`.
        mask: `[B, N, 1, 1, Sk]`. Nonzero keeps. A row that keeps nothing gives the mean of v.
        return_aux: Also return each row's log-sum-exp and largest logit, `[B, N, H, Sq]`, which
            have no gradient.
        kv_lengths: `[B, N, 1, 1, 1]`, in place of `mask`. A row of length 0 gives zeros.
    """
    if mask is not None and kv_lengths is not None:
        raise ValueError("attention: mask and kv_lengths are both given; pass one.")
    q, k, v, bias, mask, kv_lengths = map(_with_five_axes, (q, k, v, bias, mask, kv_lengths))
    check_shapes(q, k, bias, mask, kv_lengths)
    keep = None if mask is None else mask.bool()
    if kv_lengths is not None:  # as a mask, which the kernel for a shared bias takes
        keep = torch.arange(k.shape[3], device=k.device) < kv_lengths
    precision = None
    if q.dtype is torch.float32:
        precision = _OVERRIDES.get(os.environ.get("NVIDIA_TF32_OVERRIDE", ""))

    result: Any = _api.triangle_attention(
        q,
        k,
        v,
        bias,
        keep,
        scale,
        return_lse=return_aux,
        precision=precision,
        return_max=return_aux,
    )
    out = result[0] if return_aux else result
    if mask is not None:
        out = out + mean_where_masked(v, keep, torch).to(out.dtype)
    if not return_aux:
        return out
    with torch.no_grad():
        _, lse, top = result
        empty = MASKED if kv_lengths is None else 0.0
        return out, *(x.masked_fill(lse == -math.inf, empty) for x in (lse, top))


def _with_five_axes(x: Any) -> Any:
    return x if x is None or x.dim() >= 5 else x[(None,) * (5 - x.dim())]

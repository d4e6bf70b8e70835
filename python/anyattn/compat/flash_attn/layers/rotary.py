"""Rotary embedding."""

from __future__ import annotations

import torch
from torch import Tensor

from ...._core import UnsupportedError
from ..._rotary import Rotation

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, inplace: bool = False,
    seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:  # fmt: skip
    """Turn pairs of x's first elements, in float32, and round once.

    Args:
        x: `[batch, tokens, heads, dim]`, or with `cu_seqlens` `[total, heads, dim]`.
        cos, sin: `[positions, pairs]`.
        interleaved: A pair is elements 2 i and 2 i + 1, rather than i and i + pairs.
        inplace: Write the result into x.
        seqlen_offsets: The first token's position: one, or `[batch]`.
        max_seqlen: Not needed.
    """
    if (cos.requires_grad or sin.requires_grad) and torch.is_grad_enabled():
        raise UnsupportedError("apply_rotary_emb: cos and sin have no gradient. Detach them.")
    if not isinstance(seqlen_offsets, Tensor):
        seqlen_offsets = torch.full((), seqlen_offsets, device=x.device)
    result: Tensor = Rotation.apply(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens)  # type: ignore[no-untyped-call]
    if not inplace:
        return result
    # Autograd refuses to record a write into a leaf, which FlashAttention's kernel makes unseen.
    (x.detach() if x.is_leaf else x).copy_(result.detach() if x.is_leaf else result)
    return result if x.is_leaf and result.requires_grad else x


apply_rotary_emb_func = apply_rotary_emb

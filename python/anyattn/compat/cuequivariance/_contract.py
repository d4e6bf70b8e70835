"""What the two forms share. `xp` is `torch` or `jax.numpy`."""

from __future__ import annotations

import math
from typing import Any

from ..._api import triangle_attention

MASKED = -1e9  # the logit of a masked key
_SHARPNESS = 2.0**16


def check_shapes(q: Any, k: Any, bias: Any, mask: Any, kv_lengths: Any = None) -> None:
    """anyattn would broadcast other shapes, perhaps along the wrong axes."""
    if q.ndim != 5 or k.ndim != 5:
        raise ValueError(
            f"attention: q has shape {tuple(q.shape)} and k {tuple(k.shape)}; each must be "
            "(B, N, H, S, D)."
        )
    (batch, rows, heads, queries, _), keys = q.shape, k.shape[3]
    for name, array, wanted in (
        ("bias", bias, (batch, 1, heads, queries, keys)),
        ("mask", mask, (batch, rows, 1, 1, keys)),
        ("kv_lengths", kv_lengths, (batch, rows, 1, 1, 1)),
    ):
        if array is not None and array.shape != wanted:
            raise ValueError(
                f"attention: {name} has shape {tuple(array.shape)}; it must be {wanted}."
            )


def mean_where_masked(v: Any, mask: Any, xp: Any) -> Any:
    """Return what to add to out: equal logits give the mean of v, where anyattn gives zeros."""
    return xp.where(mask.any(-1)[..., None], 0, v.mean(-2)[..., None, :])


def largest_logits(
    q: Any, k: Any, bias: Any, mask: Any, scale: float | None, lse: Any, xp: Any, **options: Any
) -> Any:
    """No kernel keeps the maximum. But lse(t x) / t exceeds it by at most log(keys) / t.

    `bias` is float32. Where t times it would count as -inf it is raised, and lse is the bound.
    """
    scale = _SHARPNESS * (q.shape[-1] ** -0.5 if scale is None else scale)
    bias = xp.clip(_SHARPNESS * bias, -(2.0**28), math.inf)
    _, sharp = triangle_attention(q, k, k, bias, mask, scale, return_lse=True, **options)
    return xp.minimum(sharp / _SHARPNESS, lse)

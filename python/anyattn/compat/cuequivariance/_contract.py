"""What the two forms share. `xp` is `torch` or `jax.numpy`."""

from __future__ import annotations

from typing import Any

MASKED = -1e9  # the logit of a masked key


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

"""`cuequivariance_jax.triangle_attention`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from ... import _api
from .._jax_nn import as_array, precision_of
from ._contract import MASKED, check_shapes, mean_where_masked

__all__ = ["triangle_attention"]


def triangle_attention(
    q: Any, k: Any, v: Any, bias: Any, mask: Any, scale: float, precision: Any = None
) -> list[Any]:
    """Compute triangle attention, and return `[out, lse, amax]`.

    Args:
        q, k, v: `[B, N, H, S, D]`.
        bias: `[B, 1, H, Sq, Sk]`.
        mask: None, or booleans `[B, N, 1, 1, Sk]`. A row that keeps nothing gives the mean of v.
        precision: A `jax.lax.Precision`. For float32, all but HIGHEST allow TF32.

    Returns:
        out, and each row's log-sum-exp and largest logit, `[B, N, H, Sq, 1]`, which have no
        gradient. The last takes a call of its own, which `jit` leaves out if it goes unused.
    """
    q, k, v, bias, mask = map(as_array, (q, k, v, bias, mask))
    check_shapes(q, k, bias, mask)
    precision = precision_of(precision)
    out, lse = _api.triangle_attention(
        q, k, v, bias, mask, scale, return_lse=True, precision=precision
    )
    if mask is not None:
        out = out + mean_where_masked(v, mask, jnp)
    # The shared-bias kernels keep no maximum, so asking for it above would slow every call.
    q, k, v, bias, lse = jax.lax.stop_gradient((q, k, v, bias, lse))
    _, top = _api.triangle_attention(
        q, k, v, bias, mask, scale, return_max=True, precision=precision
    )
    return [out, *(jnp.where(lse == -jnp.inf, MASKED, x)[..., None] for x in (lse, top))]

"""`jax.nn.dot_product_attention`, which also takes what Flax passes its attention function."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from .._api import attention
from .._core import UnsupportedError
from .._options import Precision


def dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    dropout_rng: Any = None,
    dropout_rate: float = 0.0,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
) -> Any:
    """Attend over `[*batch, tokens, heads, dim]`. Return out, or `(out, lse)`.

    The arguments from `dropout_rng` on are Flax's, so `deterministic` means no dropout.
    `implementation` is not used, and the softmax is always in float32.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"attention: implementation is {implementation!r}; leave it out.")
    for name, given in (
        ("module (sow_weights)", module),
        ("qk_attn_weights_einsum", qk_attn_weights_einsum),
        ("attn_weights_value_einsum", attn_weights_value_einsum),
    ):
        if given is not None:
            raise UnsupportedError(f"attention: {name} needs the weights, which are never formed.")

    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    q, k, v = (as_array(x, dtype) for x in (query, key, value))
    if isinstance(scale, jax.core.Tracer):
        q, scale = (q * scale).astype(dtype), 1.0
    if isinstance(local_window_size, int):
        local_window_size = local_window_size, local_window_size
    given = {
        "bias": as_array(bias),
        "mask": as_array(mask, jnp.bool_),
        "q_lengths": as_array(query_seq_lengths),
        "kv_lengths": as_array(key_value_seq_lengths),
        "scale": scale,
        "window": local_window_size,
        "precision": precision_of(precision),
    }
    options = {name: x for name, x in given.items() if x is not None}
    if is_causal or local_window_size is not None:
        options |= {"causal": is_causal, "q_offset": 0}
    drops = dropout_rate > 0 and not deterministic
    if drops and dropout_rng is None:
        raise ValueError("attention: dropout_rate is given without dropout_rng, which it needs.")
    if drops:
        options |= {"dropout": dropout_rate, "seed": dropout_rng}

    unbatched = q.ndim == 3  # while the other arrays may have a batch axis
    if unbatched:
        q, k, v = (x[None] if x.ndim == 3 else x for x in (q, k, v))
    attend: Any = _dropping_alike if drops and broadcast_dropout else attention
    if not return_residual:
        out = attend(q, k, v, **options)
        return out[0] if unbatched else out
    out, lse = attend(q, k, v, return_lse=True, **options)
    lse = jax.lax.stop_gradient(lse).swapaxes(-1, -2).astype(dtype)
    return (out[0], lse[0]) if unbatched else (out, lse)


def precision_of(precision: Any) -> Precision | None:
    """Translate a `jax.lax.Precision`, its name, or a pair of them."""
    if precision is None:
        return None
    each = precision if isinstance(precision, (tuple, list)) else [precision]
    strict = any(jax.lax.Precision(x) == jax.lax.Precision.HIGHEST for x in each)
    return "float32" if strict else "tf32"


def as_array(x: Any, dtype: Any = None) -> Any:
    if x is None or (isinstance(x, jax.Array) and (dtype is None or x.dtype == dtype)):
        return x
    return jnp.asarray(x, dtype)


def _dropping_alike(q: Any, k: Any, v: Any, *, return_lse: bool = False, **options: Any) -> Any:
    """Give every head of every sequence one mask, by making each a sequence with the same seed."""
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    q, k, v = (x.swapaxes(-3, -2)[..., None, :] for x in (q, k, v))
    for name in options.keys() & {"bias", "mask"}:
        options[name] = jnp.atleast_2d(options[name])[..., None, :, :]
    for name in options.keys() & {"q_lengths", "kv_lengths"}:
        options[name] = options[name][..., None]
    words = jax.random.bits(options.pop("seed"), (2,), "uint32")
    out, lse = attention(q, k, v, return_lse=True, seed=words[(None,) * (q.ndim - 3)], **options)
    out = out[..., 0, :].swapaxes(-3, -2)
    return (out, lse[..., 0, :]) if return_lse else out

"""`jax.nn.dot_product_attention`, which also takes Flax's arguments and tokamax's."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._api import attention
from .._core import UnsupportedError
from .._frameworks.jax import ALLOW_TF32
from .._options import Precision

_IMPLEMENTATIONS = ("xla", "cudnn", "xla_chunked", "triton", "mosaic", "mosaic_gpu", "mosaic_tpu")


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
    implementation: str | Sequence[str] | None = None,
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
    logits_soft_cap: float | None = None,
    q_sharding: jax.sharding.NamedSharding | None = None,
) -> Any:
    """Attend over `[*batch, tokens, heads, dim]`. Return out, or `(out, lse)`.

    The arguments from `dropout_rng` on are Flax's, so `deterministic` means no dropout. The last
    two are tokamax's. `implementation` is not used, and the softmax is always in float32.
    """
    if implementation is not None and not all(x in _IMPLEMENTATIONS for x in _each(implementation)):
        raise ValueError(f"attention: implementation is {implementation!r}; leave it out.")
    if logits_soft_cap is not None and bias is not None:
        raise UnsupportedError(
            "attention: with logits_soft_cap, tokamax caps the bias too, and anyattn adds it after "
            "the cap. If that is what you mean, call anyattn.attention with softcap."
        )
    for name, given in (
        ("module (sow_weights)", module),
        ("qk_attn_weights_einsum", qk_attn_weights_einsum),
        ("attn_weights_value_einsum", attn_weights_value_einsum),
    ):
        if given is not None:
            raise UnsupportedError(f"attention: {name} needs the weights, which are never formed.")

    query, key, value = map(_dequantized, (query, key, value))
    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    q, k, v = (as_array(x, dtype) for x in (query, key, value))
    if q_sharding is not None:
        q = _sharded(q, q_sharding)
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
        "softcap": logits_soft_cap,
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


def _each(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (tuple, list)) else [value]


def _dequantized(x: Any) -> Any:
    """tokamax takes Qwix's quantized arrays."""
    return importlib.import_module("qwix").dequantize(x) if hasattr(x, "qvalue") else x


def _sharded(q: Any, sharding: jax.sharding.NamedSharding) -> Any:
    """The call follows q's sharding."""
    if not sharding.mesh.explicit_axes:
        return jax.lax.with_sharding_constraint(q, sharding)
    if jax.sharding.get_abstract_mesh().empty:  # reshard would need q to be on the mesh already
        return jax.device_put(q, sharding)
    return jax.sharding.reshard(q, sharding)


def precision_of(precision: Any) -> Precision | None:
    """Translate a `jax.lax.Precision` or `DotAlgorithmPreset`, its name, or a pair of them."""
    if precision is None:
        return None
    return "tf32" if all(map(_allows_tf32, _each(precision))) else "float32"


def _allows_tf32(precision: Any) -> bool:
    name = getattr(precision, "name", precision)
    if name in jax.lax.DotAlgorithmPreset.__members__:
        return name == "DEFAULT" or name in ALLOW_TF32
    return bool(jax.lax.Precision(precision) != jax.lax.Precision.HIGHEST)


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

"""`jax.nn`'s attention function and Flax's, against the originals."""

import functools

import anyattn
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from anyattn.compat import dot_product_attention
from backends import coin, inputs, randn
from flax import nnx

LENGTHS = np.array([20, 11], np.int32)


@pytest.fixture(autouse=True)
def strict_products():
    with jax.default_matmul_precision("highest"):
        yield


def assert_same(ours, theirs, *arguments):
    def with_gradients(function):
        def loss(*given):
            results = function(*given)
            return sum(jnp.cos(x).sum() for x in jax.tree.leaves(results)), results

        return jax.jit(jax.grad(loss, range(len(arguments)), has_aux=True))(*arguments)

    close = functools.partial(np.testing.assert_allclose, atol=5e-5, rtol=1e-4, strict=True)
    jax.tree.map(close, with_gradients(ours), with_gradients(theirs))


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3, "implementation": "xla"},
        {"local_window_size": 4, "return_residual": True},
        {"local_window_size": (25, 0), "is_causal": True, "key_value_seq_lengths": LENGTHS},
        {
            "query_seq_lengths": LENGTHS,
            "key_value_seq_lengths": LENGTHS + 5,
            "mask": coin((20, 30)),
        },
    ],
    ids=" ".join,
)
def test_options(jax_backend, options):
    given = *inputs("float32", 20, 30, 4, 2, 16), randn((4, 20, 30), "float32")
    functions = dot_product_attention, jax.nn.dot_product_attention
    assert_same(*(functools.partial(f, **options) for f in functions), *map(jax_backend.put, given))


def test_no_batch_axis_and_a_traced_scale(jax_backend):
    def attend(function, q, k, v, bias, scale):
        return function(q, k, v, bias, scale=scale, return_residual=True)

    given = *inputs("float32", 9, batch=()), randn((1, 2, 9, 9), "float32"), np.float32(0.2)
    functions = dot_product_attention, jax.nn.dot_product_attention
    assert_same(*(functools.partial(attend, f) for f in functions), *map(jax_backend.put, given))


def test_in_flax(jax_backend):
    x = jax_backend.put(randn((2, 12, 32), "float32"))
    mask = flax.linen.make_causal_mask(np.ones((2, 12)))
    ours = {"attention_fn": dot_product_attention}
    dropping = {"dropout_rate": 0.5, "deterministic": True}
    linen = [flax.linen.MultiHeadDotProductAttention(4, **dropping, **x) for x in (ours, {})]
    weights = jax.device_get(jax.jit(linen[1].init)(jax.random.key(0), x))
    assert_same(*(functools.partial(layer.apply, mask=mask) for layer in linen), weights, x)

    layers = [
        nnx.MultiHeadAttention(4, 32, decode=False, rngs=nnx.Rngs(0), **x) for x in (ours, {})
    ]
    assert_same(*(functools.partial(layer, mask=mask) for layer in layers), x)
    with pytest.raises(anyattn.UnsupportedError, match="sow_weights"):
        layers[0](x, sow_weights=True)


@pytest.mark.parametrize("broadcast", [False, True])
def test_flaxs_dropout(jax_backend, broadcast):
    q, k, _ = map(jax_backend.put, inputs("float32", 40, heads=4, kv_heads=2))
    identity = jax_backend.put(np.broadcast_to(np.eye(40, dtype="f")[:, None], (2, 40, 2, 40)))
    attend = functools.partial(
        dot_product_attention, q, k, identity, randn((4, 40, 40), "float32"),
        key_value_seq_lengths=LENGTHS + 20,
    )  # fmt: skip
    dropped = attend(dropout_rate=0.25, dropout_rng=jax.random.key(1), broadcast_dropout=broadcast)
    np.testing.assert_allclose(dropped, (dropped > 0) * attend() / 0.75, atol=1e-5)
    kept = np.asarray(dropped > 0)[..., :31]
    assert kept.mean() == pytest.approx(0.75, abs=0.05)
    assert (kept == kept[:1, :, :1]).all() == broadcast

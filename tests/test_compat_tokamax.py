"""The JAX drop-in with tokamax's arguments, against tokamax. See requirements-proteins.txt."""

import functools
import inspect

import anyattn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from anyattn.compat import dot_product_attention
from anyattn.compat._jax_nn import precision_of
from backends import coin, inputs, randn

Preset = jax.lax.DotAlgorithmPreset
close = functools.partial(np.testing.assert_allclose, atol=5e-5, rtol=1e-4, strict=True)


@pytest.fixture
def tokamax(monkeypatch):
    monkeypatch.setattr("sys.argv", ["pytest"])  # which tokamax parses as its own flags
    return pytest.importorskip("tokamax")


@pytest.mark.slow
def test_it_has_every_argument(tokamax):
    ours = inspect.signature(dot_product_attention).parameters
    for name, theirs in inspect.signature(tokamax.dot_product_attention).parameters.items():
        assert (ours[name].kind, ours[name].default) == (theirs.kind, theirs.default)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "options"),
    [
        ((2,), {"logits_soft_cap": 1.5, "is_causal": True, "implementation": ("triton", "xla")}),
        ((2,), {"local_window_size": (3, 1), "scale": 0.4, "implementation": "xla_chunked"}),
        ((2,), {"key_value_seq_lengths": np.int32([20, 4]), "precision": Preset.F32_F32_F32}),
        ((2, 3), {"mask": coin((2, 3, 1, 1, 20)), "bias": randn((2, 1, 4, 20, 20), "float32")}),
        ((), {"mask": coin((1, 20, 20)), "precision": "highest"}),
    ],
    ids=lambda x: " ".join(x) if isinstance(x, dict) else str(x),
)
def test_options(tokamax, batch, options):
    options = {n: jnp.asarray(x) if isinstance(x, np.ndarray) else x for n, x in options.items()}

    def both_passes(function):
        def loss(*given):
            out = function(*given, **options)
            return jnp.cos(out).sum(), out

        given = inputs("float32", 20, 20, 4, 2, 16, 8, batch)
        return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*given)

    jax.tree.map(close, *map(both_passes, (dot_product_attention, tokamax.dot_product_attention)))


@pytest.mark.slow
def test_quantized_keys(tokamax):
    qwix = pytest.importorskip("qwix")
    q, k, v = map(jnp.asarray, inputs("float32", 20))
    k, v = (qwix.quantize(x, jnp.int8, channelwise_axes=(0, 1, 2)) for x in (k, v))
    close(dot_product_attention(q, k, v), tokamax.dot_product_attention(q, k, v))


@pytest.mark.parametrize(
    "kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str
)
def test_q_sharding(kind):
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, kind), devices=jax.devices("cpu"))
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x", None, "y"))
    given = inputs("float32", 20)
    with jax.set_mesh(mesh):
        out = jax.jit(functools.partial(dot_product_attention, q_sharding=sharding))(*given)
        dq = jax.jit(jax.grad(lambda *x: dot_product_attention(*x, q_sharding=sharding).sum()))(
            *given
        )
    close(dq, jax.grad(lambda *x: dot_product_attention(*x).sum())(*given))
    assert out.sharding.is_equivalent_to(sharding, 4)
    close(out, anyattn.attention(*given))


def test_precisions():
    for precision in (Preset.DEFAULT, Preset.BF16_BF16_F32, "TF32_TF32_F32", "high", "default"):
        assert precision_of(precision) == "tf32"
    for precision in (Preset.TF32_TF32_F32_X3, "F32_F32_F32", "float32", ("high", "highest")):
        assert precision_of(precision) == "float32"
    assert precision_of(jax.lax.Precision.DEFAULT) == "tf32"
    assert precision_of(jax.lax.Precision.HIGHEST) == "float32"


def test_refusals():
    q = jnp.zeros((1, 4, 2, 8))
    with pytest.raises(anyattn.UnsupportedError, match="caps the bias too"):
        dot_product_attention(q, q, q, jnp.zeros((4, 4)), logits_soft_cap=3.0)
    with pytest.raises(ValueError, match="implementation is"):
        dot_product_attention(q, q, q, implementation=("xla", "flash"))

"""What is particular to JAX."""

import functools

import anyattn
import numpy as np
import pytest
import reference
from backends import inputs

jax = pytest.importorskip("jax")


def test_jit_with_a_traced_offset(jax_backend):
    given = inputs(jax_backend.dtype, 50, 120, dim=59)

    @jax.jit
    def step(q, k, v, offset):
        return anyattn.attention(q, k, v, causal=True, q_offset=offset, return_lse=True)

    arrays = [jax_backend.put(x) for x in given]
    for offset in (0, 33):
        out, lse = map(jax_backend.get, step(*arrays, offset))
        reference.assert_matches(out, lse, *given, causal=True, q_offset=offset)
    assert "anyattn_forward" in step.lower(*arrays, 0).as_text()


@pytest.mark.parametrize(
    "axes",
    [(0, 0, 0, 0), (0, None, None, None), (None, 0, 0, None), (None, None, None, 0)],
    ids=str,
)
def test_vmap(jax_backend, axes):
    whole = [*inputs(jax_backend.dtype, 20, batch=(3, 2)), np.array([0, 5, -4], np.int32)]
    given = [x if axis == 0 else x[0] for x, axis in zip(whole, axes, strict=True)]
    mapped = jax.vmap(
        lambda q, k, v, at: anyattn.attention(q, k, v, causal=True, q_offset=at), axes
    )
    out = jax_backend.get(mapped(*(jax_backend.put(np.asarray(x)) for x in given)))
    for index in range(3):
        q, k, v, offset = (
            x[index if axis == 0 else 0] for x, axis in zip(whole, axes, strict=True)
        )
        reference.assert_matches(out[index], None, q, k, v, causal=True, q_offset=offset)


def test_errors_come_while_tracing(jax_backend):
    q, k, v = map(jax_backend.put, inputs(jax_backend.dtype, 8))
    with pytest.raises(ValueError, match="k has 8 tokens but v has 7"):
        jax.eval_shape(anyattn.attention, q, k, v[:, 1:])
    with pytest.raises(TypeError, match="multiply q by it"):
        jax.jit(lambda scale: anyattn.attention(q, k, v, scale=scale))(0.5)
    with pytest.raises(ValueError, match="out cannot be used with JAX"):
        anyattn.attention(q, k, v, out=q)


def test_a_missing_kernel_is_found_when_lowering():
    q = jax.ShapeDtypeStruct((8, 2, 16), np.float32)
    with pytest.raises(anyattn.UnsupportedError, match="tpu"):
        jax.jit(anyattn.attention).trace(q, q, q).lower(lowering_platforms=("tpu",))


def test_a_gradient_is_never_dropped_silently(jax_backend):
    q, k, v = map(jax_backend.put, inputs(jax_backend.dtype, 8))
    with pytest.raises(anyattn.UnsupportedError, match="needs a gradient"):
        jax.grad(lambda q: anyattn.attention(q, k, v).sum())(q)


def test_float64_and_disabled_jit():
    given = inputs("float64", 30)
    with jax.enable_x64(), jax.disable_jit(), jax.default_device(jax.devices("cpu")[0]):
        call = functools.partial(
            anyattn.attention, return_lse=True, causal=True, q_offset=[2**40, 3]
        )
        out, lse = map(np.asarray, call(*map(jax.numpy.asarray, given)))
    reference.assert_matches(out, lse, *given, causal=True, q_offset=[2**40, 3])

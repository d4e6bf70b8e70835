"""Forward mode under PyTorch's and JAX's own transformations."""

import functools

import anyattn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from anyattn.compat import flash_attn
from backends import inputs, randn
from torch.autograd import forward_ad

PRIMALS = inputs("float32", 20, 30, 4, 2, 16)
TANGENTS = [randn(x.shape, "float32", 7 + i) for i, x in enumerate(PRIMALS)]
causal = functools.partial(anyattn.attention, causal=True)


def assert_close(backend, found, wanted):
    np.testing.assert_allclose(backend.get(found), wanted, rtol=1e-4, atol=1e-5)


def given(backend):
    return tuple(backend.put_all(*PRIMALS)), tuple(backend.put_all(*TANGENTS))


def tangent(tangents=TANGENTS):
    return anyattn.attention_jvp(*PRIMALS, tangents=tangents, causal=True)[1]


def dq_of_a_consistency_loss():
    """The gradient of sum(out * its tangent), with the tangent held fixed."""
    out, lse = causal(*PRIMALS, return_lse=True)
    return anyattn.attention_backward(tangent(), *PRIMALS, out, lse, causal=True).q


@pytest.mark.parametrize("compiled", [False, True])
def test_torch_func_jvp(torch_backend, compiled):
    def both(primals, tangents):
        return torch.func.jvp(functools.partial(causal, return_lse=True), primals, tangents)

    run = torch.compile(both, backend="aot_eager", fullgraph=True) if compiled else both
    wanted = anyattn.attention_jvp(*PRIMALS, tangents=TANGENTS, causal=True, return_lse=True)[1]
    for found, exact in zip(run(*given(torch_backend))[1], wanted, strict=True):
        assert_close(torch_backend, found, exact)


@pytest.mark.parametrize("grad", [False, True])
def test_a_dual_tensor(torch_backend, grad):
    (q, k, v), (_, tk, _) = given(torch_backend)
    with torch.set_grad_enabled(grad), forward_ad.dual_level():
        out, largest = causal(q, forward_ad.make_dual(k, tk), v, return_max=True)
        assert forward_ad.unpack_dual(largest).tangent is None
        found = forward_ad.unpack_dual(out).tangent
        with pytest.raises(
            ValueError, match="out cannot be used under autodiff, and k has a tangent"
        ):
            causal(q, forward_ad.make_dual(k, tk), v, out=torch.empty_like(q))
    assert_close(torch_backend, found, tangent([None, TANGENTS[1], None]))


def test_both_modes_in_one_torch_step(torch_backend):
    (q, k, v), tangents = given(torch_backend)
    out, tout = torch.func.jvp(causal, (q.requires_grad_(), k, v), tangents)
    with pytest.raises(anyattn.UnsupportedError, match="no second derivative"):
        tout.sum().backward(retain_graph=True)
    q.grad = None
    (out * tout.detach()).sum().backward()
    assert_close(torch_backend, q.grad, dq_of_a_consistency_loss())


def test_jacobians_by_both_of_torchs_modes(torch_backend):
    q, k, v = torch_backend.put_all(*inputs("float32", 3, 4, dim=2, batch=()))
    forward, reverse = (
        x(causal, (0, 1, 2))(q, k, v) for x in (torch.func.jacfwd, torch.func.jacrev)
    )
    torch.testing.assert_close(forward, reverse)


def test_torch_refuses_other_tangents(torch_backend):
    primals, tangents = given(torch_backend)
    for name, shape in ("bias", (20, 30)), ("sinks", (4,)):
        x = torch_backend.put(randn(shape, "float32"))
        with pytest.raises(anyattn.UnsupportedError, match=f"{name} has a tangent"):
            torch.func.jvp(lambda x, name=name: causal(*primals, **{name: x}), (x,), (x,))
    first = torch.func.grad(lambda *x: causal(*x).sum())
    for inner in (first, lambda *x: torch.func.jvp(causal, x, tangents)[1]):
        with pytest.raises(anyattn.UnsupportedError, match="no second derivative"):
            torch.func.jvp(inner, primals, tangents)


def test_a_drop_in_under_autocast(torch_backend):
    primals, tangents = given(torch_backend)
    attend = functools.partial(flash_attn.flash_attn_func, causal=True)
    with torch.autocast(torch_backend.device, torch.float16):
        found = torch.func.jvp(attend, primals, tangents)[1]
    assert found.dtype == torch.float16
    np.testing.assert_allclose(torch_backend.get(found), tangent(), atol=2e-2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, jax.vmap])
def test_jax_jvp_and_linearize(jax_backend, wrap):
    primals, tangents = given(jax_backend)
    assert_close(jax_backend, jax.jvp(wrap(causal), primals, tangents)[1], tangent())
    assert_close(jax_backend, jax.linearize(wrap(causal), *primals)[1](*tangents), tangent())


def test_a_gradient_that_vmap_shares_is_summed_in_float32(jax_backend):
    q, k, v = jax_backend.put_all(*inputs("bfloat16", 4, batch=(300,)))
    each = jax.vmap(jax.grad(lambda *x: causal(*x).sum(), 2), (0, 0, None))(q, k, v[0])
    whole = jax.grad(lambda v: jax.vmap(causal, (0, 0, None))(q, k, v).sum())(v[0])
    np.testing.assert_array_equal(whole, each.sum(0))


def test_both_modes_in_one_jax_step(jax_backend):
    (q, k, v), tangents = given(jax_backend)

    def loss(q, hold):
        out, tout = jax.jvp(causal, (q, k, v), tangents)
        return (out * hold(tout)).sum()

    found = jax.jit(jax.grad(loss), static_argnums=1)(q, jax.lax.stop_gradient)
    assert_close(jax_backend, found, dq_of_a_consistency_loss())
    with pytest.raises(anyattn.UnsupportedError, match="no second derivative"):
        jax.grad(loss)(q, lambda x: x)


def test_jacobians_by_both_of_jaxs_modes(jax_backend):
    q, k, v = jax_backend.put_all(*inputs("float32", 3, 4, dim=2, batch=()))
    forward, reverse = (x(causal, (0, 1, 2))(q, k, v) for x in (jax.jacfwd, jax.jacrev))
    for a, b in zip(forward, reverse, strict=True):
        assert_close(jax_backend, a, b)


def test_triangle_attention_in_jax(jax_backend):
    primals, tangents = ([x.swapaxes(1, 2) for x in each] for each in given(jax_backend))
    bias = randn((1, 4, 20, 30), "float32")
    attend = functools.partial(anyattn.triangle_attention, bias=jax_backend.put(bias))
    wanted = anyattn.attention_jvp(*PRIMALS, tangents=TANGENTS, bias=bias)[1]
    assert_close(jax_backend, jax.jvp(attend, primals, tangents)[1].swapaxes(1, 2), wanted)
    with pytest.raises(anyattn.UnsupportedError, match="bias has a tangent"):
        jax.jvp(lambda x: attend(*primals, bias=x), [jnp.asarray(bias)], [jnp.asarray(bias)])


@pytest.mark.parametrize("spec", [("x",), (None, None, "x")], ids=["batch", "heads"])
def test_sharded_arrays(spec):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[: 2 if len(spec) == 1 else 4], "x")
    q_side, k_side = (
        jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*x)) for x in (spec, spec[:1])
    )
    placed = (jax.device_put(list(x), [q_side, k_side, k_side]) for x in (PRIMALS, TANGENTS))
    found = jax.jit(lambda *x: jax.jvp(causal, *x)[1])(*placed)
    assert found.sharding.is_equivalent_to(q_side, 4)
    np.testing.assert_allclose(found, tangent(), rtol=1e-4, atol=1e-5)

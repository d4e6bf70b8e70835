"""`return_max`: each row's largest score."""

import anyattn
import float8
import numpy as np
import pytest
from anyattn._check import accuracy
from anyattn._check.formula import largest_scores
from backends import coin, inputs, key_lists, offsets_of, paged, randn
from cases import each_option, every_option


def largest(backend, q, k, v, **options):
    """Also checks that out and lse are what they are without it."""
    given, placed = backend.put_all(q, k, v), backend.put_options(options | {"return_max": True})
    out, lse, found = map(backend.get, anyattn.attention(*given, return_lse=True, **placed))
    assert (found.shape, found.dtype) == (lse.shape, lse.dtype)
    for result, usual in zip((out, lse), backend.attention(q, k, v, **options), strict=True):
        tolerance = 4 * accuracy.EPSILON[out.dtype.name] + 1e-5
        np.testing.assert_allclose(result.astype(float), usual.astype(float), tolerance, tolerance)
    return found


def assert_close(found, wanted, softcap=False):
    tolerance = accuracy.lse_tolerance(found.dtype.name, softcap) * 10
    np.testing.assert_allclose(found, wanted, tolerance, tolerance, equal_nan=False)


def check(backend, q, k, v, **options):
    found = largest(backend, q, k, v, **options)
    assert_close(found, largest_scores(q, k, v, **options), "softcap" in options)
    return found


def test_every_framework_and_type(backend):
    for dtype in backend.dtypes:
        check(backend, *inputs(dtype, 30, 200, 4, 2), causal=True)


@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize("name", [*each_option("float32", (), 1, 1, 1), "all"])
def test_with_each_option(kernels, name, queries):
    sizes = kernels.dtype, (2,), 4, queries, 300
    options = every_option(*sizes) if name == "all" else each_option(*sizes)[name]
    check(kernels, *inputs(kernels.dtype, queries, 300, 4, 2), **options)


@pytest.mark.parametrize(("dim", "value_dim"), [(24, 24), (128, 128), (192, 128), (256, 256)])
def test_each_head_size_over_many_blocks(kernels, dim, value_dim):
    given = inputs(kernels.dtype, 500, 520, 2, 2, dim, value_dim)
    check(kernels, *given, causal=True, q_lengths=[500, 301], kv_lengths=[520, 280])


@pytest.mark.parametrize("scale", [-0.3, 0.0, 30.0])
def test_any_scale(kernels, scale):
    check(kernels, *inputs(kernels.dtype, 70, 300), scale=scale)


def test_a_sink_does_not_count_and_a_row_with_no_key_has_minus_infinity(kernels):
    options = {"sinks": np.float32([50, 60]), "q_lengths": [40, 25], "kv_lengths": [30, 0]}
    found = check(kernels, *inputs(kernels.dtype, 40, 30), causal=True, **options)
    assert (found[0, :, :10] == -np.inf).all()
    assert (abs(found[0, :, 10:]) < 10).all()
    assert (found[1] == -np.inf).all()


def test_packed_sequences(kernels):
    offsets = {"cu_seqlens_q": offsets_of([9, 0, 28]), "cu_seqlens_k": offsets_of([21, 5, 61])}
    check(kernels, *inputs(kernels.dtype, 40, 90, batch=()), causal=True, **offsets)


def test_a_paged_float8_cache(kernels):
    q, k, v = float8.narrowed("bfloat16", 2, 3000, 8, 2)
    lengths = np.int32([3000, 70])
    caches, table = paged([k, v], lengths, 16)
    found = largest(kernels, q, *caches, page_table=table, kv_lengths=lengths, k_descale=0.5)
    assert_close(found, 0.5 * largest_scores(q, k, v, kv_lengths=lengths))


def test_selected_latent_keys(kernels):
    q, k, _ = inputs(kernels.dtype, 5, 300, 16, 1, 576)
    check(kernels, q, k, None, v_dim=512, indices=key_lists((2, 5, 1, 100), 300))


def test_it_comes_last_with_or_without_lse(backend):
    q, k, v = inputs(backend.dtype, 9)
    given = backend.put_all(q, k, v)
    out, found = anyattn.attention(*given, return_max=True)
    assert out.shape == q.shape
    assert_close(backend.get(found), largest_scores(q, k, v))
    assert anyattn.explain(*given, return_max=True).launches == 1
    with pytest.raises(TypeError, match="return_max is 'yes'; it must be True or False"):
        anyattn.attention(*given, return_max="yes")


def test_triangle_attention(backend):
    q, k, v = inputs(backend.dtype, 40, dim=32, batch=(1, 6))
    bias, mask = randn((1, 1, 2, 40, 40), backend.dtype), coin((1, 6, 1, 1, 40))
    given = backend.put_all(*(x.swapaxes(-2, -3) for x in (q, k, v)), bias, mask)
    *_, found = anyattn.triangle_attention(*given, return_lse=True, return_max=True)
    assert_close(backend.get(found), largest_scores(q, k, v, bias=bias, mask=mask))


def with_max(q, k, v):
    return anyattn.attention(q, k, v, causal=True, return_max=True)


@pytest.mark.parametrize("way", ["eager", "compile", "export", "vmap", "func", "jagged"])
def test_pytorch_gives_it_no_gradient(torch_backend, way):
    torch, arrays = torch_backend.torch, inputs("float32", 9)
    given, function = [torch_backend.put(x).requires_grad_() for x in arrays], with_max
    if way == "compile":
        function = torch.compile(with_max, fullgraph=True, backend="aot_eager")
    elif way == "export":
        layer = type("Layer", (torch.nn.Module,), {"forward": lambda _, *x: with_max(*x)})
        function = torch.export.export(layer(), tuple(given)).module()
    elif way == "vmap":
        function = torch.vmap(with_max)
    elif way == "jagged":

        def function(*arrays):
            nested = (torch.nested.as_nested_tensor(x, layout=torch.jagged) for x in arrays)
            out, top = (x.values() for x in with_max(*nested))
            return out.unflatten(0, (2, 9)), top.unflatten(1, (2, 9)).transpose(0, 1)

    def loss(*arrays):
        out, top = function(*arrays)
        return out.sin().sum() + top.sum(), top

    if way == "func":
        gradients, found = torch.func.grad(loss, (0, 1, 2), has_aux=True)(*given)
    else:
        total, found = loss(*given)
        gradients = torch.autograd.grad(total, given)
        assert not found.requires_grad
    assert_close(torch_backend.get(found), largest_scores(*arrays, causal=True))
    wanted = torch.autograd.grad(anyattn.attention(*given, causal=True).sin().sum(), given)
    torch.testing.assert_close(gradients, wanted)


def test_pytorchs_operator(torch_backend):
    torch = torch_backend.torch
    given = [torch_backend.put(x).requires_grad_() for x in inputs("float32", 9)]
    anyattn.register_operators("torch")
    torch.library.opcheck(torch.ops.anyattn.forward_with_max.default, (*given, None))


@pytest.mark.parametrize("mapped", [False, True])
def test_jax_gives_it_no_gradient(jax_backend, mapped):
    jax, arrays = jax_backend.jax, inputs("float32", 9)

    def loss(given):
        out, top = (jax.vmap(with_max) if mapped else with_max)(*given)
        return out.sum() + top.sum(), top

    given = jax_backend.put_all(*arrays)
    gradients, found = jax.jit(jax.grad(loss, has_aux=True))(given)
    assert_close(jax_backend.get(found), largest_scores(*arrays, causal=True))
    wanted = jax.grad(lambda x: anyattn.attention(*x, causal=True).sum())(given)
    np.testing.assert_allclose(gradients, wanted, atol=1e-5)

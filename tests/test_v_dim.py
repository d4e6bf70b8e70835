"""`v_dim`: v is the start of each row of k, and its gradient is added into dk."""

import functools

import anyattn
import float8
import numpy as np
import pytest
import reference
from backends import arriving, inputs, offsets_of, paged, randn
from cases import every_option


def latent(dtype, *sizes, **more):
    return *inputs(dtype, *sizes, **more)[:2], None


@pytest.mark.parametrize(("dim", "v_dim"), [(96, 64), (64, 64), (40, 13), (8, 1), (320, 256)])
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (6, 1)])
def test_both_passes(kernels, dim, v_dim, heads, kv_heads):
    given = latent(kernels.dtype, 70, 150, heads, kv_heads, dim)
    kernels.check_both(*given, v_dim=v_dim, causal=True)


def test_every_framework_and_type(backend):
    for dtype in backend.dtypes:
        assert len(backend.check_both(*latent(dtype, 20, 30, 4, 2, 48), v_dim=32)) == 4


def test_with_every_option(kernels):
    options = every_option(kernels.dtype, (2,), 4, 40, 90)
    kernels.check_both(*latent(kernels.dtype, 40, 90, 4, 2, 48), v_dim=32, **options)


def test_a_bias_that_many_sequences_share(kernels):
    given = latent(kernels.dtype, 32, 32, dim=32, batch=(8,))
    kernels.check_both(*given, v_dim=16, bias=randn((1, 2, 32, 32), kernels.dtype))


def test_packed_sequences(kernels):
    offsets = {"cu_seqlens_q": offsets_of([9, 0, 30]), "cu_seqlens_k": offsets_of([20, 5, 41])}
    kernels.check_both(*latent(kernels.dtype, 42, 70, 4, 1, 48, batch=()), v_dim=32, **offsets)


@pytest.mark.parametrize("deterministic", [False, True])
def test_many_query_heads_on_few_keys(kernels, deterministic):
    """A GPU splits the heads that read a tile of keys, and adds their sums up."""
    given = latent(kernels.dtype, 300, 300, 8, 1, 64, batch=(1,))
    first = kernels.check_both(*given, v_dim=32, deterministic=deterministic)
    again = kernels.both_passes(*given, arriving(given[0], None, 32), v_dim=32, deterministic=True)
    if deterministic:
        np.testing.assert_equal(first, tuple(again))


def test_keys_that_several_launches_share(viewing_backend):
    q, k, _ = latent(viewing_backend.dtype, 9, 20, dim=32, batch=(2, 3, 2, 3))
    k = k[:1, :, :1]
    assert anyattn.explain(*viewing_backend.put_all(q, k, None), v_dim=16).launches > 1
    viewing_backend.check_both(q, k, None, v_dim=16)


@pytest.mark.parametrize("v_dim", [16, 13])
def test_keys_that_a_gpu_must_copy(viewing_backend, v_dim):
    q, k, _ = latent(viewing_backend.dtype, 20, 30, dim=64)
    viewing_backend.check_both(q[..., :32], k[..., 1::2], None, v_dim=v_dim)


@pytest.mark.parametrize("queries", [1, 40])
def test_a_paged_cache_gives_what_a_view_does(viewing_backend, queries):
    q, k, _ = latent(viewing_backend.dtype, queries, 100, 16, 1, 576)
    lengths = np.int32([100, 47])
    (cache,), table = paged([k], lengths, 16)
    options = {"page_table": table, "kv_lengths": lengths, "causal": True}
    out, lse = viewing_backend.attention(q, cache, None, v_dim=512, **options)
    reference.assert_matches(out, lse, q, k, k[..., :512], kv_lengths=lengths, causal=True)
    q, cache = viewing_backend.put_all(q, cache)
    options = viewing_backend.put_options(options)
    plan = anyattn.explain(q, cache, None, v_dim=512, **options)
    assert str(plan) == str(anyattn.explain(q, cache, cache[..., :512], **options))


@pytest.mark.parametrize("descale", [0.5, np.float32([0.5, 1.5])])
@pytest.mark.parametrize("queries", [2, 70])
def test_a_float8_v_takes_ks_descale(backend, descale, queries):
    q, k, _ = float8.narrowed("bfloat16", queries, 90, 4, 2, 64)
    out, lse = backend.attention(q, k, None, v_dim=32, k_descale=descale)
    float8.assert_matches(out, lse, q, k, k[..., :32], k_descale=descale, v_descale=descale)


def test_bad_arguments(backend):
    q, k, v = backend.put_all(*inputs(backend.dtype, 4))
    with pytest.raises(TypeError, match=r"v is None; .* v_dim"):
        anyattn.attention(q, k, None)
    with pytest.raises(ValueError, match="v_dim is given, and so is v"):
        anyattn.attention(q, k, v, v_dim=64)
    for v_dim in 0, -1, 65:
        with pytest.raises(ValueError, match=f"v_dim is {v_dim}; .* k's head size, 64"):
            anyattn.attention(q, k, None, v_dim=v_dim)
    q, k, _ = backend.put_all(*float8.narrowed("bfloat16", 4))
    with pytest.raises(ValueError, match="v_descale cannot be used with v_dim"):
        anyattn.attention(q, k, None, v_dim=32, v_descale=2.0)


def by_option(q, k):
    return anyattn.attention(q, k, None, v_dim=16, causal=True)


def by_view(q, k):
    return anyattn.attention(q, k, k[..., :16], causal=True)


@pytest.mark.parametrize("way", ["eager", "compile", "export", "vmap", "jagged"])
def test_pytorch(torch_backend, way, tmp_path):
    torch = torch_backend.torch
    given = [torch_backend.put(x).requires_grad_() for x in inputs("float32", 9, 12, 4, 2, 24)[:2]]
    function = by_option
    if way == "compile":
        function = torch.compile(by_option, fullgraph=True, backend="aot_eager")
    elif way == "export":
        layer = type("Layer", (torch.nn.Module,), {"forward": lambda _, q, k: by_option(q, k)})
        torch.export.save(torch.export.export(layer(), tuple(given)), tmp_path / "program.pt2")
        function = torch.export.load(tmp_path / "program.pt2").module()
    elif way == "vmap":
        function = torch.vmap(by_option)
    elif way == "jagged":

        def function(*arrays):
            nested = (torch.nested.as_nested_tensor(x, layout=torch.jagged) for x in arrays)
            return by_option(*nested).values().unflatten(0, (2, 9))

    found, wanted = (
        (out, *torch.autograd.grad(out.sin().sum(), given))
        for out in (function(*given), by_view(*given))
    )
    torch.testing.assert_close(found, wanted)


def test_pytorchs_flop_counter(torch_backend):
    from torch.utils.flop_counter import FlopCounterMode

    given = [torch_backend.put(x).requires_grad_() for x in inputs("float32", 9, 12, 4, 2, 24)[:2]]
    with FlopCounterMode(display=False) as counter:
        by_option(*given).sum().backward()
    assert counter.get_total_flops() == 2 * (2 * 4 * 9 * 12) * (4 * 24 + 3 * 16)


@pytest.mark.parametrize("way", ["jit", "vmap", "export"])
def test_jax(jax_backend, way):
    jax = jax_backend.jax
    given = jax_backend.put_all(*inputs("float32", 9, 12, 4, 2, 24)[:2])

    def both_passes(attend, *arrays):
        out, pull = jax.vjp(attend, *arrays)
        return out, *pull(jax.numpy.cos(out))

    step = jax.jit(
        functools.partial(both_passes, jax.vmap(by_option) if way == "vmap" else by_option)
    )
    if way == "export":
        allowed = [jax.export.DisabledSafetyCheck.custom_call("anyattn")]
        platforms = ["cuda" if jax_backend.on_gpu else "cpu"]
        step = jax.export.export(step, platforms=platforms, disabled_checks=allowed)(*given).call
    for found, wanted in zip(step(*given), both_passes(by_view, *given), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)

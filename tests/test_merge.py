"""`merge`: the parts' results give that over all their keys."""

import anyattn
import ml_dtypes
import numpy as np
import pytest
import reference
from backends import inputs, randn


def merged(backend, outs, lses, stacked=False, **options):
    given = (
        backend.put(np.stack(x)) if stacked else [backend.put(y.copy()) for y in x]
        for x in (outs, lses)
    )
    return [backend.get(x) for x in anyattn.merge(*given, **options)]


def random_parts(dtype, count, shape):
    """A fifth of the rows are empty and hold NaN, and the first query is empty in every part."""
    outs = randn((count, *shape), dtype)
    lses = 5 * randn((count, *shape[:-3], shape[-2], shape[-3]), "float64") + 300
    lses[lses < 296] = lses[..., 0] = -np.inf
    outs[np.swapaxes(lses, -1, -2) == -np.inf] = np.nan
    return outs, lses.astype(np.float64 if dtype == "float64" else np.float32)


def assert_merged(out, lse, outs, lses):
    exact_lse = np.logaddexp.reduce(lses.astype(float), 0)
    weights = np.exp(lses - np.where(exact_lse == -np.inf, 0, exact_lse))
    exact = np.einsum("n...hi,n...ihd->...ihd", weights, np.nan_to_num(outs.astype(lses.dtype)))
    floor = 1e-12 if out.dtype == np.float64 else 3e-5  # a step of such an lse
    floor *= 1 + len(outs) // 16  # a long list goes in rounds, and each rounds its lse
    np.testing.assert_allclose(
        out.astype(float), exact, float(ml_dtypes.finfo(out.dtype).eps), floor
    )
    np.testing.assert_allclose(lse, exact_lse, floor / 50)


@pytest.mark.parametrize("stacked", [False, True])
def test_parts_of_the_keys(backend, stacked):
    q, k, v = inputs(backend.dtype, 70, 60, 4, 2)
    cuts = [(0, 25), (25, 25), (25, 26), (26, 60)]
    parts = [
        backend.attention(q, k[:, a:b], v[:, a:b], causal=True, q_offset=-10 - a) for a, b in cuts
    ]
    reference.assert_matches(
        *merged(backend, *zip(*parts, strict=True), stacked), q, k, v, causal=True
    )


@pytest.mark.parametrize("count", [1, 2, 16, 17, 47])
@pytest.mark.parametrize("shape", [(9, 3, 64), (2, 3, 2, 5, 1, 59), (0, 4, 2, 8)], ids=str)
@pytest.mark.parametrize("stacked", [False, True])
def test_any_number_of_parts(backend, count, shape, stacked):
    for dtype in backend.dtypes:
        outs, lses = random_parts(dtype, count, shape)
        out, lse = merged(backend, outs, lses, stacked)
        assert (out.dtype, lse.dtype) == (outs.dtype, lses.dtype)
        assert_merged(out, lse, outs, lses)


@pytest.mark.parametrize("stacked", [False, True])
def test_155_parts_of_2048_rows(torch_backend, stacked):
    outs, lses = random_parts("float16", 155, (2048, 1, 256))
    assert_merged(*merged(torch_backend, outs, lses, stacked), outs, lses)


def test_jax_leaves_empty_results_on_the_parts_device():
    jax = pytest.importorskip("jax")
    device = jax.devices("cpu")[-1]
    parts = jax.device_put(random_parts("float32", 2, (0, 4, 2, 8)), device)
    assert [x.devices() for x in anyattn.merge(*parts)] == [{device}] * 2


def test_a_stack_of_no_parts(backend):
    outs, lses = random_parts(backend.dtype, 0, (5, 2, 8))
    out, lse = map(backend.get, anyattn.merge(backend.put(outs), backend.put(lses)))
    assert (out == np.zeros((5, 2, 8))).all()
    assert (lse == -np.inf).all()


def test_a_float32_sum_takes_parts_in_place(viewing_backend):
    outs, lses = random_parts("float16", 4, (2, 3, 2, 30, 3, 40))
    put = viewing_backend.put
    heads_first = np.ascontiguousarray(outs.transpose(0, 2, 1, 3, 5, 4, 6)).transpose(
        0, 2, 1, 3, 5, 4, 6
    )
    total, lse = anyattn.merge([put(outs[0])], [put(lses[0])], out_dtype="float32")
    for part, part_lse in zip(heads_first[1:], lses[1:], strict=True):
        out, lse = anyattn.merge([total, put(part)], [lse, put(part_lse)], out=total)
        assert out is total
    out = viewing_backend.get(total)
    # Each step rounds an lse of about 300.
    np.testing.assert_allclose(
        out, merged(viewing_backend, outs, lses, out_dtype="float32")[0], atol=2e-4
    )


def shards_and_whole(q, k, v):
    options = {"causal": True, "return_lse": True}
    parts = [
        anyattn.attention(q, k[:, a : a + 20], v[:, a : a + 20], q_offset=-5 - a, **options)
        for a in (0, 20, 40)
    ]
    return anyattn.merge(*zip(*parts, strict=True)), anyattn.attention(
        q, k, v, q_offset=-5, **options
    )


def loss(out, lse):
    return (out**2).sum() + lse[..., 5:].sum()


@pytest.mark.parametrize("compiled", [False, True])
def test_torch_gradients_are_those_of_the_whole(torch_backend, compiled):
    torch = torch_backend.torch
    given = [torch_backend.put(x).requires_grad_() for x in inputs("float32", 65, 60)]
    run = (
        torch.compile(shards_and_whole, fullgraph=True, backend="aot_eager")
        if compiled
        else shards_and_whole
    )
    ours, whole = (torch.autograd.grad(loss(*run(*given)[i]), given) for i in range(2))
    torch.testing.assert_close(ours, whole, rtol=1e-4, atol=1e-4)


def test_jax_gradients_are_those_of_the_whole(jax_backend):
    jax, given = jax_backend.jax, [jax_backend.put(x) for x in inputs("float32", 65, 60)]

    def gradients(which):
        return jax.jit(jax.grad(lambda x: loss(*shards_and_whole(*x)[which])))(given)

    for ours, whole in zip(gradients(0), gradients(1), strict=True):
        np.testing.assert_allclose(ours, whole, rtol=1e-4, atol=1e-4, equal_nan=False)


OUT, LSE = np.zeros((5, 2, 8), np.float32), np.zeros((2, 5), np.float32)


@pytest.mark.parametrize(
    ("outs", "lses", "options", "error", "text"),
    [
        ([], [], {}, ValueError, "at least one"),
        ([OUT], [LSE, LSE], {}, ValueError, "outs has 1 parts and lses has 2"),
        ([OUT], LSE[None], {}, TypeError, "both as lists"),
        (OUT[None], np.stack([LSE, LSE]), {}, ValueError, "outs has 1 parts but lses has 2"),
        (OUT, LSE, {}, ValueError, "each part must be"),
        ([OUT], [LSE.T], {}, ValueError, r"each lse must be \(2, 5\)"),
        ([OUT, OUT[:4]], [LSE, LSE], {}, ValueError, "one shape"),
        ([OUT], [LSE.astype(np.float16)], {}, TypeError, "lses is float16"),
        ([OUT], [LSE], {"out_dtype": "float16"}, TypeError, "out_dtype is float16"),
        ([OUT], [LSE], {"out": OUT[::-1]}, ValueError, "out overlaps outs"),
        ([OUT.copy(), OUT], [LSE, LSE], {"out": OUT}, ValueError, "out overlaps outs"),
    ],
)
def test_errors(outs, lses, options, error, text):
    with pytest.raises(error, match=text):
        anyattn.merge(outs, lses, **options)

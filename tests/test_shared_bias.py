"""A bias that sequences share, for which NVIDIA's cards have kernels whose names say "strips"."""

import anyattn
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import reference
from backends import arriving, coin, inputs, randn

# For cases about warps and multiprocessors, which a CPU does not have.
on_gpu = pytest.mark.parametrize(
    "torch_backend", [pytest.param("torch-cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(params=["", "sm86"])
def check(request, torch_backend, monkeypatch):
    """Checks both passes, and that a GPU takes the shared-bias kernels."""
    if request.param:
        if not torch_backend.on_gpu or "sm80" not in anyattn.build_info().targets:
            pytest.skip("it needs NVIDIA's portable kernels")
        monkeypatch.setenv("ANYATTN_TARGET", request.param)

    def run(q, k, v, shared_backward=True, dlse=None, **options):
        if torch_backend.on_gpu and (q.shape[-1] <= 64 or torch_backend.family == "hopper"):
            given = [torch_backend.put(x) for x in (q, k, v)]
            for backward, expected in ((False, True), (True, shared_backward)):
                plan = anyattn.explain(
                    *given, backward=backward, **torch_backend.put_options(options)
                )
                assert ("strips" in plan.kernel) == expected
        return torch_backend.check_both(q, k, v, dlse=dlse, **options)

    return run


def shared(dtype, queries, keys, rows=8, heads=2, dim=32, value_dim=None, bias_dtype=None):
    given = inputs(dtype, queries, keys, heads, None, dim, value_dim, (rows,))
    return given, randn((heads, queries, keys), bias_dtype or dtype, 6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("wide_bias", [False, True])
@pytest.mark.parametrize(
    ("dim", "value_dim"), [(8, 8), (16, 16), (27, 32), (48, 48), (64, 32), (96, 96), (128, 128)]
)
def test_head_sizes(check, dtype, wide_bias, dim, value_dim):
    given, bias = shared(dtype, 201, 135, 11, 2, dim, value_dim, "float32" if wide_bias else None)
    check(*given, bias=bias, mask=coin((11, 1, 1, 135)), dlse=randn((11, 2, 201), "float32"))


@hypothesis.settings(max_examples=25)
@hypothesis.given(
    st.integers(16, 420), st.integers(16, 300), st.integers(8, 13), st.sampled_from([32, 64, 128]),
    st.sampled_from([None, "float32", "float16", "float64"]), st.sampled_from([None, 0.02, 0.9]),
    st.booleans(),
)  # fmt: skip
def test_any_lengths(check, queries, keys, rows, dim, bias_dtype, kept, deterministic):
    given, bias = shared("bfloat16", queries, keys, rows, 1, dim, None, bias_dtype)
    mask = None if kept is None else coin((rows, 1, 1, keys), kept)
    check(*given, bias=bias, mask=mask, deterministic=deterministic)


@on_gpu
@pytest.mark.parametrize("dim", [32, 64, 128])
@pytest.mark.parametrize("deterministic", [False, True])
def test_more_groups_than_multiprocessors(check, dim, deterministic):
    given, bias = shared("bfloat16", 130, 70, 190, 3, dim)
    lengths = np.random.default_rng(0).integers(-20, 90, 19).repeat(10)
    mask = np.arange(70) < lengths[:, None, None, None]
    check(*given, bias=bias, mask=mask, deterministic=deterministic)


@pytest.mark.parametrize("shape", [(2, 1), (1, 5), (1, 1)], ids=str)
@pytest.mark.parametrize("deterministic", [False, True])
def test_either_batch_axis_or_both(check, shape, deterministic):
    batch = (2, 5) if shape == (2, 1) else (6, 5)
    q, k, v = inputs("bfloat16", 70, 90, dim=32, batch=batch)
    bias, mask = randn((*shape, 2, 70, 90), "bfloat16"), coin((batch[0], 1, 2, 1, 90))
    check(q, k, v, bias=bias, mask=mask, deterministic=deterministic)


def test_three_batch_axes(check):
    q, k, v = inputs("bfloat16", 40, 50, dim=16, batch=(2, 6, 3))
    check(q, k, v, bias=randn((2, 1, 3, 2, 40, 50), "float32"), mask=coin((1, 6, 3, 1, 1, 50)))


@pytest.mark.parametrize("what", ["key heads", "keys", "bias over heads"])
def test_what_only_the_forward_pass_shares(check, what):
    (q, k, v), bias = shared("bfloat16", 70, 90, heads=4)
    if what == "key heads":
        k, v = k[:, :, :2], v[:, :, :2]
    elif what == "keys":
        k, v = k[:1], v[:1]
    check(q, k, v, shared_backward=False, bias=bias[:1] if what == "bias over heads" else bias)


def masks(rows, keys):
    key, row = np.arange(keys), np.arange(rows)[:, None]
    return {
        "padding": (row < 5) & (key < 100),
        "no prefix": np.where(row < 4, key >= 270, (key < 40) | (key >= 200)),
        "one key": key == row * 29,
        "whole rows": row % 5 > 2,
        "transposed": coin((keys, rows)).T,
        "nothing": np.zeros((rows, keys), bool),
    }


@pytest.mark.parametrize("dim", [32, 64, 128])
@pytest.mark.parametrize("name", masks(1, 1))
def test_masks(check, name, dim):
    given, bias = shared("bfloat16", 100, 333, 11, dim=dim)
    mask = masks(11, 333)[name][:, None, None]
    _, _, _, dk, dv, _ = check(*given, bias=bias, mask=mask)
    hidden = ~np.broadcast_to(mask[:, 0, 0], (11, 333))
    assert (dk[hidden] == 0).all()
    assert (dv[hidden] == 0).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "name", ["+100", "-100", "+9", "-9", "-30", "rising", "falling", "late peak", "hiding"]
)
def test_scores_far_from_zero(check, dtype, name):
    given, bias = shared(dtype, 70, 400, bias_dtype="float32")
    key, query = np.arange(400), np.arange(70)[:, None]
    added = {
        "rising": key * 0.5 - 20,
        "falling": -key * 0.5,
        "late peak": 90 * (key == 5 * query + 40),
        "hiding": -1e9 * ((key < 3 * query) | (query == 7)),
    }
    bias = (bias + (added[name] if name in added else int(name))).astype(np.float32)
    check(*given, bias=bias, mask=coin((8, 1, 1, 400), 0.9))


@on_gpu
@pytest.mark.parametrize("dim", [32, 64, 128])
def test_some_warps_shift_while_others_do_not(check, dim):
    given, bias = shared("bfloat16", 70, 200, 420, 1, dim)
    bias[:, :16] += 100
    bias[:, 32:40, 130:] += 100
    check(*given, bias=bias)


@pytest.mark.usefixtures("check")
def test_the_largest_scores_give_finite_results(torch_backend):
    (q, k, v), bias = shared("bfloat16", 16, 80)
    q[..., 0], k[..., 0], k[:, 70, :, 0] = 1.7e19, 0, 1.7e19
    out, _ = torch_backend.attention(q, k, v, bias=bias, scale=1)
    np.testing.assert_array_equal(out, np.broadcast_to(v[:, 70:71], out.shape))


@pytest.mark.usefixtures("check")
def test_the_largest_bias_gives_finite_results(torch_backend):
    (q, k, v), bias = shared("bfloat16", 40, 150, bias_dtype="float32")
    bias[:, :, 100] = np.finfo(np.float32).max
    out, _ = torch_backend.attention(q, k, v, bias=bias)
    np.testing.assert_array_equal(out, np.broadcast_to(v[:, 100:101], out.shape))


def test_a_mask_hides_a_bias_of_nan(check):
    given, bias = shared("bfloat16", 40, 150)
    bias[..., 90:] = np.nan
    check(*given, bias=bias, mask=np.arange(150) < 90)


@pytest.mark.parametrize("wanted", ["q", "k", "v", "b", "qkv"])
@pytest.mark.usefixtures("check")
def test_only_some_gradients(torch_backend, wanted):
    (q, k, v), bias = shared("bfloat16", 70, 90)
    dout = arriving(q, v)
    every = torch_backend.both_passes(q, k, v, dout, bias=bias, deterministic=True)[2:]
    leaves = {
        name: torch_backend.put(x).requires_grad_(name in wanted)
        for name, x in zip("qkvb", (q, k, v, bias), strict=True)
    }
    out = anyattn.attention(*map(leaves.get, "qkv"), bias=leaves["b"], deterministic=True)
    out.backward(torch_backend.put(dout))
    for name in wanted:
        got = torch_backend.get(leaves[name].grad)
        np.testing.assert_array_equal(got, every["qkvb".index(name)])


@pytest.mark.parametrize("rows", [8, 700])
@pytest.mark.usefixtures("check")
def test_deterministic(torch_backend, rows):
    (q, k, v), bias = shared("bfloat16", 100, 64, rows, bias_dtype="float32")
    options = {"bias": bias, "mask": coin((rows, 1, 1, 64)), "deterministic": True}
    first, *others = (
        torch_backend.both_passes(q, k, v, arriving(q, v), **options) for _ in range(4)
    )
    for other in others:
        np.testing.assert_equal(other, first)


def test_rows_enough_to_widen_the_bias(check):
    given, bias = shared("float16", 20, 150, 130, 1)
    check(*given, bias=bias + np.float16(20) * (np.arange(150) > 70))


@pytest.mark.usefixtures("check")
def test_float32_out(torch_backend):
    given, bias = shared("bfloat16", 70, 90)
    wide, lse = torch_backend.attention(*given, bias=bias, out_dtype="float32")
    assert wide.dtype == np.float32
    np.testing.assert_equal(
        (wide.astype(given[0].dtype), lse), torch_backend.attention(*given, bias=bias)
    )


@pytest.mark.parametrize("dim", [20, 48, 64])
@pytest.mark.parametrize("added", [0, 100])
def test_float32_as_tf32(torch_cuda, dim, added):
    given, bias = shared("float32", 201, 135, 5, dim=dim)
    options = {"bias": bias, "mask": coin((5, 1, 1, 135))}
    placed = torch_cuda.put_options(options | {"precision": "tf32"})
    assert "strips" in anyattn.explain(*torch_cuda.put_all(*given), **placed).kernel
    out, lse = torch_cuda.attention(*given, precision="tf32", **options | {"bias": bias + added})
    exact, exact_lse = reference.attention(*given, **options)
    halves = (x.astype(np.float16) for x in given)
    plain, _ = reference.attention(*halves, working=np.float16, **options)
    reference.assert_accurate(out, exact, plain, "float16")
    np.testing.assert_allclose(lse, exact_lse + added, atol=3e-3)

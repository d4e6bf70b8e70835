"""What `attention_backward` computes, in every framework and on every device that is present."""

import re

import anyattn
import numpy as np
import pytest
import reference
from backends import arriving, inputs, randn


def like_lse(q):
    dtype = "float64" if q.dtype == np.float64 else "float32"
    return randn((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype, 5)


@pytest.mark.parametrize("causal", [False, True])
def test_every_dtype(backend, causal):
    for dtype in backend.dtypes:
        backend.check_both(*inputs(dtype, 150, 333, 6, 2, value_dim=40), causal=causal)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0},
        {"scale": -0.2, "causal": True},
        {"causal": True, "q_offset": 0, "deterministic": True},
        {"causal": True, "q_offset": np.array([-70, 90], np.int32)},
        {"window": (20, 7)},
        {"window": (3, None)},
        {"window": (0, 0)},
    ],
    ids=str,
)
def test_options(backend, options):
    backend.check_both(*inputs(backend.dtype, 130, 260), **options)


def test_the_gradient_of_lse_is_used(backend):
    q, k, v = inputs(backend.dtype, 90, 70)
    backend.check_both(q, k, v, dlse=like_lse(q), causal=True)
    *_, dv = backend.check_both(q, k, v, dout=np.zeros_like(q), dlse=like_lse(q))
    assert (dv == 0).all()


@pytest.mark.parametrize(
    ("k_batch", "v_batch"), [((1, 1, 1), (1, 1, 1)), ((2, 1, 4), (2, 1, 4)), ((1, 3, 1), (2, 1, 4))]
)
@pytest.mark.parametrize("dim", [32, 27])
def test_broadcast_keys_get_the_sum(backend, k_batch, v_batch, dim):
    shapes = (2, 3, 4, 9, 4, dim), (*k_batch, 50, 2, dim), (*v_batch, 50, 2, dim)
    q, k, v = (randn(shape, backend.dtype, seed) for seed, shape in enumerate(shapes))
    backend.check_both(q, k, v, causal=True, q_offset=np.array([[3], [40], [11]], np.int32))


@pytest.mark.parametrize("dim", [64, 59])
def test_one_key_head_for_many_query_heads(backend, dim):
    backend.check_both(*inputs(backend.dtype, 300, 200, 14, 1, dim, batch=()), causal=True)


@pytest.mark.parametrize(
    "sizes",
    [{"queries": 0}, {"keys": 0}, {"heads": 0}, {"heads": 0, "kv_heads": 2}, {"batch": (2, 0)}],
    ids=str,
)
def test_empty_axes(backend, sizes):
    backend.check_both(*inputs(backend.dtype, **{"queries": 5, "keys": 7} | sizes), causal=True)


def test_keys_shared_by_an_empty_batch_get_zeros(backend):
    q, k, v = inputs(backend.dtype, 5, batch=(1,))
    backend.check_both(q[:0], k, v)
    q, k, v = inputs(backend.dtype, 5, batch=(3, 1))
    backend.check_both(q[:, :0], k[:1], v)
    backend.check_both(q[:, :0], k, v[:1])


@pytest.mark.parametrize("dim", [59, 111])
def test_odd_head_size_with_one_query(backend, dim):
    backend.check_both(*inputs(backend.dtype, 1, 239, dim=dim))


def test_queries_that_see_no_key_pass_nothing_on(backend):
    q, k, v = inputs(backend.dtype, 34, 1)
    backend.check_both(q, k, v, dlse=like_lse(q), causal=True)


@pytest.mark.parametrize("blind", [5, 16])
def test_nan_arriving_at_queries_that_see_no_key_goes_nowhere(backend, blind):
    q, k, v = inputs(backend.dtype, 600 + blind, 600, dim=32, batch=())
    dout = arriving(q, v)
    dout[:blind] = np.nan  # as from out / norm(out)
    backend.check_both(q, k, v, dout, causal=True)


def test_very_negative_lse(backend):
    for dtype in "bfloat16", "float16":
        q, k, v = inputs(dtype, 704, batch=())
        q[..., 0], k[..., 0] = 32, -32
        assert backend.check_both(q, k, v)[1].max() < -89


def test_huge_scores_give_finite_gradients(backend):
    x = np.full((1, 1, 1, 64), 133120, reference.DTYPES["bfloat16"])
    for result in backend.both_passes(x, x, x, arriving(x, x)):
        assert np.isfinite(result).all()


def test_float32_out_and_dout(backend):
    q, k, v = inputs("bfloat16", 70, 90, value_dim=36)
    dout = arriving(q, v)
    given = [backend.put(x) for x in (q, k, v)]
    out, lse = anyattn.attention(*given, return_lse=True, out_dtype="float32")
    found = anyattn.attention_backward(backend.put(dout.astype(np.float32)), *given, out, lse)
    reference.assert_gradients_match([backend.get(x) for x in found[:3]], dout, q, k, v)


def test_a_shard_of_the_keys_gets_its_part(backend):
    q, k, v = inputs(backend.dtype, 100, 230)
    dout = arriving(q, v)
    out, lse = map(np.array, backend.attention(q, k, v, causal=True))
    parts = []
    for keys in slice(0, 150), slice(150, 230):
        given = map(backend.put, (dout, q, k[:, keys], v[:, keys], out, lse))
        found = anyattn.attention_backward(*given, causal=True, q_offset=130 - keys.start)
        parts.append([backend.get(x) for x in found[:3]])
    dq, dk, dv = zip(*parts, strict=True)
    whole = [dq[0] + dq[1], np.concatenate(dk, 1), np.concatenate(dv, 1)]
    reference.assert_gradients_match(whole, dout, q, k, v, causal=True)


def test_the_layout_of_dout_changes_nothing(viewing_backend):
    q, k, v = inputs(viewing_backend.dtype, 100)
    ones = np.broadcast_to(np.ones(1, q.dtype), q.shape)
    for dout in ones, randn(q.shape[::-1], viewing_backend.dtype).T:
        found = viewing_backend.check_both(q, k, v, dout, causal=True)
        dense = viewing_backend.both_passes(q, k, v, np.ascontiguousarray(dout), causal=True)
        np.testing.assert_equal(list(found), dense)


def test_explain_describes_the_backward_pass(backend):
    given = [backend.put(x) for x in inputs(backend.dtype, 300)]
    plan = anyattn.explain(*given, causal=True, backward=True)
    assert plan.kernel.startswith(f"{backend.family}_backward")


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("dout", lambda x: x[:, 1:], ValueError, "dout has shape (2, 7, 2, 64); it must be"),
        ("out", lambda x: x.astype(np.int32), TypeError, "out's dtype is int32"),
        ("lse", lambda x: x.swapaxes(1, 2), ValueError, "it must be (2, 2, 8)"),
        ("dlse", lambda x: x.astype(np.float16), TypeError, "dlse is float16; it must be float32"),
    ],
)
def test_bad_arguments(backend, name, change, error, message):
    q, k, v = inputs(backend.dtype, 8)
    given = {"dout": q, "q": q, "k": k, "v": v, "out": q, "lse": like_lse(q), "dlse": like_lse(q)}
    given[name] = change(given[name])
    with pytest.raises(error, match=re.escape(message)):
        anyattn.attention_backward(**{name: backend.put(x) for name, x in given.items()})

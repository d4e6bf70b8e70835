"""Attention as its definition reads, in NumPy. It shares no code with the library."""

import ml_dtypes
import numpy as np

DTYPES = {
    "float64": np.float64,
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}


def visible(batch, queries, keys, causal=False, q_offset=None, window=None):
    """Booleans [*batch, 1, Sq, Sk]. Python's integers keep extreme offsets exact."""
    offsets = np.broadcast_to(np.array(keys - queries if q_offset is None else q_offset), batch)
    left, right = window or (None, None)
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    keep = np.ones((*batch, 1, queries, keys), bool)
    if not causal and window is None:
        return keep

    def near(limit):
        return min(max(limit, -(2**40)), 2**40)

    for index in np.ndindex(*batch):
        offset = int(offsets[index])
        if causal:
            keep[index] &= ahead <= near(offset)
        if left is not None:
            keep[index] &= ahead >= near(offset - left)
        if right is not None:
            keep[index] &= ahead <= near(offset + right)
    return keep


def attention(q, k, v, *, scale=None, working=np.float64, **masks):
    """Returns out and lse in float64. Each step's result is rounded to `working`."""

    def rounded(x):
        with np.errstate(over="ignore"):
            return x.astype(working).astype(np.float64)

    *batch, queries, heads, dim = q.shape
    group = heads // max(k.shape[-2], 1)
    q, k, v = (np.swapaxes(x.astype(np.float64), -2, -3) for x in (q, k, v))
    k, v = np.repeat(k, group, -3), np.repeat(v, group, -3)
    scale = dim**-0.5 if scale is None else scale

    scores = rounded(scale * rounded(q @ np.swapaxes(k, -1, -2)))
    scores = np.where(visible(tuple(batch), queries, k.shape[-2], **masks), scores, -np.inf)
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):
        weights = np.exp(scores - np.where(top == -np.inf, 0, top))
        total = weights.sum(-1, keepdims=True)
        out = rounded(rounded(weights / np.where(total == 0, 1, total)) @ v)
        return np.swapaxes(out, -2, -3), (top + np.log(total))[..., 0]


FLOOR = {"float64": 1e-12, "float32": 2e-5, "float16": 1e-3, "bfloat16": 1e-3}


def assert_accurate(got, exact, plain, dtype, factor=2):
    """The accuracy rule: `factor` times the plain formula's error, a rounding step, and a floor."""
    assert got.shape == exact.shape
    plain_error = np.abs(plain - exact)
    allowed = factor * plain_error[np.isfinite(plain_error)].max(initial=0) + FLOOR[dtype]
    allowed = allowed + float(ml_dtypes.finfo(DTYPES[dtype]).eps) * np.abs(exact)
    error = np.abs(got.astype(np.float64) - exact)
    wrong = ~(error <= allowed)
    assert not wrong.any(), f"{wrong.sum()} wrong, from {np.argwhere(wrong)[0]}, by {error.max()}"


def assert_matches(out, lse, q, k, v, **options):
    dtype = q.dtype.name
    exact, exact_lse = attention(q, k, v, **options)
    plain, _ = attention(q, k, v, working=q.dtype, **options)
    assert_accurate(
        out, exact, plain, dtype if out.dtype == q.dtype or dtype != "float64" else "float32"
    )
    empty_rows = np.swapaxes(exact_lse == -np.inf, -1, -2)
    assert (out[empty_rows] == 0).all()
    if lse is not None:
        assert lse.dtype == (np.float64 if dtype == "float64" else np.float32)
        tolerance = 1e-12 if dtype == "float64" else 2e-5
        np.testing.assert_allclose(lse, exact_lse, rtol=tolerance, atol=tolerance, equal_nan=False)

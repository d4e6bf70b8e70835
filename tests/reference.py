"""Attention as its definition reads, in NumPy. It shares no code with the library."""

import ml_dtypes
import numpy as np

DTYPES = {
    "float64": np.float64,
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}
PER_SEQUENCE = ("q_offset", "q_lengths", "kv_lengths", "kv_starts")


def visible(
    batch, queries, keys, causal=False, q_offset=None, window=None,
    q_lengths=None, kv_lengths=None, kv_starts=None,
):  # fmt: skip
    """Booleans [*batch, 1, Sq, Sk]. Python's integers keep extreme offsets exact."""
    left, right = window or (None, None)
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    keep = np.ones((*batch, 1, queries, keys), bool)

    def near(limit):
        return min(max(limit, -(2**40)), 2**40)

    def of(option, index, default):
        return default if option is None else int(np.broadcast_to(option, batch)[index])

    for index in np.ndindex(*batch):
        length, end = of(q_lengths, index, queries), of(kv_lengths, index, keys)
        offset, mine = of(q_offset, index, end - length), keep[index][0]
        mine[length:] = mine[:, end:] = mine[:, : of(kv_starts, index, 0)] = False
        if causal:
            mine &= ahead <= near(offset)
        if left is not None:
            mine &= ahead >= near(offset - left)
        if right is not None:
            mine &= ahead <= near(offset + right)
    return keep


def _flipped(x):
    return np.swapaxes(x, -1, -2)


def _padded(q, k, v, dout, dlse, scale=None, working=np.float64, **masks):
    """Returns out and lse, and given dout also dq, dk and dv."""

    def rounded(x):
        with np.errstate(over="ignore"):
            return x.astype(working).astype(np.float64)

    def by_head(x, group=1):
        return np.repeat(np.swapaxes(x.astype(np.float64), -2, -3), group, -3)

    def summed_like(x, like):
        x = x.reshape(*x.shape[:-3], like.shape[-2], group, *x.shape[-2:]).sum(-3)
        shared = tuple(axis for axis in range(x.ndim - 3) if like.shape[axis] == 1)
        return rounded(np.swapaxes(x.sum(shared, keepdims=True), -2, -3))

    *batch, queries, heads, dim = q.shape
    group = heads // max(k.shape[-2], 1)
    scale = dim**-0.5 if scale is None else scale
    keep = visible(tuple(batch), queries, k.shape[-3], **masks)
    rows, columns = keep.any(-1)[..., None], keep.any(-2)[..., None]  # the rest may hold NaN
    queries, keys = np.where(rows, by_head(q), 0), np.where(columns, by_head(k, group), 0)
    values = np.where(columns, by_head(v, group), 0)

    scores = np.where(keep, rounded(scale * rounded(queries @ _flipped(keys))), -np.inf)
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    with np.errstate(divide="ignore", invalid="ignore"):
        weights = np.exp(scores - np.where(top == -np.inf, 0, top))
        total = weights.sum(-1, keepdims=True)
        weights = rounded(weights / np.where(total == 0, 1, total))
        results = [np.swapaxes(rounded(weights @ values), -2, -3), (top + np.log(total))[..., 0]]
    if dout is None:
        return results

    dout = np.where(rows, by_head(dout), 0)
    dweights = rounded(dout @ _flipped(values))
    centre = (weights * dweights).sum(-1, keepdims=True) - np.where(rows, dlse[..., None], 0)
    dscores = rounded(scale * rounded(weights * (dweights - centre)))
    dq = np.swapaxes(rounded(dscores @ keys), -2, -3)
    return [
        *results,
        dq,
        summed_like(_flipped(dscores) @ queries, k),
        summed_like(_flipped(weights) @ dout, v),
    ]


def _any(q, k, v, dout=None, dlse=None, cu_seqlens_q=None, cu_seqlens_k=None, **options):
    """A packed call is one call for each sequence."""
    for hint in ("max_seqlen_q", "max_seqlen_k", "deterministic"):
        options.pop(hint, None)
    lse = np.full((*q.shape[:-3], q.shape[-2], q.shape[-3]), -np.inf)
    dlse = np.zeros_like(lse) if dlse is None else dlse
    if cu_seqlens_q is None and cu_seqlens_k is None:
        return _padded(q, k, v, dout, dlse, **options)

    def part(offsets, array, i):
        return min(i, len(array) - 1) if offsets is None else slice(offsets[i], offsets[i + 1])

    out, dq, dk, dv = map(np.zeros, ((*q.shape[:-1], v.shape[-1]), q.shape, k.shape, v.shape))
    count = len(cu_seqlens_k if cu_seqlens_q is None else cu_seqlens_q) - 1
    for i in range(count):
        rows, in_k, in_v = part(cu_seqlens_q, q, i), *(part(cu_seqlens_k, x, i) for x in (k, v))
        in_lse = rows if cu_seqlens_q is None else (slice(None), rows)
        mine = {
            name: np.broadcast_to(x, count)[i] if name in PER_SEQUENCE and x is not None else x
            for name, x in options.items()
        }
        arriving = None if dout is None else dout[rows]
        out[rows], lse[in_lse], *gradients = _padded(
            q[rows], k[in_k], v[in_v], arriving, dlse[in_lse], **mine
        )
        for total, where, x in zip((dq, dk, dv), (rows, in_k, in_v), gradients, strict=False):
            total[where] += x
    return [out, lse, dq, dk, dv]


def attention(q, k, v, **options):
    """Returns out and lse in float64. Each step's result is rounded to the type `working`."""
    return _any(q, k, v, **options)[:2]


def gradients(dout, q, k, v, dlse=None, **options):
    """Returns dq, dk and dv likewise."""
    return _any(q, k, v, dout, dlse, **options)[2:]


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


def assert_gradients_match(got, dout, q, k, v, **options):
    _, lse, *exact = _any(q, k, v, dout, **options)
    plain = gradients(dout, q, k, v, working=q.dtype, **options)
    for result, wanted, rough in zip(got, exact, plain, strict=True):
        assert result.dtype == q.dtype
        assert_accurate(result, wanted, rough, q.dtype.name, factor=3)
    assert (got[0][_flipped(lse) == -np.inf] == 0).all()

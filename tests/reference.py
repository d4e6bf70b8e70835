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
    q_lengths=None, kv_lengths=None, kv_starts=None, chunk=None, key_range=None,
):  # fmt: skip
    """Returns booleans [*batch, 1, Sq, Sk], p - j of that shape, and which rows are not padding.

    Python's integers keep extreme offsets exact.
    """
    left, right = window or (None, None)
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    keep = np.ones((*batch, 1, queries, keys), bool)
    behind, live = np.zeros(keep.shape), np.ones(keep.shape[:-1], bool)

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
        if chunk is not None:
            first = of(kv_starts, index, 0)
            rows = np.array([near((offset + i - first) // chunk) for i in range(queries)])
            mine &= rows[:, None] == np.array([(j - first) // chunk for j in range(keys)])
        behind[index], live[index][0, length:] = float(offset) - ahead, False
    for side, compare in zip(key_range or (), (np.greater_equal, np.less), strict=False):
        if side is not None:
            keep &= compare(
                np.arange(keys), np.broadcast_to(side, (*batch, queries))[..., None, :, None]
            )
    return keep, behind, live


def _mixed(state, number):
    x = (state + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def _words(state, first, count):
    x = (np.arange(count) + (state + first) % 2**32).astype(np.uint32)
    x = (x ^ x >> 16) * np.uint32(0x21F0AAAD)
    x = (x ^ x >> 15 ^ np.uint32(state >> 32)) * np.uint32(0x735A2D97)
    return x ^ x >> 15 | 1


def kept(shape, dropout, seed, dropout_offset=None):
    """Dropout's mask, [*batch, H, Sq, Sk]. A seed must give the same one in every release."""
    *batch, heads, queries, keys = shape
    first = [int(x) for x in ((0, 0, 0, 0) if dropout_offset is None else dropout_offset)]
    if np.ndim(seed) == 1:
        seed = int(seed[0]) % 2**32 * 2**32 + int(seed[1]) % 2**32
    mask = np.empty((int(np.prod(batch)), heads, queries, keys), bool)
    for number, head in np.ndindex(*mask.shape[:2]):
        state = _mixed(_mixed(_mixed(seed, 0), first[0] + number), first[1] + head)
        rows, columns = (
            _words(_mixed(state, 0), first[2], queries),
            _words(_mixed(state, 1), first[3], keys),
        )
        mask[number, head] = rows[:, None] * columns > int(dropout * 2**32)
    return mask.reshape(shape)


def _summed_to(x, shape):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def _flipped(x):
    return np.swapaxes(x, -1, -2)


def _padded(
    q, k, v, dout, dlse, scale=None, working=np.float64, bias=None, mask=None, softcap=None,
    alibi_slopes=None, sinks=None, dropout=0, seed=None, dropout_offset=None, **masks,
):  # fmt: skip
    """Returns out and lse, and given dout also dq, dk, dv and the terms of any dbias and dsinks."""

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
    keep, behind, live = visible(tuple(batch), queries, k.shape[-3], **masks)
    rows, columns = keep.any(-1)[..., None], keep.any(-2)[..., None]  # the rest may hold NaN
    queries, keys = np.where(rows, by_head(q), 0), np.where(columns, by_head(k, group), 0)
    values = np.where(columns, by_head(v, group), 0)

    scores, bend = rounded(scale * rounded(queries @ _flipped(keys))), 1
    if softcap is not None:
        capped = rounded(np.tanh(rounded(scores / softcap)))
        scores, bend = rounded(softcap * capped), 1 - capped**2
    if mask is not None:
        keep = keep & mask
    if bias is not None:
        keep = keep & ~(bias.astype(np.float64) <= -(2**29))
        scores = rounded(scores + np.where(keep, bias.astype(np.float64), 0))
    if alibi_slopes is not None:
        scores = rounded(
            scores - np.asarray(alibi_slopes, np.float64)[..., None, None] * abs(behind)
        )
    scores = np.where(keep, scores, -np.inf)
    sink = -np.inf if sinks is None else np.asarray(sinks, np.float64)[..., None, None]
    gain = kept(scores.shape, dropout, seed, dropout_offset) / (1 - dropout) if dropout else 1

    top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
    top = np.where(top == -np.inf, 0, top)
    weights, sunk = np.exp(scores - top), np.exp(sink - top)
    total = weights.sum(-1, keepdims=True) + sunk
    weights, sunk = (rounded(x / np.where(total == 0, 1, total)) for x in (weights, sunk))
    dropped = rounded(weights * gain)
    with np.errstate(divide="ignore"):
        results = [np.swapaxes(rounded(dropped @ values), -2, -3), (top + np.log(total))[..., 0]]
    if dout is None:
        return results

    dout = np.where(rows, by_head(dout), 0)
    dweights = rounded(rounded(dout @ _flipped(values)) * gain)
    dlse = np.where(live[..., None] & (total > 0), dlse[..., None], 0)
    centre = (weights * dweights).sum(-1, keepdims=True) - dlse
    dlogits = rounded(weights * (dweights - centre))
    dscores = rounded(scale * rounded(dlogits * bend))
    dq = np.swapaxes(rounded(dscores @ keys), -2, -3)
    results += [
        dq,
        summed_like(_flipped(dscores) @ queries, k),
        summed_like(_flipped(dropped) @ dout, v),
    ]
    if bias is not None:
        results.append(dlogits)
    if sinks is not None:
        results.append(rounded(-sunk * centre)[..., 0])
    return results


def _any(q, k, v, dout=None, dlse=None, cu_seqlens_q=None, cu_seqlens_k=None, **options):
    """A packed call is one call for each sequence."""
    for hint in ("max_seqlen_q", "max_seqlen_k", "deterministic", "num_splits"):
        options.pop(hint, None)
    lse = np.full((*q.shape[:-3], q.shape[-2], q.shape[-3]), -np.inf)
    dlse = np.zeros_like(lse) if dlse is None else dlse
    if cu_seqlens_q is None and cu_seqlens_k is None:
        return _padded(q, k, v, dout, dlse, **options)

    def part(offsets, array, i):
        return min(i, len(array) - 1) if offsets is None else slice(offsets[i], offsets[i + 1])

    out, dq, dk, dv = map(np.zeros, ((*q.shape[:-1], v.shape[-1]), q.shape, k.shape, v.shape))
    count = len(cu_seqlens_k if cu_seqlens_q is None else cu_seqlens_q) - 1
    sinks, first = options.get("sinks"), options.pop("dropout_offset", (0, 0, 0, 0))
    dsinks = [] if sinks is None else [np.zeros_like(lse)]
    if sinks is not None:
        lse[...] = np.asarray(sinks, np.float64)[:, None]
    for i in range(count):
        rows, in_k, in_v = part(cu_seqlens_q, q, i), *(part(cu_seqlens_k, x, i) for x in (k, v))
        in_lse = rows if cu_seqlens_q is None else (slice(None), rows)
        mine = {
            name: np.broadcast_to(x, count)[i] if name in PER_SEQUENCE and x is not None else x
            for name, x in options.items()
        }
        mine["dropout_offset"] = first[0] + i, *first[1:]
        if np.ndim(mine.get("alibi_slopes")) == 2:
            mine["alibi_slopes"] = mine["alibi_slopes"][i]
        arriving = None if dout is None else dout[rows]
        out[rows], lse[in_lse], *gradients = _padded(
            q[rows], k[in_k], v[in_v], arriving, dlse[in_lse], **mine
        )
        for total, where, x in zip(
            (dq, dk, dv, *dsinks), (rows, in_k, in_v, in_lse), gradients, strict=False
        ):
            total[where] += x
    return [out, lse, dq, dk, dv, *dsinks]


def attention(q, k, v, **options):
    """Returns out and lse in float64. Each step's result is rounded to the type `working`."""
    return _any(q, k, v, **options)[:2]


def gradients(dout, q, k, v, dlse=None, **options):
    """Returns dq, dk and dv likewise."""
    return _any(q, k, v, dout, dlse, **options)[2:5]


FLOOR = {"float64": 1e-12, "float32": 2e-5, "float16": 1e-3, "bfloat16": 1e-3}


def assert_accurate(got, exact, plain, dtype, factor=2, slack=0):
    """The accuracy rule: `factor` times the plain formula's error, a rounding step, and a floor."""
    assert got.shape == exact.shape
    plain_error = np.abs(plain - exact)
    allowed = factor * plain_error[np.isfinite(plain_error)].max(initial=0) + FLOOR[dtype] + slack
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
        if options.get("softcap") and q.itemsize == 2:  # for a GPU's tanh
            tolerance = 2e-4
        np.testing.assert_allclose(lse, exact_lse, rtol=tolerance, atol=tolerance, equal_nan=False)


def assert_gradients_match(got, dout, q, k, v, **options):
    _, lse, *exact = _any(q, k, v, dout, **options)
    plain = _any(q, k, v, dout, working=q.dtype, **options)[2:]
    inputs = {"q": q, "k": k, "v": v} | {n: options[n] for n in ("bias", "sinks") if n in options}
    for result, wanted, rough, (name, like) in zip(got, exact, plain, inputs.items(), strict=True):
        assert result.dtype == like.dtype
        slack = 0
        if name in ("bias", "sinks"):
            # The largest of a few sums' errors is a poor estimate, so their spread counts too.
            shape = like.shape if name == "bias" else (*like.shape, 1)
            wanted, rough, variance = (
                _summed_to(x, shape).reshape(like.shape)
                for x in (wanted, rough, (rough - wanted) ** 2)
            )
            # The plain formula here sums in float64, which flatters it in float32.
            slack = (
                (4 if q.itemsize == 2 else 16) * np.sqrt(variance.max(initial=0))
                if like.size < 500
                else 0
            )
        coarser = max(q.dtype, like.dtype, key=lambda dtype: ml_dtypes.finfo(dtype).eps)
        assert_accurate(result, wanted, rough, coarser.name, factor=3, slack=slack)
    assert (got[0][_flipped(lse) == -np.inf] == 0).all()

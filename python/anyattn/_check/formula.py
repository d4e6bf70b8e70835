"""Attention as its definition reads, in NumPy. It shares no code with what it judges."""

from __future__ import annotations

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
_PER_SEQUENCE = ("q_offset", "q_lengths", "kv_lengths", "kv_starts")


def rounded(x: Array, dtype: str) -> Array:
    """Return, in float64, the nearest values that `dtype` holds."""
    with np.errstate(over="ignore"):
        narrow = x.astype("float32" if dtype == "bfloat16" else dtype)
    if dtype == "bfloat16":  # which NumPy lacks
        bits = narrow.view(np.uint32)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
        narrow = np.where(np.isnan(narrow), narrow, nearest.view(np.float32))
    return narrow.astype(np.float64)


def visible(
    batch: tuple[int, ...], queries: int, keys: int, causal: bool = False, q_offset: Any = None,
    window: Any = None, q_lengths: Any = None, kv_lengths: Any = None, kv_starts: Any = None,
    chunk: int | None = None, key_range: Any = None, draft_mask: Any = None,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """Return booleans [*batch, 1, Sq, Sk], p - j of that shape, and which rows are not padding.

    Python's integers keep extreme offsets exact.
    """
    left, right = window or (None, None)
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    keep = np.ones((*batch, 1, queries, keys), bool)
    behind, live = np.zeros(keep.shape), np.ones(keep.shape[:-1], bool)

    def near(limit: int) -> int:
        return min(max(limit, -(2**40)), 2**40)

    def of(option: Any, index: tuple[int, ...], default: int) -> int:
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
        if draft_mask is not None:
            drafts = np.broadcast_to(draft_mask, (*batch, queries, draft_mask.shape[-1]))[index]
            first = end - drafts.shape[-1]
            mine[:, max(first, 0) : end] &= drafts[:, max(-first, 0) :]
        behind[index], live[index][0, length:] = float(offset) - ahead, False
    for side, compare in zip(key_range or (), (np.greater_equal, np.less), strict=False):
        if side is not None:
            keep &= compare(
                np.arange(keys), np.broadcast_to(side, (*batch, queries))[..., None, :, None]
            )
    return keep, behind, live


def listed(indices: Any, block_size: tuple[int, int], heads: int, queries: int, keys: int) -> Array:
    """Return the booleans, [*batch, H, Sq, Sk], that the lists spell out."""
    lists = np.swapaxes(np.asarray(indices), -2, -3)
    named = (lists[..., None] == np.arange(keys) // block_size[1]).any(-2)
    named = named[..., np.arange(queries) // block_size[0], :]
    return np.repeat(named, heads // max(lists.shape[-3], 1), -3)


def _mixed(state: int, number: int) -> int:
    x = (state + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def _words(state: int, first: int, count: int) -> Array:
    x = (np.arange(count) + (state + first) % 2**32).astype(np.uint32)
    x = (x ^ x >> 16) * np.uint32(0x21F0AAAD)
    x = (x ^ x >> 15 ^ np.uint32(state >> 32)) * np.uint32(0x735A2D97)
    return x ^ x >> 15 | 1


def kept(shape: tuple[int, ...], dropout: float, seed: Any, dropout_offset: Any = None) -> Array:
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


def _flipped(x: Array) -> Array:
    return np.swapaxes(x, -1, -2)


def _padded(
    q: Array, k: Array, v: Array, dout: Array | None, dlse: Array, working: str,
    scale: float | None = None, bias: Array | None = None, mask: Array | None = None,
    softcap: float | None = None, alibi_slopes: Any = None, sinks: Any = None, dropout: float = 0,
    seed: Any = None, dropout_offset: Any = None, indices: Any = None,
    block_size: tuple[int, int] = (1, 1), max_for_lse: bool = False, **masks: Any,
) -> list[Array]:  # fmt: skip
    def step(x: Array) -> Array:
        return rounded(x, working)

    def by_head(x: Array, group: int = 1) -> Array:
        return np.repeat(np.swapaxes(x.astype(np.float64), -2, -3), group, -3)

    def summed_like(x: Array, like: Array) -> Array:
        x = x.reshape(*x.shape[:-3], like.shape[-2], group, *x.shape[-2:]).sum(-3)
        shared = tuple(axis for axis in range(x.ndim - 3) if like.shape[axis] == 1)
        return step(np.swapaxes(x.sum(shared, keepdims=True), -2, -3))

    *batch, queries, heads, dim = q.shape
    group = heads // max(k.shape[-2], 1)
    scale = dim**-0.5 if scale is None else scale
    keep, behind, live = visible(tuple(batch), queries, k.shape[-3], **masks)
    if indices is not None:
        keep = keep & listed(indices, block_size, heads, queries, k.shape[-3])
    rows, columns = keep.any(-1, keepdims=True), _flipped(keep).any(-1, keepdims=True)
    # The rest may hold NaN.
    queries, keys = np.where(rows, by_head(q), 0), np.where(columns, by_head(k, group), 0)
    values = np.where(columns, by_head(v, group), 0)

    scores, bend = step(scale * step(queries @ _flipped(keys))), 1
    if softcap is not None:
        capped = step(np.tanh(step(scores / softcap)))
        scores, bend = step(softcap * capped), 1 - capped**2
    if mask is not None:
        keep = keep & mask
    if bias is not None:
        keep = keep & ~(bias.astype(np.float64) <= -(2**29))
        scores = step(scores + np.where(keep, bias.astype(np.float64), 0))
    if alibi_slopes is not None:
        scores = step(scores - np.asarray(alibi_slopes, np.float64)[..., None, None] * abs(behind))
    scores = np.where(keep, scores, -np.inf)
    sink = -np.inf if sinks is None else np.asarray(sinks, np.float64)[..., None, None]
    gain = kept(scores.shape, dropout, seed, dropout_offset) / (1 - dropout) if dropout else 1

    top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
    top = np.where(top == -np.inf, 0, top)
    weights, sunk = np.exp(scores - top), np.exp(sink - top)
    total = weights.sum(-1, keepdims=True) + sunk
    weights, sunk = (step(x / np.where(total == 0, 1, total)) for x in (weights, sunk))
    dropped = step(weights * gain)
    with np.errstate(divide="ignore"):
        results = [np.swapaxes(step(dropped @ values), -2, -3), (top + np.log(total))[..., 0]]
    if max_for_lse:
        results[1] = scores.max(-1, initial=-np.inf)
    if dout is None:
        return results

    dout = np.where(rows, by_head(dout), 0)
    dweights = step(step(dout @ _flipped(values)) * gain)
    dlse = np.where(live[..., None] & (total > 0), dlse[..., None], 0)
    centre = (weights * dweights).sum(-1, keepdims=True) - dlse
    dlogits = step(weights * (dweights - centre))
    dscores = step(scale * step(dlogits * bend))
    dq = np.swapaxes(step(dscores @ keys), -2, -3)
    results += [
        dq,
        summed_like(_flipped(dscores) @ queries, k),
        summed_like(_flipped(dropped) @ dout, v),
    ]
    if bias is not None:
        results.append(dlogits)
    if sinks is not None:
        results.append(step(-sunk * centre)[..., 0])
    return results


def evaluate(
    q: Array, k: Array, v: Array | None, dout: Array | None = None, dlse: Array | None = None,
    working: str = "float64", v_dim: int | None = None, **options: Any,
) -> list[Array]:  # fmt: skip
    """Return out and lse, and given dout also dq, dk, any dv and the terms of any dbias and dsinks.

    Each step's result is rounded to the type `working`.
    """
    results = _by_sequence(q, k, k[..., :v_dim] if v is None else v, dout, dlse, working, **options)
    if v is None and dout is not None:
        results[3][..., :v_dim] += results.pop(4)
        results[3] = rounded(results[3], working)
    return results


def largest_scores(q: Array, k: Array, v: Array | None, **options: Any) -> Array:
    """Return what `return_max` does."""
    options.pop("sinks", None)
    return evaluate(q, k, v, max_for_lse=True, **options)[1]


def _by_sequence(
    q: Array, k: Array, v: Array, dout: Array | None, dlse: Array | None, working: str,
    cu_seqlens_q: Any = None, cu_seqlens_k: Any = None, **options: Any,
) -> list[Array]:  # fmt: skip
    """A packed call is one for each sequence."""
    hints = "max_seqlen_q", "max_seqlen_k", "num_splits", "sm_margin"
    for hint in (*hints, "deterministic", "batch_invariant"):
        options.pop(hint, None)
    lse = np.full((*q.shape[:-3], q.shape[-2], q.shape[-3]), -np.inf)
    dlse = np.zeros_like(lse) if dlse is None else dlse
    if cu_seqlens_q is None and cu_seqlens_k is None:
        return _padded(q, k, v, dout, dlse, working, **options)

    def part(offsets: Any, array: Array, i: int) -> int | slice:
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
            name: np.broadcast_to(x, count)[i] if name in _PER_SEQUENCE and x is not None else x
            for name, x in options.items()
        }
        mine["dropout_offset"] = first[0] + i, *first[1:]
        if np.ndim(mine.get("alibi_slopes", 0)) == 2:
            mine["alibi_slopes"] = mine["alibi_slopes"][i]
        if (sides := mine.get("key_range")) is not None:
            mine["key_range"] = [
                x if x is None else np.broadcast_to(x, q.shape[:-2])[rows] for x in sides
            ]
        if (drafts := mine.get("draft_mask")) is not None:
            mine["draft_mask"] = np.broadcast_to(drafts, (*q.shape[:-2], drafts.shape[-1]))[rows]
        if (lists := mine.get("indices")) is not None:
            leading = q.shape[:-2] if cu_seqlens_q is not None else (count, lists.shape[-3])
            mine["indices"] = np.broadcast_to(lists, (*leading, *lists.shape[-2:]))[rows]
        dout_rows = None if dout is None else dout[rows]
        out[rows], lse[in_lse], *gradients = _padded(
            q[rows], k[in_k], v[in_v], dout_rows, dlse[in_lse], working, **mine
        )
        for total, where, x in zip(
            (dq, dk, dv, *dsinks), (rows, in_k, in_v, in_lse), gradients, strict=False
        ):
            total[where] += x
    return [out, lse, dq, dk, dv, *dsinks]

"""Ring attention: queries stay, and keys and values go round."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .. import _options, _values
from .._api import attention, attention_backward, explain
from .._inference import merge
from .._options import Options
from ._layout import Layout, chunks_of
from ._ranks import Arrays, Ranks, State, as_array, moved, ranks_of, refuse_options

if TYPE_CHECKING:
    from typing_extensions import Unpack

_TAKEN = ("scale", "causal", "window", "key_range", "softcap", "alibi_slopes", "sinks", "dropout",
          "seed", "dropout_offset", "deterministic", "precision", "sm_margin")  # fmt: skip
_RANGE = ("key_range_start", "key_range_end")


def ring_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    group: Any = None,
    layout: Layout | None = None,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Return this rank's rows of `attention` over the tokens of all ranks.

    Args:
        q, k, v: This rank's tokens, `[*batch, tokens, heads, dim]`.
        group: A process group, or the name of a mesh axis.
        layout: "contiguous" if rank r holds the r-th part of the sequence, or "zigzag" if that
            was first reordered by `to_zigzag`, which balances a causal mask. A causal call must
            say which.
        options: `scale`, `causal`, `window`, `key_range`, `softcap`, `alibi_slopes`, `sinks`,
            `dropout`, `seed`, `dropout_offset`, `deterministic`, `precision` and `sm_margin`.
            Positions count through the whole sequence, and `key_range` has this rank's queries.
            Without `sm_margin`, NCCL's transfers wait for attention to end on Hopper.
    """
    refuse_options(
        options,
        (name for name in options if name not in _TAKEN),
        "in a ring. Write padding and documents as key_range, or use all_to_all_attention.",
    )
    ranks = ranks_of(q, group)
    settings: dict[str, Any] = {name: x for name, x in options.items() if x is not None}
    if settings.get("dropout") and "seed" not in settings:
        settings["seed"] = ranks.seed(q)
    explain(q, k, v, **settings)  # so that no error leaves a transfer half done
    layout = _checked_layout(layout, q, k, settings.get("causal", False))

    arrays = {"q": q, "k": k, "v": v}
    for name, x in _options.split(settings)[1].items():
        arrays[name] = as_array(name, x, q)
    for name in arrays.keys() & _RANGE:
        arrays[name] = ranks.xp.broadcast_to(arrays[name], q.shape[:-2])
    settings = {name: x for name, x in settings.items() if name not in (*arrays, "key_range")}
    out, lse = ranks.differentiable(_Ring(ranks, layout, settings), arrays)
    return (out, lse) if _values.flag("return_lse", return_lse) else out


def _checked_layout(layout: Layout | None, q: Any, k: Any, causal: bool) -> Layout:
    if layout not in ("contiguous", "zigzag") and (layout is not None or causal):
        raise ValueError(
            f'attention: layout is {layout!r}. Say "zigzag" if to_zigzag reordered the sequence, '
            'which balances a causal mask, or "contiguous", which takes up to twice as long.'
        )
    if layout == "zigzag" and (q.shape[-3] % 2 or k.shape[-3] % 2):
        raise ValueError(
            f"attention: q has {q.shape[-3]} tokens and k {k.shape[-3]}; in the zigzag layout a "
            "rank holds two equal chunks, so both must be even."
        )
    return layout or "contiguous"


class _Ring:
    """A rank's tokens are one or two chunks. Each pair of chunks is a call of its own."""

    def __init__(self, ranks: Ranks, layout: Layout, settings: dict[str, Any]) -> None:
        self._ranks, self._layout, self._settings = ranks, layout, settings
        self._count = len(chunks_of(layout, 0, ranks.size))

    def forward(self, arrays: Arrays) -> tuple[Any, Any]:
        xp, queries = self._ranks.xp, self._cut(arrays["q"])
        wide = "float32" if arrays["q"].dtype.itemsize < 4 else None

        def visit(step: Any, kv: list[Any], so_far: Any) -> Any:
            results = list(so_far or [None] * self._count)
            for i, j, options in self._pairs(step, arrays, own=so_far is None):
                k, v = kv[j :: self._count]
                part = attention(queries[i], k, v, return_lse=True, out_dtype=wide, **options)
                results[i] = merge(*zip(results[i], part, strict=True)) if results[i] else part
            return results

        outs, lses = zip(*self._circulate(arrays, visit), strict=True)
        dtype = xp.bfloat16 if arrays["q"].dtype.itemsize == 1 else arrays["q"].dtype
        return self._joined(outs, dtype), xp.concatenate(lses, -1)

    def backward(self, arrays: Arrays, out: Any, lse: Any, dout: Any, dlse: Any) -> Arrays:
        """A shard's dk and dv follow it round, a step behind, and take a last one home."""
        ranks = self._ranks
        found: Arrays = {}
        douts, queries, outs = map(self._cut, (dout, arrays["q"], out))
        lses, dlses = self._cut(lse, -1), self._cut(dlse, -1)

        def add(total: Any, term: Any) -> Any:
            if total is None or term is None:
                return ranks.cast(term if total is None else total, lse.dtype)
            return total + term

        def visit(step: Any, kv: list[Any], so_far: Any) -> Any:
            dq = list(so_far[0]) if so_far else [None] * self._count
            earlier = ranks.pass_on(so_far[1]) if so_far else None
            dkv = [None] * len(kv)
            for i, j, options in self._pairs(step, arrays, own=so_far is None):
                k, v = kv[j :: self._count]
                part = attention_backward(
                    douts[i], queries[i], k, v, outs[i], lses[i], dlse=dlses[i], **options
                )
                dq[i] = add(dq[i], part.q)
                dkv[j :: self._count] = map(add, dkv[j :: self._count], (part.k, part.v))
                if part.sinks is not None:
                    found["sinks"] = found.get("sinks", 0) + part.sinks
            return dq, list(map(add, earlier(), dkv)) if earlier else dkv

        dq, dkv = self._circulate(arrays, visit)
        if ranks.size > 1:
            dkv = ranks.pass_on(dkv)()
        parts = {"q": dq, "k": dkv[: self._count], "v": dkv[self._count :]}
        return found | {name: self._joined(x, arrays[name].dtype) for name, x in parts.items()}

    def _circulate(self, arrays: Arrays, visit: Callable[[Any, list[Any], Any], State]) -> State:
        """Visit every rank's chunks of k and v, our own first, while the next are on their way."""
        ranks, last = self._ranks, self._ranks.size - 1

        def advance(step: Any, carried: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
            arriving = ranks.pass_on(carried[0])
            state = visit(step, *carried)
            return arriving(), state

        own = self._cut(arrays["k"]) + self._cut(arrays["v"]), None
        return visit(last, *(ranks.loop(1, last, advance, advance(0, own)) if last else own))

    def _pairs(self, step: Any, arrays: Arrays, own: bool) -> Iterator[tuple[int, int, Any]]:
        """Yield a chunk of our queries, one of the visiting keys, and the options between them."""
        rank, size = self._ranks.rank, self._ranks.size
        queries, keys = (arrays[name].shape[-3] // self._count for name in "qk")
        shift = (keys - queries) * self._count * size
        for i, ours in enumerate(chunks_of(self._layout, rank, size)):
            for j, theirs in enumerate(chunks_of(self._layout, (rank - step) % size, size)):
                query, key = ours * queries, theirs * keys
                options = self._settings | {"q_offset": query + shift - key}
                if "dropout" in options:
                    given = arrays.get("dropout_offset", options.get("dropout_offset"))
                    options["dropout_offset"] = moved(given, (0, 0, query, key), arrays["q"])
                options |= {n: arrays[n] for n in ("alibi_slopes", "seed") if n in arrays}
                if arrays.keys() & _RANGE:
                    options["key_range"] = tuple(
                        self._cut(arrays[n], -1)[i] - key if n in arrays else None for n in _RANGE
                    )
                if own and i == j:  # never left out, so that every sum has a first term
                    yield i, j, options | {"sinks": arrays.get("sinks")}
                elif not _is_hidden(options, queries, keys, keys_are_later=i < j and shift == 0):
                    yield i, j, options

    def _cut(self, array: Any, axis: int = -3) -> list[Any]:
        each, rest = array.shape[axis] // self._count, [slice(None)] * (-1 - axis)
        return [array[(..., slice(i * each, (i + 1) * each), *rest)] for i in range(self._count)]

    def _joined(self, chunks: Any, dtype: Any) -> Any:
        narrowed = [self._ranks.cast(x, dtype) for x in chunks]
        return self._ranks.xp.concatenate(narrowed, -3) if self._count > 1 else narrowed[0]


def _is_hidden(options: dict[str, Any], queries: int, keys: int, keys_are_later: bool) -> bool:
    """Whether the host can tell that no query sees a key. Otherwise the kernel finds that out."""
    left, right = options.get("window", (None, None))
    right, offset = 0 if options.get("causal") else right, options["q_offset"]
    if not isinstance(offset, int):
        return keys_are_later and right == 0
    return (right is not None and offset + queries + right <= 0) or (
        left is not None and offset - left >= keys
    )

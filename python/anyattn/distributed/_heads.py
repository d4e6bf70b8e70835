"""Head sharding: ranks trade their tokens of all heads for all tokens of their own heads."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from .. import _frameworks, _values
from .._api import attention
from .._options import AFTER_BATCH, DESCALES, Options
from ._ranks import Ranks, as_array, moved, ranks_of, refuse_options

if TYPE_CHECKING:
    from typing_extensions import Unpack

_TOKENS, _HEADS = -3, -2


def all_to_all_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    group: Any = None,
    return_lse: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Return this rank's rows of `attention` over the tokens of all ranks.

    Args:
        q, k, v: Rank r's is the r-th part of the tokens, `[*batch, tokens, heads, dim]`. The ranks
            must divide q's heads.
        group: A process group, or the name of a mesh axis.
        options: Those of `attention` for the whole problem, the same on every rank, but for
            `page_table` and the descales.
    """
    refuse_options(options, ("page_table", *DESCALES), "across devices.")
    ranks = ranks_of(q, group)
    arrays = {"q": q, "k": k} if v is None else {"q": q, "k": k, "v": v}
    _frameworks.require_same(_frameworks.of("q", q), arrays)
    if min(x.ndim for x in arrays.values()) < 3 or q.shape[_HEADS] % ranks.size:
        raise ValueError(
            f"attention: q has shape {tuple(q.shape)} and k {tuple(k.shape)}; each must be "
            f"(*batch, tokens, heads, dim), and the {ranks.size} ranks must divide q's heads. "
            "ring_attention takes any number."
        )
    mine = _for_own_heads(dict(options), q, k.shape[_HEADS], ranks)
    for name, x in arrays.items():
        arrays[name] = ranks.all_to_all(_with_heads_for_all(x, ranks), _HEADS, _TOKENS)
    out, lse = attention(arrays["q"], arrays["k"], arrays.get("v"), return_lse=True, **mine)
    out = ranks.all_to_all(out, _TOKENS, _HEADS)
    return (out, ranks.all_to_all(lse, -1, -2)) if _values.flag("return_lse", return_lse) else out


def _with_heads_for_all(x: Any, ranks: Ranks) -> Any:
    """Repeat key heads until the ranks divide them."""
    *leading, heads, dim = x.shape
    times = ranks.size // math.gcd(heads, ranks.size)
    if times == 1:
        return x
    repeated = ranks.xp.broadcast_to(x[..., None, :], (*leading, heads, times, dim))
    return repeated.reshape(*leading, heads * times, dim)


def _for_own_heads(options: dict[str, Any], q: Any, key_heads: int, ranks: Ranks) -> dict[str, Any]:
    heads = q.shape[_HEADS]
    for name, axes in AFTER_BATCH.items():
        x = options.get(name)
        if x is None or "heads" not in axes:
            continue
        x = as_array(name, x, q)
        if x.ndim < len(axes) or x.shape[-len(axes)] == 1:
            continue
        if x.shape[-len(axes)] != heads:
            raise ValueError(
                f"attention: {name} has shape {tuple(x.shape)}; it must have all {heads} heads."
            )
        options[name] = ranks.part(x, -len(axes))
    if (indices := options.get("indices")) is not None:
        indices = as_array("indices", indices, q)
        if indices.ndim >= 3 and indices.shape[_HEADS] > 1:
            if indices.shape[_HEADS] not in (heads, key_heads):
                raise ValueError(
                    f"attention: indices has shape {tuple(indices.shape)}; it must have 1, "
                    f"{key_heads} or {heads} lists for each block of queries."
                )
            options["indices"] = ranks.part(_with_heads_for_all(indices, ranks), _HEADS)
    if options.get("dropout"):
        ours = 0, ranks.rank * (heads // ranks.size), 0, 0
        options["dropout_offset"] = moved(options.get("dropout_offset"), ours, q)
    return options

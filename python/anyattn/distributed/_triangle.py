"""Triangle attention with its rows shared out. Only the bias crosses ranks."""

from __future__ import annotations

from typing import Any

from .. import _api, _frameworks
from .._options import Precision
from ._ranks import ranks_of


def triangle_attention(
    q: Any,
    k: Any,
    v: Any,
    bias: Any,
    mask: Any = None,
    scale: float | None = None,
    *,
    group: Any = None,
    return_lse: bool = False,
    deterministic: bool = False,
    precision: Precision | None = None,
) -> Any:
    """Run `anyattn.triangle_attention` on this rank's rows, and sum dbias over the ranks.

    Args:
        q, k, v, mask: This rank's rows, `[B, N / ranks, ...]`.
        bias: The whole of it, `[B, 1, H, Sq, Sk]`, alike on every rank. Or rank r's r-th part of
            its queries, `[B, 1, H, Sq / ranks, Sk]`, as a model gets from its own rows. The
            gradient has the same shape, and counts every rank's rows.
        group: A process group, or the name of a mesh axis.
    """
    ranks = ranks_of(q, group)
    if bias is not None:
        _frameworks.require_same(_frameworks.of("q", q), {"q": q, "bias": bias})
        if min(bias.ndim, q.ndim) > 2 and bias.shape[-2] * ranks.size == q.shape[-2]:
            copies = ranks.xp.broadcast_to(bias, (ranks.size, *bias.shape))
            bias = ranks.all_to_all(copies, 0, -2)[0]
        else:
            bias = ranks.shared(bias)
    return _api.triangle_attention(
        q, k, v, bias, mask, scale, return_lse=return_lse, deterministic=deterministic,
        precision=precision,
    )  # fmt: skip

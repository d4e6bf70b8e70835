"""A call's floating-point operations, for the frameworks' counters."""

from __future__ import annotations

import math
from typing import Any

from .base import Call


def listed_keys(call: Call, keys: Any) -> Any:
    """Return how many of a sequence's keys count: with `indices`, as many as a list can name."""
    if "indices" not in call.arrays:
        return keys
    listed = call.arrays["indices"].shape[-1] * call.settings.get("block_keys", 1)
    return min(listed, keys) if type(listed) is type(keys) is int else listed


def flops(call: Call, scores: Any = None) -> Any:
    """Count as PyTorch does for its own attention: the matrix products, whatever is masked.

    `scores` is their number in each head. By default, varlen sequences count as equally long.
    """
    q, k = call.arrays["q"], call.arrays["k"]
    if scores is None:
        keys = k.shape[-3]
        if "page_table" in call.arrays:
            keys *= call.arrays["page_table"].shape[-1]
        if "cu_seqlens_k" in call.arrays:
            keys //= max(call.arrays["cu_seqlens_k"].shape[0] - 1, 1)
        scores = math.prod(q.shape[:-2]) * listed_keys(call, keys)
    heads, dim, value_dim = q.shape[-2], q.shape[-1], call.value_dim
    return 2 * heads * scores * (3 * dim + 2 * value_dim if call.is_derivative else dim + value_dim)

"""transformers' masks in linear memory, where each query sees one run of keys.

Padding, windows, chunks, documents and caches all give such masks. A model hands its mask from
layer to layer, between devices and into compiled graphs, and takes only a tensor of four axes for a
finished one. So the runs are an int32 tensor, whose shape says which kernels will do:

    [batch, 1, 1, 2]   (start, end), the same for every query
    [batch, 1, 1, 3]   (start, end, q_offset): that, and causal
    [batch, 1, Sq, 2]  (start, end) for each query
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._flash import Options

_MOST_AT_ONCE = 2**26  # of a mask's elements
_WIDEST = 3


def is_spans(mask: Tensor, keys: int) -> bool:
    return mask.dtype is torch.int32 and mask.dim() == 4 and mask.shape[3] <= _WIDEST < keys


def options_of(spans: Tensor) -> Options:
    if spans.shape[2] > 1:
        return {"key_range": spans[:, 0].unbind(-1)}
    start, end, *offset = spans[:, 0, 0].unbind(-1)
    options: Options = {"kv_starts": start, "kv_lengths": end}
    return options | {"causal": True, "q_offset": offset[0]} if offset else options


def make_mask(
    batch_size: int, q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: int = 0,
    **pattern: Any,
) -> Tensor | None:  # fmt: skip
    """Return None for no mask or a plain causal one, else the spans, or failing that booleans."""
    from transformers.masking_utils import sdpa_mask
    from transformers.utils.import_utils import is_tracing

    def booleans(first: int, count: int, **changes: Any) -> Any:
        return sdpa_mask(
            batch_size=batch_size, q_length=count, kv_length=kv_length, q_offset=q_offset + first,
            kv_offset=kv_offset, **pattern | changes,
        )  # fmt: skip

    # The choice below waits for the device, which a graph cannot.
    if (
        is_tracing(pattern.get("attention_mask"))
        or kv_length <= _WIDEST
        or 0 in (batch_size, q_length)
    ):
        return booleans(0, q_length)  # type: ignore[no-any-return]
    if _is_plain(q_length, kv_length, kv_offset, **pattern):
        return None

    always = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    step = max(1, _MOST_AT_ONCE // (batch_size * kv_length))
    parts = [
        _runs(booleans(first, min(step, q_length - first), **always))
        for first in range(0, q_length, step)
    ]
    start, end, count = torch.cat(parts, 2).unbind(-1)
    first, last = start.amin(2, keepdim=True), end.amax(2, keepdim=True)
    offset = torch.zeros_like(first) + (q_offset - kv_offset)
    causal_end = last.minimum(offset + torch.arange(1, q_length + 1, device=end.device))
    # A mask within a larger one is that one if it keeps as many.
    are_runs, are_same, are_causal = torch.stack([
        (count == (end - start).clamp(0)).all(),
        (count == (last - first).clamp(0)).all(),
        ((count == (causal_end - first).clamp(0)) & ((end <= causal_end) | (count == 0))).all(),
    ]).tolist()  # fmt: skip
    if not are_runs:
        return booleans(0, q_length, **always)  # type: ignore[no-any-return]
    columns = [first, last] if are_same else [first, last, offset] if are_causal else [start, end]
    return torch.stack(columns, -1).int()


def _is_plain(
    queries: int, keys: int, kv_offset: int, attention_mask: Tensor | None = None,
    local_size: int | None = None, allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False, **_: Any,
) -> bool:  # fmt: skip
    """Whether the layer's own `is_causal` says everything."""
    if not (allow_is_bidirectional_skip or (allow_is_causal_skip and queries in (1, keys))):
        return False
    if local_size is not None and kv_offset + keys >= local_size:
        return False
    return attention_mask is None or int(attention_mask[:, kv_offset:][:, :keys].sum()) == (
        len(attention_mask) * keys
    )


def _runs(mask: Tensor) -> Tensor:
    """Return each row's first key, the end of its last, and its count. An empty row is reversed."""
    keys = mask.shape[-1]
    count = mask.sum(-1)
    start = mask.view(torch.uint8).argmax(-1)
    end = keys - mask.flip(-1).view(torch.uint8).argmax(-1)
    return torch.stack([start.where(count > 0, keys), end.where(count > 0, 0), count], -1)

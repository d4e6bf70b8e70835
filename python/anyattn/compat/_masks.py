"""transformers' masks, in linear memory wherever each query sees one run of keys.

Padding, windows, chunks, documents and caches all give such masks. No mask is left for a layer's
`is_causal` to imply, since some models set that wrongly.
"""

from __future__ import annotations

import sys
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .._core import UnsupportedError
from ._flash import Options

_MOST_AT_ONCE = 2**26  # of a mask's elements
_MOVES = (torch.ops.aten._to_copy.default, torch.ops.aten.detach.default)


class Mask(Tensor):
    """Stands for eager attention's additive mask, and becomes that if a model reads or edits it.

    A model takes only a tensor for a finished mask, and hands it between devices and into compiled
    graphs. So all that it holds is `pattern`: booleans, or integers whose shape says what they are.

        [0], [1]       no mask; causal
        [batch, 2]     (start, end) of the keys
        [batch, 3]     (start, end, q_offset): that, and causal
        [batch, Sq, 2] (start, end) for each query
    """

    pattern: Tensor
    additive: Tensor | None = None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, pattern: Tensor, shape: Any, dtype: torch.dtype) -> Mask:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=pattern.device)

    def __init__(self, pattern: Tensor, shape: Any, dtype: torch.dtype) -> None:
        self.pattern = pattern

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Mask({tuple(self.shape)}, {self.pattern})"

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["pattern"], self.dtype

    @staticmethod
    def __tensor_unflatten__(held: dict[str, Tensor], dtype: Any, shape: Any, strides: Any) -> Mask:
        return Mask(held["pattern"], shape, dtype)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if op in _MOVES and first.additive is None and kwargs.get("dtype") in (None, first.dtype):
            return Mask(first.pattern.to(kwargs.get("device")), first.shape, first.dtype)
        args, kwargs = tree_map_only(Mask, Mask._written_out, (args, kwargs))
        return op(*args, **kwargs)

    def _written_out(self) -> Tensor:
        if self.additive is None:
            warnings.warn(
                "anyattn: this model reads its mask, so that takes quadratic memory.", stacklevel=1
            )
            options, (*_, queries, keys) = options_of(self), self.shape
            i, j = (torch.arange(n, device=self.device) for n in (queries, keys))
            start, end = options.get("kv_starts", 0), options.get("kv_lengths", keys)
            start, end, offset = (
                torch.as_tensor(x, device=self.device).reshape(-1, 1)
                for x in (start, end, options.get("q_offset", keys - queries))
            )
            if "causal" in options:
                end = end.minimum(offset + i + 1)
            start, end = options.get("key_range", (start, end))
            seen = options.get("mask", (start[:, None, :, None] <= j) & (j < end[:, None, :, None]))
            hidden = torch.full(
                self.shape, torch.finfo(self.dtype).min, dtype=self.dtype, device=self.device
            )
            self.additive = hidden.masked_fill_(seen, 0)
        return self.additive


def options_of(mask: Mask) -> Options:
    if mask.additive is not None:
        return {"bias": mask.additive}
    pattern = mask.pattern
    if pattern.dim() == 1:
        return {"causal": True} if pattern.shape[0] else {}
    if pattern.dim() > 2:
        return {"key_range": pattern.unbind(-1)} if pattern.dim() == 3 else {"mask": pattern}
    start, end, *offset = pattern.unbind(-1)
    options: Options = {"kv_starts": start, "kv_lengths": end}
    return {**options, "causal": True, "q_offset": offset[0]} if offset else options


def make_mask(
    batch_size: int, q_length: int, kv_length: int, q_offset: Any = 0, kv_offset: int = 0,
    dtype: torch.dtype = torch.float32, allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False, **others: Any,
) -> Tensor:  # fmt: skip
    """The two flags say that there is nothing to the mask but padding and any `local_size`."""
    from transformers.masking_utils import sdpa_mask
    from transformers.utils.import_utils import is_tracing

    def booleans(first: int = 0, count: int = q_length) -> Tensor:
        mask: Any = sdpa_mask(
            batch_size=batch_size, q_length=count, kv_length=kv_length, q_offset=q_offset + first,
            kv_offset=kv_offset, allow_is_causal_skip=False, **others,
        )  # fmt: skip
        return mask  # type: ignore[no-any-return]

    _refuse_own_attention(type(others.get("config")).__module__)
    shape = batch_size, 1, q_length, kv_length
    if is_tracing(others.get("attention_mask")) or 0 in shape:  # the rest waits for the device
        return booleans()
    causal = allow_is_causal_skip and q_length in (1, kv_length)
    if (causal or allow_is_bidirectional_skip) and _hides_nothing(kv_length, kv_offset, **others):
        size = 0 if allow_is_bidirectional_skip or q_length == 1 else 1
        return Mask(torch.empty(size, device=others.get("device")), shape, dtype)
    step = max(1, _MOST_AT_ONCE // (batch_size * kv_length))
    runs = [_runs(booleans(i, min(step, q_length - i))) for i in range(0, q_length, step)]
    pattern = _simplest(torch.cat(runs, 1), q_offset - kv_offset)
    return Mask(booleans() if pattern is None else pattern, shape, dtype)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _refuse_own_attention(configuration: str) -> None:
    """transformers accepts the name for a model that would never call us."""
    model = sys.modules.get(configuration.replace(".configuration_", ".modeling_"))
    if (
        ".configuration_" in configuration
        and model
        and "ALL_ATTENTION_FUNCTIONS" not in vars(model)
    ):
        raise UnsupportedError(
            f'attention: attn_implementation is "anyattn", but {model.__name__} has its own '
            "attention, and does not call AttentionInterface. Leave attn_implementation out."
        )


def _hides_nothing(
    keys: int, first: int, attention_mask: Tensor | None = None, local_size: int | None = None,
    **_: Any,
) -> bool:  # fmt: skip
    if local_size is not None and first + keys >= local_size:
        return False
    if attention_mask is None:
        return True
    return int(attention_mask[:, first : first + keys].sum()) == len(attention_mask) * keys


def _runs(mask: Tensor) -> Tensor:
    """Return each row's first key, the end of its last, and its count. An empty row is reversed."""
    rows, keys = mask[:, 0].view(torch.uint8), mask.shape[-1]
    start, end, count = rows.argmax(-1), keys - rows.flip(-1).argmax(-1), rows.sum(-1)
    return torch.stack([start.where(count > 0, keys), end.where(count > 0, 0), count], -1)


def _simplest(runs: Tensor, q_offset: Any) -> Tensor | None:
    """Return the pattern that the fastest kernels take, or None if a row is not one run."""
    start, end, count = runs.unbind(-1)
    first, last = start.amin(1, keepdim=True), end.amax(1, keepdim=True)
    offset = torch.zeros_like(first) + q_offset
    causal_end = last.minimum(offset + 1 + torch.arange(end.shape[1], device=end.device))
    # A mask within a larger one is that one if it keeps as many.
    are_runs, are_same, are_causal = torch.stack([
        (count == (end - start).clamp(0)).all(),
        (count == (last - first).clamp(0)).all(),
        ((count == (causal_end - first).clamp(0)) & ((end <= causal_end) | (count == 0))).all(),
    ]).tolist()  # fmt: skip
    if are_same or are_causal:
        return torch.cat([first, last] if are_same else [first, last, offset], 1)
    return runs[..., :2].contiguous() if are_runs else None

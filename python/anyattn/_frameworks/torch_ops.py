"""The operator that stands for a call in PyTorch's traced graphs.

Exported programs store its name and arguments, so a new argument goes last, with a default.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx.experimental import symbolic_shapes

from .base import Call
from .torch_tensors import TENSORS

# Each option's type, under its name in a Call. One that may be an array has an "_array" twin.
_OPTIONS = {
    "scale": "float?",
    "causal": "bool?",
    "q_offset": "SymInt?",
    "q_offset_array": "Tensor?",
    "window_left": "SymInt?",
    "window_right": "SymInt?",
}
_OPTION_NAMES = tuple(_OPTIONS)
_OPTION_SCHEMA = ", ".join(f"{kind} {name}=None" for name, kind in _OPTIONS.items())


def flatten(call: Call) -> list[Any]:
    """Return a call's options in the operator's order."""
    return [
        call.arrays.get(name[: -len("_array")])
        if name.endswith("_array")
        else call.settings.get(name)
        for name in _OPTION_NAMES
    ]


def _unflatten(arrays: dict[str, Any], options: tuple[Any, ...], out_dtype: str | None) -> Call:
    settings: dict[str, Any] = {}
    for name, value in zip(_OPTION_NAMES, options, strict=False):  # trailing defaults are left out
        if value is not None:
            (arrays if name.endswith("_array") else settings)[name.removesuffix("_array")] = value
    return Call(arrays, settings, True, out_dtype)


def _empty_in_order(like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """The core's rule for an output's strides, over symbolic sizes."""
    holds = getattr(symbolic_shapes, "guard_or_false", bool)
    order = list(range(like.dim()))
    stepping = [a for a in order if not holds(like.size(a) == 1) and not holds(like.stride(a) == 0)]
    for index, a in enumerate(stepping):
        for b in stepping[index + 1 :]:
            if holds(like.stride(order[a]) < like.stride(order[b])):
                order[a], order[b] = order[b], order[a]
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)


def _forward(q: Any, k: Any, v: Any, out_dtype: str | None, *options: Any) -> tuple[Any, Any]:
    return TENSORS.forward(_unflatten({"q": q, "k": k, "v": v}, options, out_dtype))


def _fake_forward(q: Any, k: Any, v: Any, out_dtype: str | None, *options: Any) -> tuple[Any, Any]:
    if min(q.dim(), v.dim()) < 3:  # the rest is checked when the graph runs
        raise ValueError(f"attention: q has {q.dim()} axes and v {v.dim()}; each needs at least 3.")
    *batch, queries, heads, _ = q.shape
    dtype = torch.float32 if out_dtype == "float32" else q.dtype
    lse = q.new_empty((*batch, heads, queries), dtype=torch.promote_types(q.dtype, torch.float32))
    return _empty_in_order(q, (*q.shape[:-1], v.shape[-1]), dtype), lse


torch.library.define(
    "anyattn::forward",
    f"(Tensor q, Tensor k, Tensor v, str? out_dtype, {_OPTION_SCHEMA}) -> (Tensor, Tensor)",
    tags=getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order),
)
torch.library.impl("anyattn::forward", "default", _forward)
torch.library.register_fake("anyattn::forward", _fake_forward)
forward = torch.ops.anyattn.forward.default

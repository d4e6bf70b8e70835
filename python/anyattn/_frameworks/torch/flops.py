"""The operators' formulas for `FlopCounterMode`, which the compiler's partitioner reads too."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..._options import OFFSETS
from ..base import Call
from ..cost import flops, listed_keys
from . import ops


def _count(describe: Callable[..., Call], *arguments: Any, **_: Any) -> Any:
    call = describe(*arguments)
    offsets: list[Any] = [call.arrays.get(name) for name in OFFSETS]
    if not all(type(x) is torch.Tensor and not x.is_meta for x in offsets):
        return flops(call)
    queries, keys = (x.diff().tolist() for x in offsets)
    return flops(call, sum(q * listed_keys(call, k) for q, k in zip(queries, keys, strict=True)))


def _add_to(registry: dict[Any, Any]) -> None:
    for operator in torch.ops.anyattn.forward, torch.ops.anyattn.forward_with_max:
        registry.setdefault(operator, partial(_count, ops.forward_call))
    registry.setdefault(torch.ops.anyattn.backward, partial(_count, ops.backward_call))
    registry.setdefault(torch.ops.anyattn.jvp, partial(_count, ops.jvp_call))


def declare() -> None:
    """Tell the counters that are still to be made. The import loads Triton, so it is put off."""
    from torch.utils import flop_counter

    _add_to(flop_counter.flop_registry)


def declare_to_running_counters() -> None:
    """Each copied the formulas when it was made."""
    for mode in _get_current_dispatch_mode_stack():
        if type(mode).__name__ == "_FlopCounterMode":
            _add_to(mode.counter.flop_registry)  # type: ignore[attr-defined]

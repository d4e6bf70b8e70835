"""What this build can run on a target, found by asking the planner."""

from __future__ import annotations

import bisect

from . import _core
from ._frameworks.base import Call, plan_either
from ._info import CPU

_DTYPES = ("float16", "bfloat16", "float32", "float64")
_WIDEST_TRIED = 4096
_USUAL_DIM = 64


def _plan(target: str, dtype: str, dim: int, backward: bool) -> _core.Plan:
    arrays = dict.fromkeys("qkv", _core.Tensor((4, 4096, 16, dim), (), dtype, (CPU, 0)))
    return plan_either(arrays, Call(arrays, {}, ("out",)), target, backward)


def _describe(target: str, dtype: str, backward: bool) -> str:
    def is_refused(dim: int) -> bool:
        try:
            _plan(target, dtype, dim, backward)
        except _core.UnsupportedError:
            return True
        return False

    widest = bisect.bisect_left(range(1, _WIDEST_TRIED + 1), True, key=is_refused)
    if widest == 0:
        return "no kernel"
    sizes = "any head size" if widest == _WIDEST_TRIED else f"head sizes to {widest}"
    plan = _plan(target, dtype, min(widest, _USUAL_DIM), backward)
    return f"{sizes}, such as {plan.kernel}"


def support(target: str) -> list[str]:
    """Return a line for each type and pass. The hardware need not be present."""
    if not target:
        raise ValueError('the target is empty; it must be a name such as "sm90".')
    return [
        f"{dtype:<9} {name:<9} {_describe(target, dtype, name == 'backward')}"
        for dtype in _DTYPES
        for name in ("forward", "backward")
    ]

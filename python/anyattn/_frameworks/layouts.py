"""Results that are still to be allocated, and those that the caller gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import _core

# A shape, its strides in elements, and a dtype's name.
Layout = tuple[Sequence[int], Sequence[int], str]


def in_memory_order(
    layout: Layout, empty: Callable[[tuple[int, ...]], Any], permute: Callable[[Any, Any], Any]
) -> Any:
    """Allocate a dense layout as a row-major array with its axes permuted."""
    shape, strides, _ = layout
    axes = range(len(shape))
    order = sorted(axes, key=lambda axis: -strides[axis])
    array = empty(tuple(shape[axis] for axis in order))
    return array if order == list(axes) else permute(array, tuple(map(order.index, axes)))


def with_out(
    layouts: Mapping[str, Layout], out: _core.Tensor | None, out_dtype: str | None
) -> dict[str, Layout]:
    """Apply `out=` and `out_dtype=` to the layouts that the core gives."""
    shape, strides, dtype = layouts["out"]
    check_out_dtype(out_dtype, dtype)
    if out is None:
        return {**layouts, "out": (shape, strides, out_dtype or dtype)}
    out.require_writable("out")
    if out_dtype not in (None, out.dtype):
        raise TypeError(
            f"attention: out is {out.dtype} but out_dtype is {out_dtype}; they must agree. "
            "Leave out_dtype out."
        )
    return {name: layout for name, layout in layouts.items() if name != "out"}


def check_out_dtype(out_dtype: str | None, usual: str) -> None:
    if out_dtype not in (None, usual, "float32"):
        allowed = usual if usual == "float32" else f"{usual} or float32"
        raise TypeError(
            f"attention: out_dtype is {out_dtype}; for these inputs it must be {allowed}."
        )

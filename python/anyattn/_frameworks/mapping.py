"""The rule that PyTorch's and JAX's `vmap` share: the mapped axis becomes the first batch axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._options import OFFSETS, PER_SEQUENCE
from .base import Call


def is_packed(call: Call) -> bool:
    """Such a call can have no more batch axes, so it is mapped by a loop."""
    return any(name in call.arrays for name in OFFSETS)


def batched(call: Call, size: int, broadcast_to: Callable[[Any, tuple[int, ...]], Any]) -> Call:
    """Take a call whose arrays all start with an axis of `size` or 1, and make it valid."""
    batch_axes = call.arrays["q"].ndim - 3

    def fitted(name: str, array: Any) -> Any:
        first, *rest = array.shape
        if name in PER_SEQUENCE:  # whose axes line up from the right
            return array.reshape((first, *[1] * (batch_axes - array.ndim), *rest))
        if name in ("k", "v") and f"d{name}" not in call.results:  # else its gradient is summed
            return array
        return broadcast_to(array, (size, *rest))

    return call._replace(arrays={name: fitted(name, x) for name, x in call.arrays.items()})

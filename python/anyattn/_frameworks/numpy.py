"""NumPy, with ml_dtypes' bfloat16."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _core
from .._options import integer_list
from .array_api import capsule, in_memory_order
from .base import EagerFramework, Layout


def export_any_dtype(array: Any, stream: int | None = None) -> _core.Tensor:
    """NumPy and CuPy export ml_dtypes' types only as integers."""
    if array.dtype.type.__module__ != "ml_dtypes":
        return _core.Tensor(capsule(array, stream))
    return _core.Tensor(capsule(array.view(f"u{array.itemsize}"), stream), array.dtype.name)


def dtype_for(layout: Layout, like: Any) -> Any:
    return like.dtype if layout[2] == "bfloat16" else layout[2]


class NumPy(EagerFramework):
    name = "NumPy"

    def integers(self, name: str, values: Sequence[Any], like: Any) -> Any:
        return integer_list(name, values)

    def export(self, name: str, array: Any) -> _core.Tensor:
        try:
            return export_any_dtype(array)
        except BufferError:
            # DLPack cannot express a swapped byte order, nor strides between whole elements.
            if name == "out":
                raise
            return export_any_dtype(array.astype(array.dtype.newbyteorder("=")))

    def empty(self, layout: Layout, like: Any) -> Any:
        dtype = dtype_for(layout, like)
        return in_memory_order(layout, lambda shape: np.empty(shape, dtype), np.transpose)


FRAMEWORK = NumPy()

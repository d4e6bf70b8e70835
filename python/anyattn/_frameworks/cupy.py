"""CuPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cupy

from .. import _core
from .._options import integer_list
from .array_api import in_memory_order
from .base import EagerFramework, Layout
from .numpy import dtype_for, export_any_dtype

_NO_SYNC = -1


class CuPy(EagerFramework):
    name = "CuPy"

    def integers(self, name: str, values: Sequence[Any], like: Any) -> Any:
        with like.device:
            return cupy.asarray(integer_list(name, values))

    def export(self, name: str, array: Any) -> _core.Tensor:
        return export_any_dtype(array, _NO_SYNC)

    def empty(self, layout: Layout, like: Any) -> Any:
        dtype = dtype_for(layout, like)
        with like.device:
            return in_memory_order(layout, lambda shape: cupy.empty(shape, dtype), cupy.transpose)

    def stream(self, like: Any) -> int:
        return int(cupy.cuda.get_current_stream(like.device.id).ptr)


FRAMEWORK = CuPy()

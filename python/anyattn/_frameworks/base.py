"""What an adapter supplies, and the calls that are built from it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _core

# A shape, its strides in elements, and a dtype's name.
Layout = tuple[Sequence[int], Sequence[int], str]


class Call(NamedTuple):
    arrays: dict[str, Any]  # q, k and v; out and the options that are arrays, if given
    settings: dict[str, Any]  # the other options
    return_lse: bool
    out_dtype: str | None


class Framework(ABC):
    """A library of arrays."""

    name: str

    def name_for(self, array: Any) -> str:
        return self.name

    def dtype_name(self, dtype: Any, like: Any) -> str:
        """Return the name, such as "bfloat16", of what a user gave as `out_dtype`."""
        if isinstance(dtype, str):
            return dtype
        try:
            return str(np.dtype(dtype).name)
        except TypeError:
            raise TypeError(
                f"attention: out_dtype is {dtype!r}; it must be a {self.name_for(like)} dtype."
            ) from None

    @abstractmethod
    def integers(self, name: str, values: Sequence[Any], like: Any) -> Any:
        """Return `values` as an array on `like`'s device."""

    @abstractmethod
    def forward(self, call: Call) -> tuple[Any, Any]:
        """Return out, and lse or None."""

    @abstractmethod
    def explain(self, call: Call, target: str) -> _core.Plan:
        """Return the plan for `target`, or for the arrays' device if that is empty."""


class EagerFramework(Framework):
    """One whose arrays are memory that a kernel can be given at once."""

    @abstractmethod
    def export(self, name: str, array: Any) -> _core.Tensor:
        """Return the array through DLPack, with no synchronisation."""

    @abstractmethod
    def empty(self, layout: Layout, like: Any) -> Any:
        """Allocate on `like`'s device and current stream, from the framework's allocator."""

    def stream(self, like: Any) -> int:
        """Return the current CUDA stream of `like`'s device."""
        return 0

    def describe(self, name: str, array: Any) -> _core.Tensor:
        """Return the array's layout, at least. It need not have memory."""
        return self.tensor(name, array)

    def tensor(self, name: str, array: Any) -> _core.Tensor:
        try:
            return self.export(name, array)
        except (BufferError, RuntimeError, TypeError) as error:
            raise TypeError(
                f"attention: {name} ({array.dtype}) cannot be passed through DLPack: {error}. It "
                "must be an ordinary strided array of float16, bfloat16, float32 or float64."
            ) from None

    def forward(self, call: Call) -> tuple[Any, Any]:
        arguments = call.settings | {name: self.tensor(name, x) for name, x in call.arrays.items()}
        plan, layouts = plan_forward(arguments, call)
        results = self.launch(plan, arguments, layouts, call.arrays["q"])
        return results.get("out", call.arrays.get("out")), results.get("lse")

    def explain(self, call: Call, target: str) -> _core.Plan:
        arguments = call.settings | {
            name: self.describe(name, x) for name, x in call.arrays.items()
        }
        return plan_forward(arguments, call, target)[0]

    def launch(
        self, plan: _core.Plan, arguments: dict[str, Any], layouts: dict[str, Layout], like: Any
    ) -> dict[str, Any]:
        """Allocate the outputs and the workspace, and run."""
        results = {name: self.empty(layout, like) for name, layout in layouts.items()}
        for name, array in results.items():
            arguments[name] = writable(name, self.tensor(name, array))
        workspace = None
        if size := plan.workspace_bytes:
            workspace = self.tensor("workspace", self.empty(((size,), (1,), "uint8"), like))
        _core.run(plan, arguments, workspace, self.stream(like))
        return results


def output_layouts(arguments: dict[str, Any], call: Call) -> dict[str, Layout]:
    """Check the inputs, and return the outputs that remain to be allocated."""
    (shape, strides, dtype), lse = _core.output_layouts(arguments)
    if call.out_dtype not in (None, dtype, "float32"):
        raise TypeError(
            f"attention: out_dtype is {call.out_dtype}; it must be q's dtype, {dtype}, or float32."
        )
    layouts: dict[str, Layout] = {}
    if (out := arguments.get("out")) is None:
        layouts["out"] = shape, strides, call.out_dtype or dtype
    elif call.out_dtype not in (None, writable("out", out).dtype):
        raise TypeError(
            f"attention: out is {out.dtype} but out_dtype is {call.out_dtype}; they must agree. "
            "Leave out_dtype out."
        )
    if call.return_lse:
        layouts["lse"] = lse
    return layouts


def plan_forward(
    arguments: dict[str, Any], call: Call, target: str = ""
) -> tuple[_core.Plan, dict[str, Layout]]:
    """Plan with stand-ins for the outputs, so that a refused call allocates nothing."""
    layouts = output_layouts(arguments, call)
    device = arguments["q"].device
    stand_ins = {name: _core.Tensor(*layout, device) for name, layout in layouts.items()}
    return _core.plan(arguments | stand_ins, target), layouts


def writable(name: str, tensor: _core.Tensor) -> _core.Tensor:
    if not tensor.writable:
        raise ValueError(f"attention: {name} is read-only; it must be a writable array.")
    return tensor

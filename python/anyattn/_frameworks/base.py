"""What an adapter supplies, and the calls that are built from it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .. import _core
from .layouts import Layout, with_out
from .merging import Parts, plan_merge

CACHES = ("k_cache", "v_cache")
WRITTEN = ("out", *CACHES)  # the caller's arrays that a copy cannot stand in for
DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")
_FLOATS = ("float32", "float64", "float16", "bfloat16")
# [*batch, tokens, heads, dim]: each of these, its gradient and its tangent.
LIKE_Q = tuple(kind + name for kind in ("", "d", "t") for name in ("q", "k", "v", "out"))
TANGENTS = ("tq", "tk", "tv")
NO_TANGENT = "attention: {} has a tangent, and forward mode takes only those of q, k and v."
NO_SLOPE_GRADIENT = (
    "attention: alibi_slopes has no gradient. {} them, or to learn them, pass the distances times "
    "the slopes as bias."
)


def every_gradient(arrays: dict[str, Any]) -> tuple[str, ...]:
    return tuple(f"d{name}" for name in DIFFERENTIABLE if name in arrays)


def _swap_heads(array: Any) -> Any:
    return array.swapaxes(-3, -2)


def with_heads_swapped(
    arrays: dict[str, Any], swap: Callable[[Any], Any] = _swap_heads
) -> dict[str, Any]:
    return {name: swap(x) if name in LIKE_Q else x for name, x in arrays.items()}


@dataclass  # an older torch.compile cannot trace a named tuple's properties
class Call:
    """Any pass. Arrays and options have the names that the C++ API gives them."""

    arrays: dict[str, Any]  # the inputs, the options that are arrays, and any `out=`
    settings: dict[str, Any]  # the other options
    results: tuple[str, ...]
    out_dtype: str | None = None

    @property
    def is_backward(self) -> bool:
        return "dout" in self.arrays

    @property
    def is_derivative(self) -> bool:
        """Whether it is a backward pass, or forward mode's. Those take a forward call's results."""
        return "lse" in self.arrays

    @property
    def value_dim(self) -> Any:
        return self.arrays["v"].shape[-1] if "v" in self.arrays else self.settings["v_dim"]

    @property
    def recorded(self) -> tuple[str, ...]:
        """The results of a call that is traced or differentiated. A forward one always has lse."""
        if self.is_derivative:
            return self.results
        return ("out", "lse", "max") if "max" in self.results else ("out", "lse")

    @property
    def drops(self) -> bool:
        return bool(self.settings.get("dropout", 0) > 0)

    def changed(self, **fields: Any) -> Call:
        return replace(self, **fields)

    def allowing_tf32(self) -> Call:
        """Return the call as a framework's switch leaves it: its own `precision` comes first."""
        return self.changed(settings={"tf32": True} | self.settings)

    @property
    def given_out(self) -> Any:
        """The caller's array for the result, or None."""
        return None if "lse" in self.arrays else self.arrays.get("out")


def require_axes(call: Call, mapped: int = 0) -> None:
    """The one check that cannot wait until a traced call runs."""
    for name in "qkv":
        if name in call.arrays and (axes := call.arrays[name].ndim - mapped) < 3:
            raise ValueError(f"attention: {name} has {axes} axes; it needs at least 3.")


def result_shapes(call: Call) -> dict[str, tuple[Any, ...]]:
    """The core's rule, over sizes that may be symbolic."""
    if call.is_derivative:
        return {name: tuple(call.arrays[name[1:]].shape) for name in call.results}
    *batch, queries, heads, _ = call.arrays["q"].shape
    out = (*batch, queries, heads, call.value_dim)
    return {name: out if name == "out" else (*batch, heads, queries) for name in call.results}


def search_segments(ids: Any, xp: Any) -> tuple[Any, Any]:
    """`segment_bounds` for NumPy, CuPy or PyTorch. It numbers the runs of all rows in one list."""
    begins = xp.ones_like(ids, dtype=bool)
    begins[..., 1:] = ids[..., 1:] != ids[..., :-1]
    run = begins.reshape(-1).cumsum(0)
    start, end = (xp.searchsorted(run, run, side=x).reshape(ids.shape) for x in ("left", "right"))
    return start - start[..., :1], end - start[..., :1]


class Framework(ABC):
    """A library of arrays."""

    name: str

    def name_for(self, array: Any) -> str:
        return self.name

    def takes_foreign(self, name: str, array: Any) -> bool:
        """Whether this argument may come from another library, and will be converted."""
        return False

    def segment_bounds(self, ids: Any) -> tuple[Any, Any]:
        """Return where each element's run of equal ids starts and ends, along the last axis."""
        raise TypeError(
            f"attention: segment_ids is a {self.name_for(ids)} array; it must be one of PyTorch, "
            "JAX, CuPy or NumPy."
        )

    def dtype_name(self, dtype: Any, like: Any) -> str:
        """Return the name, such as "bfloat16", of what a user gave as `out_dtype`."""
        if isinstance(dtype, str) and dtype in _FLOATS:
            return dtype
        try:
            return str(np.dtype(dtype).name)
        except TypeError:
            raise TypeError(
                f"attention: out_dtype is {dtype!r}; it must be a {self.name_for(like)} dtype."
            ) from None

    @abstractmethod
    def constant(self, name: str, values: int | Sequence[Any], like: Any) -> Any:
        """Return an array on `like`'s device. One integer must need no copy from the host."""

    @abstractmethod
    def run(self, call: Call) -> dict[str, Any]:
        """Return the call's results, at least, by name."""

    def swap_heads(self, array: Any) -> Any:
        """Return a view in which the heads and the tokens have changed places."""
        return _swap_heads(array)

    def run_heads_first(self, call: Call) -> dict[str, Any]:
        """Like `run`, for arrays that are [*batch, heads, tokens, dim]."""
        arrays = with_heads_swapped(call.arrays, self.swap_heads)
        results = self.run(Call(arrays, call.settings, call.results))
        return with_heads_swapped(results, self.swap_heads)

    @abstractmethod
    def explain(self, call: Call, target: str, backward: bool) -> _core.Plan:
        """Return a forward call's plan, or its backward pass's. See `plan_either`."""

    def explain_heads_first(self, call: Call, target: str, backward: bool) -> _core.Plan:
        """Like `explain`, for `run_heads_first`."""
        arrays = with_heads_swapped(call.arrays, self.swap_heads)
        return self.explain(call.changed(arrays=arrays), target, backward)

    @abstractmethod
    def append(self, arrays: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        """Run `append_kv`, and return the caches, at least, by name."""

    @abstractmethod
    def merge(self, parts: Parts, out: Any, out_dtype: str | None) -> tuple[Any, Any]:
        """Return out and lse."""


class EagerFramework(Framework):
    """One whose arrays are memory that a kernel can be given at once."""

    exchange: object = None  # DLPack's C exchange table, which is then tried before `export`

    @abstractmethod
    def export(self, name: str, array: Any) -> _core.Tensor:
        """Return the array through DLPack, with no synchronisation."""

    @abstractmethod
    def empty(self, layout: Layout, like: Any) -> Any:
        """Allocate on `like`'s device and current stream, from the framework's allocator."""

    def stream(self, like: Any) -> int:
        """Return the current stream of `like`'s device."""
        return 0

    def describe(self, name: str, array: Any) -> _core.Tensor:
        """Return the array's layout, at least. It need not have memory."""
        return self.tensor(name, array)

    def explain_refusal(self, name: str, array: Any) -> None:
        """Raise a plainer error than DLPack's for an array that cannot be exported, if known."""

    def tensor(self, name: str, array: Any) -> _core.Tensor:
        try:
            return self.export(name, array)
        except (BufferError, RuntimeError, TypeError) as error:
            self.explain_refusal(name, array)
            raise TypeError(
                f"attention: {name} ({array.dtype}) cannot be passed through DLPack: {error}. It "
                "must be an ordinary strided array of a float type."
            ) from None

    def run(self, call: Call) -> dict[str, Any]:
        return self.launch(call)

    def launch(self, call: Call, heads_first: bool = False) -> dict[str, Any]:
        """Plan, allocate and run. `heads_first` says how q, k and v lie, but not the results."""
        arrays, settings, out_dtype = call.arrays, call.settings, call.out_dtype
        out = call.given_out
        if out is not None or out_dtype is not None:  # the core does not know their rules
            output_layouts(settings | {n: self.tensor(n, x) for n, x in arrays.items()}, call)
        results = _core.launch(self, arrays, settings, call.results, out_dtype, heads_first)
        return results if out is None else {"out": out} | results

    def explain(self, call: Call, target: str, backward: bool) -> _core.Plan:
        described = {name: self.describe(name, x) for name, x in call.arrays.items()}
        return plan_either(call.settings | described, call, target, backward)

    def append(self, arrays: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        tensors = {name: self.tensor(name, x) for name, x in arrays.items()}
        for name in tensors.keys() & CACHES:
            tensors[name].require_writable(name)
        _core.append_kv(settings | tensors, self.stream(arrays["k"]))
        return arrays

    def merge(self, parts: Parts, out: Any, out_dtype: str | None) -> tuple[Any, Any]:
        like, tensors = parts.outs[0], parts.mapped(self.tensor)
        layouts, size = plan_merge(
            tensors, None if out is None else self.tensor("out", out), out_dtype
        )
        results = {"out": out} | {name: self.empty(x, like) for name, x in layouts.items()}
        written = {name: self.tensor(name, x) for name, x in results.items()}
        for name, tensor in written.items():
            tensor.require_writable(name)
        workspace = None
        if size:
            workspace = self.tensor("workspace", self.empty(((size,), (1,), "uint8"), like))
        _core.merge(tensors, written["out"], written["lse"], workspace, self.stream(like))
        return results["out"], results["lse"]


def output_layouts(arguments: dict[str, Any], call: Call) -> dict[str, Layout]:
    """Check the inputs, and return the results that remain to be allocated."""
    natural = _core.output_layouts(arguments)
    layouts: dict[str, Layout] = {name: natural[name] for name in call.results}
    return (
        layouts if call.is_derivative else with_out(layouts, arguments.get("out"), call.out_dtype)
    )


def plan_call(
    arguments: dict[str, Any], call: Call, target: str = ""
) -> tuple[_core.Plan, dict[str, Layout]]:
    """Plan with stand-ins for the results."""
    layouts = output_layouts(arguments, call)
    return _core.plan(_with_stand_ins(arguments, layouts), target), layouts


def plan_either(arguments: dict[str, Any], call: Call, target: str, backward: bool) -> _core.Plan:
    """Plan for `target`, or if that is empty for the arrays' device. dout is laid out like out."""
    if backward:
        layouts = output_layouts(arguments, call.changed(results=("out", "lse")))
        arguments = _with_stand_ins(arguments, layouts)
        arguments["dout"] = arguments["out"]
        call = Call(arguments, {}, every_gradient(arguments))
    return plan_call(arguments, call, target)[0]


def _with_stand_ins(arguments: dict[str, Any], layouts: dict[str, Layout]) -> dict[str, Any]:
    device = arguments["q"].device
    return arguments | {name: _core.Tensor(*layout, device) for name, layout in layouts.items()}

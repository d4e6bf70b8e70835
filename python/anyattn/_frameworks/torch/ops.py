"""The operators that stand for the passes in PyTorch's traced graphs and under `vmap`.

Exported programs store their names and arguments, so a new argument goes last, with a default. A
new result takes a new operator.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental import symbolic_shapes

from ..._options import FIELDS
from .. import mapping
from ..base import TANGENTS, Call, plan_call, require_axes, result_shapes
from .stand_ins import stand_ins
from .tensors import TENSORS, refuse_wrappers

_OPTION_NAMES = tuple((field.name, field.type == "Tensor") for field in FIELDS)
_OPTION_SCHEMA = ", ".join(
    f"{field.type}? {field.name}{'_array' if field.type == 'Tensor' else ''}=None"
    for field in FIELDS
)
_ARRAYS = tuple(name for name, is_array in _OPTION_NAMES if is_array)
_SETTINGS = tuple(name for name, is_array in _OPTION_NAMES if not is_array)
_FORWARD_INPUTS = ("q", "k", "v")
_BACKWARD_INPUTS = ("dout", "q", "k", "v", "out", "lse", "dlse")
_JVP_INPUTS = ("q", "k", "v", "out", "lse", *TANGENTS)
# The array that each of the forward operator's arguments is, if it is one.
FORWARD_ARRAYS = (
    *_FORWARD_INPUTS,
    None,
    *(n if is_array else None for n, is_array in _OPTION_NAMES),
)


def refuse_unknown(given: dict[str, Any], known: tuple[str, ...]) -> None:
    """An operator has no place for another name, and would lose it."""
    for name in given:
        if name not in known:
            raise TypeError(f"attention: PyTorch's operator has no argument {name!r} of that kind.")


def name_of(call: Call) -> str:
    """Return the name of a call's operator."""
    if call.is_derivative:
        return "backward" if call.is_backward else "jvp"
    return "forward_with_max" if "max" in call.results else "forward"


def flatten(call: Call) -> list[Any]:
    """Return a call as its operator's arguments."""
    arrays, settings = call.arrays, call.settings
    inputs = _PASSES[name_of(call)][0]
    refuse_unknown(arrays, inputs + _ARRAYS)
    refuse_unknown(settings, _SETTINGS)
    refuse_wrappers(arrays)
    options = [(arrays if is_array else settings).get(name) for name, is_array in _OPTION_NAMES]
    between = " ".join(call.results) if call.is_derivative else call.out_dtype
    return [*(arrays.get(name) for name in inputs), between, *options]


def forward_call(*arguments: Any) -> Call:
    arrays, out_dtype, settings = _unflatten(_FORWARD_INPUTS, arguments)
    return Call(arrays, settings, ("out", "lse"), out_dtype)


def forward_with_max_call(*arguments: Any) -> Call:
    arrays, out_dtype, settings = _unflatten(_FORWARD_INPUTS, arguments)
    return Call(arrays, settings, ("out", "lse", "max"), out_dtype)


def backward_call(*arguments: Any) -> Call:
    arrays, wanted, settings = _unflatten(_BACKWARD_INPUTS, arguments)
    return Call(arrays, settings, tuple(wanted.split()))


def jvp_call(*arguments: Any) -> Call:
    arrays, wanted, settings = _unflatten(_JVP_INPUTS, arguments)
    return Call(arrays, settings, tuple(wanted.split()))


def _unflatten(
    inputs: Sequence[str], arguments: Sequence[Any]
) -> tuple[dict[str, Any], Any, dict[str, Any]]:
    arrays = {name: x for name, x in zip(inputs, arguments, strict=False) if x is not None}
    between, *options = arguments[len(inputs) :]
    settings: dict[str, Any] = {}
    for (name, is_array), value in zip(_OPTION_NAMES, options, strict=False):  # may stop short
        if value is not None:
            (arrays if is_array else settings)[name] = value
    return arrays, between, settings


def dispatch(call: Call) -> dict[str, Any]:
    """Run a call through its operator."""
    results = _PASSES[name_of(call)][1](*flatten(call))
    return dict(zip(call.recorded, results, strict=True))


def _empty_in_order(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """The core's rule for a result's strides, over symbolic sizes."""
    holds = getattr(symbolic_shapes, "guard_or_false", bool)
    order = list(range(like.dim()))
    stepping = [a for a in order if not holds(like.size(a) == 1) and not holds(like.stride(a) == 0)]
    for index, a in enumerate(stepping):
        for b in stepping[index + 1 :]:
            if holds(like.stride(order[a]) < like.stride(order[b])):
                order[a], order[b] = order[b], order[a]
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)


def _fake(call: Call) -> dict[str, Any]:
    q = call.arrays["q"]
    if arguments := stand_ins({"q": q} | call.arrays, call.settings):
        plan_call(arguments, call, "baseline")
    require_axes(call)
    if call.is_derivative:
        inputs = {name: call.arrays[name[1:]] for name in call.results}
        return {name: _empty_in_order(x, x.shape, x.dtype) for name, x in inputs.items()}
    shapes = result_shapes(call)
    usual = torch.bfloat16 if q.dtype is torch.float8_e4m3fn else q.dtype
    dtype = torch.float32 if call.out_dtype == "float32" else usual
    lse = q.new_empty(shapes["lse"], dtype=torch.promote_types(usual, torch.float32))
    results = {"out": _empty_in_order(q, shapes["out"], dtype), "lse": lse}
    return results | {"max": torch.empty_like(lse)} if "max" in call.results else results


def _mapped(call: Call, axes: dict[str, int], size: int) -> dict[str, Any]:
    """Run `size` calls at once. `axes` has the arrays that differ between them."""
    arrays = {n: x.movedim(axes[n], 0) if n in axes else x[None] for n, x in call.arrays.items()}
    require_axes(call.changed(arrays=arrays), mapped=1)
    if mapping.needs_a_loop(call):
        rows = [{n: x[i if n in axes else 0] for n, x in arrays.items()} for i in range(size)]
        parts = [dispatch(call.changed(arrays=row)) for row in rows]
        return {name: torch.stack([part[name] for part in parts]) for name in call.results}
    return mapping.run_batched(
        call.changed(arrays=arrays), size, TENSORS, torch.broadcast_to, dispatch
    )


def _define(name: str, schema: str, describe: Callable[..., Call], pack: type) -> Any:
    def as_kernel(run: Callable[[Call], dict[str, Any]]) -> Callable[..., Any]:
        return lambda *arguments: pack(run(describe(*arguments)).values())

    def vmap(info: Any, in_dims: Sequence[int | None], *arguments: Any) -> tuple[Any, Any]:
        is_tensor = [isinstance(x, torch.Tensor) for x in arguments]
        axes = [d if t else x for d, t, x in zip(in_dims, is_tensor, arguments, strict=True)]
        results = _mapped(describe(*arguments), describe(*axes).arrays, info.batch_size)
        return pack(results.values()), pack(0 for _ in results)

    tag = getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)
    torch.library.define(f"anyattn::{name}", schema, tags=(tag, torch.Tag.pt2_compliant_tag))
    torch.library.impl(f"anyattn::{name}", "default", as_kernel(TENSORS.run))
    torch.library.register_fake(f"anyattn::{name}", as_kernel(_fake))
    torch.library.register_vmap(f"anyattn::{name}", vmap)
    return getattr(torch.ops.anyattn, name).default


_FORWARD_SCHEMA = f"(Tensor q, Tensor k, Tensor? v, str? out_dtype, {_OPTION_SCHEMA})"
forward = _define("forward", f"{_FORWARD_SCHEMA} -> (Tensor, Tensor)", forward_call, tuple)
forward_with_max = _define(
    "forward_with_max",
    f"{_FORWARD_SCHEMA} -> (Tensor, Tensor, Tensor)",
    forward_with_max_call,
    tuple,
)
backward = _define(
    "backward",
    "(Tensor dout, Tensor q, Tensor k, Tensor? v, Tensor out, Tensor lse, Tensor? dlse, "
    f"str wanted, {_OPTION_SCHEMA}) -> Tensor[]",
    backward_call,
    list,
)
jvp = _define(
    "jvp",
    "(Tensor q, Tensor k, Tensor? v, Tensor out, Tensor lse, Tensor? tq, Tensor? tk, Tensor? tv, "
    f"str wanted, {_OPTION_SCHEMA}) -> Tensor[]",
    jvp_call,
    list,
)
_PASSES: dict[str, tuple[tuple[str, ...], Any]] = {
    "forward": (_FORWARD_INPUTS, forward),
    "forward_with_max": (_FORWARD_INPUTS, forward_with_max),
    "backward": (_BACKWARD_INPUTS, backward),
    "jvp": (_JVP_INPUTS, jvp),
}

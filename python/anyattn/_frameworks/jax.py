"""JAX, through an XLA custom call, eagerly and under its transformations."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jaxlib
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .. import _core
from .._info import CPU, CUDA
from .._options import integer_list
from .base import Call, Framework, output_layouts, plan_forward

Device = tuple[int, int]


def _register_handlers() -> None:
    def version(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", text)[:3]]

    # An older jaxlib would not refuse the handlers, but fail to start.
    if version(jaxlib.__version__) < version(_core.OLDEST_JAXLIB):
        raise _core.UnsupportedError(
            f"attention: jaxlib is {jaxlib.__version__}, and this build needs "
            f"{_core.OLDEST_JAXLIB} or later. Upgrade JAX."
        )
    for name, platform, handler in _core.xla_handlers():
        jax.ffi.register_ffi_target(name, handler, platform=platform)


def _dlpack_device(platform: str, index: int = 0) -> Device:
    if platform not in ("cpu", "cuda", "gpu"):
        raise _core.UnsupportedError(
            f"attention: JAX is running on {platform}, and this build has no kernel for that. Use "
            "the CPU or a CUDA GPU."
        )
    return (CPU, 0) if platform == "cpu" else (CUDA, index)


def _stand_ins(call: Call, device: Device) -> dict[str, Any]:
    return call.settings | {
        name: _core.Tensor(x.shape, (), x.dtype.name, device) for name, x in call.arrays.items()
    }


def _lower_check(context: Any, operand: Any, *, check: Callable[[Device], object]) -> list[Any]:
    for platform in context.platforms or context.module_context.platforms:
        check(_dlpack_device(platform))
    return [operand]


# The identity. A traced array has no device until it is lowered, so only then can a call that has
# no kernel raise UnsupportedError rather than fail inside XLA.
_checked = Primitive("anyattn_check")
_checked.def_impl(lambda x, check: x)
_checked.def_abstract_eval(lambda x, check: x)
batching.defvectorized(_checked)
mlir.register_lowering(_checked, _lower_check)


def _custom_call(
    target: str, operands: dict[str, Any], results: dict[str, Any], settings: dict[str, Any]
) -> dict[str, Any]:
    """Call a handler. It finds its buffers through the attributes that are made here."""
    places = {f"{name}_operand": index for index, name in enumerate(operands)}
    places |= {f"{name}_result": index for index, name in enumerate(results)}
    wide = {bool: np.bool_, int: np.int64, float: np.float64}
    attributes = {name: wide[type(value)](value) for name, value in (settings | places).items()}
    call = jax.ffi.ffi_call(target, list(results.values()), vmap_method="expand_dims")
    return dict(zip(results, call(*operands.values(), **attributes), strict=True))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _forward(
    arrays: dict[str, Any], settings: tuple[Any, ...], return_lse: bool, out_dtype: str | None
) -> dict[str, Any]:
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in arrays.items()}
    call = Call(shapes, dict(settings), return_lse, out_dtype)
    layouts = output_layouts(_stand_ins(call, (CPU, 0)), call)
    results = {name: jax.ShapeDtypeStruct(tuple(x[0]), x[2]) for name, x in layouts.items()}

    def check(device: Device) -> None:
        plan_forward(_stand_ins(call, device), call)

    @jax.custom_jvp
    def launch(operands: dict[str, Any]) -> dict[str, Any]:
        operands = operands | {"q": _checked.bind(operands["q"], check=check)}
        if (offsets := operands.get("q_offset")) is not None:
            # vmap adds its axis in front, so this must have all of the batch's axes.
            missing = operands["q"].ndim - 3 - offsets.ndim
            operands["q_offset"] = offsets.reshape((1,) * missing + offsets.shape)
        return _custom_call("anyattn_forward", operands, results, call.settings)

    @launch.defjvp
    def refuse(primals: Any, tangents: Any) -> NoReturn:
        raise _core.UnsupportedError(
            "attention: q, k or v needs a gradient, and this version has no backward pass. Pass "
            "them through jax.lax.stop_gradient."
        )

    return launch(arrays)


class Jax(Framework):
    name = "JAX"

    def integers(self, name: str, values: Sequence[Any], like: Any) -> Any:
        wide = integer_list(name, values)
        narrowed = wide.astype(jax.dtypes.canonicalize_dtype(wide.dtype))
        if (narrowed != wide).any():
            raise ValueError(
                f"attention: {name} is {values}; it must fit in int32, JAX's widest integer unless "
                "jax_enable_x64 is set."
            )
        return jax.numpy.asarray(narrowed)

    def explain(self, call: Call, target: str) -> _core.Plan:
        _check_placement(call)
        q = call.arrays["q"]
        device = min(q.devices(), key=lambda d: d.id) if _is_concrete(q) else jax.local_devices()[0]
        where = (CPU, 0) if target else _dlpack_device(device.platform, device.local_hardware_id)
        return plan_forward(_stand_ins(call, where), call, target)[0]

    def forward(self, call: Call) -> tuple[Any, Any]:
        _check_placement(call)
        results = _forward(
            call.arrays, tuple(call.settings.items()), call.return_lse, call.out_dtype
        )
        return results["out"], results.get("lse")


def _is_concrete(array: Any) -> bool:
    return not isinstance(array, (jax.core.Tracer, jax.ShapeDtypeStruct))


def _check_placement(call: Call) -> None:
    if "out" in call.arrays:
        raise ValueError(
            "attention: out cannot be used with JAX, whose arrays are immutable. Use the result."
        )
    placed = [(n, x.devices()) for n, x in call.arrays.items() if _is_concrete(x) and x.committed]
    for name, devices in placed[1:]:
        if devices != placed[0][1]:
            raise ValueError(
                f"attention: {name} is on {devices} but {placed[0][0]} is on {placed[0][1]}; all "
                f"arrays must be on one device. Move {name} with jax.device_put."
            )


_register_handlers()
FRAMEWORK = Jax()

"""One device's call, as an XLA custom call."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterable
from typing import Any

import jax
import jax.export
import jaxlib
import numpy as np
from jax.extend.backend import get_backend

from ... import _core
from ..._info import CPU, CUDA, ROCM
from ..base import CACHES, LIKE_Q, Call, plan_call, require_axes, result_shapes, with_heads_swapped
from ..layouts import check_out_dtype
from .targets import CustomCall

Device = tuple[int, int]
_PLATFORMS = {"cpu": CPU, "cuda": CUDA, "rocm": ROCM}
# A setting: in memory, the arrays that are like q have their heads before their tokens.
HEADS_FIRST = "heads_first"
# Over this head size, the plan depends on whether XLA makes one buffer of k and v.
_WIDEST_PLAIN_HEAD = 256


def _register_handlers() -> None:
    def version(text: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", text)[:3]]

    # An older jaxlib would not refuse the handlers, but fail to start.
    if version(jaxlib.__version__) < version(_core.OLDEST_JAXLIB):
        raise _core.UnsupportedError(
            f"attention: jaxlib is {jaxlib.__version__}, and this build needs "
            f"{_core.OLDEST_JAXLIB} or later. Upgrade JAX."
        )
    for target, platform, handler in _core.xla_handlers():
        jax.ffi.register_ffi_target(target, handler, platform=platform)


def dlpack_device(platform: str, index: int = 0) -> Device:
    if platform == "gpu":  # which is what a device of either vendor says
        platform = "rocm" if "rocm" in get_backend(platform).platform_version else "cuda"
    if platform not in _PLATFORMS:
        raise _core.UnsupportedError(
            f"attention: JAX is running on {platform}, and this build has no kernel for that. Use "
            "the CPU, or an NVIDIA or AMD GPU."
        )
    return _PLATFORMS[platform], 0 if platform == "cpu" else index


def stand_in(array: Any, device: Device) -> _core.Tensor:
    return _core.Tensor(array.shape, (), array.dtype.name, device)


def swapped_stand_in(array: Any, device: Device) -> _core.Tensor:
    """Return `[*batch, heads, tokens, dim]` as the handler sees it under `HEADS_FIRST`."""
    *batch, heads, tokens, dim = range(array.ndim)
    axes = *batch, tokens, heads, dim
    strides = [math.prod(array.shape[axis + 1 :]) for axis in axes]
    return _core.Tensor([array.shape[axis] for axis in axes], strides, array.dtype.name, device)


def stand_ins(call: Call, device: Device) -> dict[str, Any]:
    settings = {name: x for name, x in call.settings.items() if name != HEADS_FIRST}
    return settings | {name: stand_in(x, device) for name, x in call.arrays.items()}


def are_static(arrays: Iterable[Any]) -> bool:
    """The core cannot check symbolic sizes, so the handler does when the program runs."""
    return not any(jax.export.is_symbolic_dim(size) for x in arrays for size in x.shape)


def check(call: Call) -> None:
    """Raise what any device would."""
    if are_static(call.arrays.values()):
        plan_call(stand_ins(call, (CPU, 0)), call, "baseline")
    require_axes(call)


def result_types(call: Call) -> dict[str, Any]:
    if call.is_derivative:
        dtypes = {name: call.arrays[name[1:]].dtype for name in call.results}
    else:
        usual = call.arrays["q"].dtype.name.replace("float8_e4m3fn", "bfloat16")
        check_out_dtype(call.out_dtype, usual)
        wide = usual if usual == "float64" else "float32"
        dtypes = {"out": call.out_dtype or usual, "lse": wide, "max": wide}
    return {name: jax.ShapeDtypeStruct(x, dtypes[name]) for name, x in result_shapes(call).items()}


def swapped_if_heads_first(settings: dict[str, Any], arrays: dict[str, Any]) -> dict[str, Any]:
    """XLA cancels a pair of these."""
    return with_heads_swapped(arrays) if settings.get(HEADS_FIRST) else arrays


def _attributes(settings: dict[str, Any], operands: Any, results: Any) -> dict[str, Any]:
    """The handler finds its buffers through these."""
    places = {f"{name}_operand": index for index, name in enumerate(operands)}
    places |= {f"{name}_result": index for index, name in enumerate(results)}
    wide = {bool: np.bool_, int: np.int64, float: np.float64}
    return {name: wide[type(x)](x) for name, x in (settings | places).items()}


def _workspace_bytes(call: Call, buffers: dict[str, Any]) -> int | None:
    """Plan as the handler will. `buffers` has the operands and results as they lie in memory."""
    k, v = buffers["k"], buffers.get("v")
    if v is not None and k.shape == v.shape and k.shape[-1] > _WIDEST_PLAIN_HEAD:
        return None
    arguments = stand_ins(call.changed(arrays=buffers), (CUDA, 0))
    if call.settings.get(HEADS_FIRST):
        arguments |= {n: swapped_stand_in(x, (CUDA, 0)) for n, x in buffers.items() if n in LIKE_Q}
    return _core.plan(arguments, "").workspace_bytes


def custom_call(call: Call) -> dict[str, Any]:
    swap = functools.partial(swapped_if_heads_first, call.settings)
    results = result_types(call)
    if call.settings.get(HEADS_FIRST):
        results |= jax.eval_shape(with_heads_swapped, results)
    operands = swap(call.arrays)
    buffers = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in operands.items()}
    launch = CustomCall(
        list(results.values()),
        _attributes(call.settings, operands, results),
        functools.partial(_workspace_bytes, call.changed(arrays={}), buffers | results),
    )
    return swap(dict(zip(results, launch(*operands.values()), strict=True)))


def append(arrays: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Return the caches. They are the last operands, and the handler sees them as results."""
    if are_static(arrays.values()):
        _core.validate_append(stand_ins(Call(arrays, settings, ()), (CPU, 0)))
    caches = {name: x for name, x in arrays.items() if name in CACHES}
    others = {name: x for name, x in arrays.items() if name not in CACHES}
    before = {f"{name}_before": len(others) + index for index, name in enumerate(caches)}
    launch = CustomCall(
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in caches.values()],
        _attributes(settings | before, others, caches),
        workspace_bytes=lambda: 0,
        aliases={len(others) + index: index for index in range(len(caches))},
    )
    results = jax.custom_batching.sequential_vmap(launch)(*others.values(), *caches.values())
    return dict(zip(caches, results, strict=True))


_register_handlers()

"""PyTorch: autocast, `out=`, and the way to autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from ... import _core, _options, _values
from ..base import NO_SLOPE_GRADIENT, TANGENTS, Call, with_heads_swapped
from ..merging import Parts
from . import autograd, inference, jagged, partitioner  # noqa: F401
from .tensors import (
    Tensors,
    fresh_seed,
    is_dtensor,
    lacks_seed,
    refuse_nested,
    refuse_wrappers,
    under_deterministic_switch,
)

_AUTOCAST = (torch.float32, torch.float16, torch.bfloat16)


def is_strided_tensor(name: str, array: object) -> bool:
    """Whether it is a tensor at all. What only passes for one that a kernel can read is refused."""
    if isinstance(array, torch.fx.Proxy):
        raise _core.UnsupportedError(
            f"attention: {name} is a Proxy of torch.fx.symbolic_trace, which has no shape. Use "
            "torch.export, or make the calling function a leaf with torch.fx.wrap."
        )
    if not isinstance(array, torch.Tensor):
        return False
    refuse_nested(name, array)
    return True


def autocast(call: Call) -> Call:
    device = call.arrays["q"].device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return call
    # A cache is too large to cast on every call, so there q follows it.
    cached = call.arrays["k"].dtype
    follows = "page_table" in call.arrays and cached is not torch.float8_e4m3fn
    dtype = cached if follows else torch.get_autocast_dtype(device)
    arrays = {
        name: x.to(dtype) if name in ("q", "k", "v", *TANGENTS) and x.dtype in _AUTOCAST else x
        for name, x in call.arrays.items()
    }
    return Call(arrays, call.settings, call.results, call.out_dtype)


def _with_fresh_seed(call: Call) -> Call:
    seed = fresh_seed(call.arrays["q"].device)
    return Call({**call.arrays, "seed": seed}, call.settings, call.results, call.out_dtype)


def refuse_learned_slopes(slopes: torch.Tensor | None) -> None:
    if slopes is not None and slopes.requires_grad and torch.is_grad_enabled():
        raise _core.UnsupportedError(NO_SLOPE_GRADIENT.format("Detach"))


def _refuse_learned_descales(call: Call) -> None:
    for name in _options.DESCALES:
        if name in call.arrays and call.arrays[name].requires_grad and torch.is_grad_enabled():
            raise _core.UnsupportedError(f"attention: {name} has no gradient. Detach it.")


def _prepared(call: Call) -> Call:
    refuse_learned_slopes(call.arrays.get("alibi_slopes"))
    if call.arrays["k"].dtype is torch.float8_e4m3fn:
        _refuse_learned_descales(call)
    return autocast(_with_fresh_seed(call) if lacks_seed(call) else call)


def _is_bare(call: Call) -> bool:
    """Whether there is surely nothing to trace, cast, draw or record. Most calls of a server."""
    if (
        autograd.is_watched()
        or torch._C._is_any_autocast_enabled()
        or forward_ad._current_level >= 0
        or "dropout" in call.settings
    ):
        return False
    records = torch.is_grad_enabled()
    for x in call.arrays.values():
        if type(x) not in autograd.PLAIN or (records and x.requires_grad):
            return False
    return not call.arrays["q"].is_meta


def _is_jagged(call: Call) -> bool:
    return torch.jagged in (call.arrays["q"].layout, call.arrays["k"].layout)


class PyTorch(Tensors):
    def run(self, call: Call) -> dict[str, Any]:
        if _is_bare(call):
            return self.launch(call)
        if not type(call.arrays["q"]) is type(call.arrays["k"]) is torch.Tensor:
            if _is_jagged(call):
                return jagged.run(call, self.run)
            if is_dtensor(call.arrays["q"]):
                return self._run_sharded(call)
        call = _prepared(call)
        return autograd.run(call) if call.given_out is None else self._run_into(call)

    def run_from_heads_first(self, call: Call) -> dict[str, Any]:
        """Run a forward call whose q, k and v, but not its out, have their heads first."""
        if _is_bare(call):
            return self.launch(call, heads_first=True)
        return self.run(Call(with_heads_swapped(call.arrays), call.settings, call.results))

    def run_heads_first(self, call: Call) -> dict[str, Any]:
        return with_heads_swapped(self.run_from_heads_first(call))

    def explain(self, call: Call, target: str, backward: bool) -> _core.Plan:
        if _is_jagged(call):
            call = jagged.as_varlen(call)
        refuse_wrappers(call.arrays)
        if lacks_seed(call):
            call = call.changed(settings=call.settings | {"seed": 0})
        if backward:
            call = under_deterministic_switch(call)
        return super().explain(autocast(call), target, backward)

    def append(self, arrays: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        return inference.append(arrays, settings)

    def merge(self, parts: Parts, out: Any, out_dtype: str | None) -> tuple[Any, Any]:
        return inference.merge(parts, out, out_dtype)

    def _run_sharded(self, call: Call) -> dict[str, Any]:
        from . import dtensor

        if call.given_out is not None:
            raise ValueError("attention: out cannot be used with DTensors. Use the result.")
        return dtensor.run(call, self.run)

    def _run_into(self, call: Call) -> dict[str, Any]:
        for name, tensor in call.arrays.items():
            if tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(
                    f"attention: out cannot be used under autodiff, and {name} needs a gradient. "
                    "Use the result, or call it under torch.no_grad()."
                )
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise ValueError(
                    f"attention: out cannot be used under autodiff, and {name} has a tangent. Use "
                    "the result."
                )
        if not autograd.is_traced(call):
            return self.launch(call)
        arrays = dict(call.arrays)
        given = arrays.pop("out")
        dtype = self.dtype_name(given.dtype, given)
        results = autograd.run(Call(arrays, call.settings, call.results, dtype))
        if given.shape != (shape := results["out"].shape):
            raise ValueError(f"attention: out has shape {given.shape}; it must be {shape}.")
        return {**results, "out": given.copy_(results["out"])}


_values.may_be_symbolic = torch.compiler.is_compiling
FRAMEWORK = PyTorch()

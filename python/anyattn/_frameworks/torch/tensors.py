"""PyTorch's tensors as memory, below autograd and tracing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from ... import _core
from ..._info import CPU, CUDA, ROCM
from ..._options import REALS, from_list
from ..base import CACHES, WRITTEN, Call, EagerFramework, search_segments
from ..layouts import Layout
from ..merging import Parts


def _name_of(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def _switched_to_tf32() -> bool:
    """Once the newer switch has been set, reading the older one is an error."""
    matmul = torch.backends.cuda.matmul
    newer = getattr(matmul, "fp32_precision", None)
    return bool(matmul.allow_tf32 if newer is None else newer == "tf32")


def under_deterministic_switch(call: Call) -> Call:
    if not torch.are_deterministic_algorithms_enabled():
        return call
    return call.changed(settings=call.settings | {"deterministic": True})


def lacks_seed(call: Call) -> bool:
    return (
        call.drops
        and not call.is_derivative
        and "seed" not in call.arrays
        and "seed" not in call.settings
    )


def fresh_seed(device: torch.device) -> torch.Tensor:
    """Drawn on the device, so that a CUDA graph draws anew on each replay."""
    return torch.randint(2**32, (2,), device=device)


def is_dtensor(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"  # importing it would import the compiler


def refuse_nested(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_nested and tensor.layout != torch.jagged:
        raise _core.UnsupportedError(
            f"attention: {name} is a nested tensor of the strided layout. Make it with "
            "layout=torch.jagged."
        )


def refuse_wrappers(arrays: dict[str, Any]) -> None:
    """For the jagged tensors and DTensors that are left when a call has unwrapped what it takes."""
    for name, tensor in arrays.items():
        refuse_nested(name, tensor)
        if tensor.is_nested:
            raise _core.UnsupportedError(
                f"attention: {name} is a nested (jagged) tensor. Only attention takes those, as q "
                "or as both k and v. Otherwise pass its values(), and its offsets() as cu_seqlens."
            )
        if is_dtensor(tensor):
            raise _core.UnsupportedError(
                f"attention: {name} is a DTensor. Only attention takes those, and then q, k and v "
                "must all be DTensors. Otherwise pass its to_local()."
            )


def _in_memory(array: Any) -> Any:
    """DLPack would drop a lazy negation, and a lazy gradient of zeros has no memory."""
    if array._is_zerotensor():
        return torch.zeros(array.shape, dtype=array.dtype, device=array.device)
    return array.resolve_neg() if array.is_neg() else array


class Tensors(EagerFramework):
    name = "PyTorch"
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)

    def dtype_name(self, dtype: Any, like: Any) -> str:
        if isinstance(dtype, (torch.dtype, str)):
            return _name_of(dtype)
        return super().dtype_name(dtype, like)

    def constant(self, name: str, values: int | Sequence[Any], like: Any) -> Any:
        if isinstance(values, (int, torch.SymInt)):
            return torch.full((), values, dtype=torch.int64, device=like.device)
        if torch.compiler.is_compiling():
            dtype = torch.float64 if name in REALS else None
            return torch.tensor(values, dtype=dtype, device=like.device)
        checked = from_list(name, values)
        on_host = torch.from_numpy(checked)
        if not (like.is_cuda and torch.cuda.is_current_stream_capturing()):
            return on_host.to(like.device, non_blocking=True)
        array = torch.empty_like(on_host, device=like.device)  # a graph cannot hold that copy
        for element, value in zip(array.view(-1), checked.ravel().tolist(), strict=True):
            element.fill_(value)
        return array

    def describe(self, name: str, array: Any) -> _core.Tensor:
        if not array.is_meta:
            return self.tensor(name, array)
        gpu = ROCM if torch.version.hip else CUDA  # PyTorch calls either "cuda"
        device = (gpu, torch.cuda.current_device()) if torch.cuda.is_available() else (CPU, 0)
        return _core.Tensor(array.shape, array.stride(), _name_of(array.dtype), device)

    def segment_bounds(self, ids: Any) -> tuple[Any, Any]:
        return search_segments(ids, torch)

    def export(self, name: str, array: Any) -> _core.Tensor:
        if name in WRITTEN and array.is_neg():
            raise BufferError("it is a negated view")
        array = _in_memory(array)
        if array.dtype is torch.float8_e4m3fn:  # which an older PyTorch will not export
            return _core.Tensor(to_dlpack(array.view(torch.uint8)), _name_of(array.dtype))
        # Unlike __dlpack__, this takes a tensor on any device and makes no stream wait.
        return _core.Tensor(to_dlpack(array))

    def explain_refusal(self, name: str, array: Any) -> None:
        refuse_wrappers({name: array})
        if array.is_meta:
            raise ValueError(
                f"attention: {name} is on meta, and has no data, but other arrays have; all arrays "
                f"must be on one device. Move {name} there."
            ) from None

    def empty(self, layout: Layout, like: Any) -> Any:
        shape, strides, dtype = layout
        return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device=like.device)

    def stream(self, like: Any) -> int:
        return torch._C._cuda_getCurrentRawStream(like.get_device()) if like.is_cuda else 0

    def launch(self, call: Call, heads_first: bool = False) -> dict[str, Any]:
        arrays = call.arrays
        for name, x in arrays.items():
            if (x.is_neg() or x._is_zerotensor()) and x is not call.given_out:
                call = call.changed(arrays=call.arrays | {name: _in_memory(x)})
        if "dout" in arrays:
            call = under_deterministic_switch(call)
        q = arrays["q"]
        if q.is_cuda and q.dtype is torch.float32 and _switched_to_tf32():
            call = call.allowing_tf32()
        results = EagerFramework.launch(self, call, heads_first)
        if "out" in arrays and call.given_out is not None:
            torch.autograd.graph.increment_version(call.given_out)
        return results

    def append(self, arrays: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        super().append(arrays, settings)
        for name in arrays.keys() & CACHES:
            torch.autograd.graph.increment_version(arrays[name])
        return arrays

    def merge(self, parts: Parts, out: Any, out_dtype: str | None) -> tuple[Any, Any]:
        results = super().merge(parts, out, out_dtype)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return results


TENSORS = Tensors()

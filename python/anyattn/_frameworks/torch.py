"""PyTorch: decides whether a call goes straight to the kernels, or into a traced graph."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from .. import _core
from . import torch_ops
from .base import Call
from .torch_tensors import Tensors

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _needs_gradient(tensor: torch.Tensor) -> bool:
    if tensor.requires_grad and torch.is_grad_enabled():
        return True
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def _is_traced(q: torch.Tensor) -> bool:
    """Whether anything is watching the operators, or q has no memory of its own."""
    return (
        torch.compiler.is_compiling()
        or type(q) not in _PLAIN
        or q.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


class PyTorch(Tensors):
    def forward(self, call: Call) -> tuple[Any, Any]:
        arrays = call.arrays
        for name, tensor in arrays.items():
            if _needs_gradient(tensor):
                raise _core.UnsupportedError(
                    f"attention: {name} needs a gradient, and this version has no backward pass. "
                    f"Call it under torch.no_grad(), or pass {name}.detach()."
                )
        if not _is_traced(arrays["q"]):
            return super().forward(call)
        given = arrays.get("out")
        dtype = call.out_dtype if given is None else self.dtype_name(given.dtype, given)
        out, lse = torch_ops.forward(
            arrays["q"], arrays["k"], arrays["v"], dtype, *torch_ops.flatten(call)
        )
        if given is not None and given.shape != out.shape:
            raise ValueError(f"attention: out has shape {given.shape}; it must be {out.shape}.")
        return out if given is None else given.copy_(out), lse


FRAMEWORK = PyTorch()

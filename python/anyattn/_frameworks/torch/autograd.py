"""PyTorch's autodiff.

Reverse mode's one formula is registered three ways: with the operators, for traced graphs; in
Functions of the kind that `torch.func` needs; and in one of the older kind, which costs an eager
call less. Only the second way has forward mode.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import forward_ad

from ... import _core
from ..base import DIFFERENTIABLE, NO_TANGENT, TANGENTS, Call
from . import flops, ops
from .tensors import TENSORS

PLAIN = (torch.Tensor, torch.nn.Parameter)


def run(call: Call) -> dict[str, Any]:
    """Run a call that has no `out=`, recording it if any input has a derivative."""
    may_be_dual = forward_ad._current_level >= 0
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        if not (may_be_dual or torch._C._are_functorch_transforms_active()):
            return ops.dispatch(call)
        from .compiled_func import record as apply
    elif not (may_be_dual or _needs_gradient(call)):
        return _run_unrecorded(call)
    elif may_be_dual or call.is_derivative or is_traced(call):
        if is_functionalized():  # which no Function can be, so the operator's own formula serves
            return _run_unrecorded(call)
        apply = record
    else:
        output = _Eager.apply(*map(call.arrays.get, DIFFERENTIABLE), call)  # type: ignore[no-untyped-call]
        return dict(zip(call.recorded, output, strict=True))
    output = apply(ops.name_of(call), *ops.flatten(call))
    # Under vmap, a Function's mark on a result that has no gradient is lost.
    return {n: x.detach() if n == "max" else x for n, x in zip(call.recorded, output, strict=True)}


def record(operator: str, *arguments: Any) -> Any:
    return _FUNCTIONS[operator].apply(*arguments)


def _needs_gradient(call: Call) -> bool:
    # Under vmap a tensor hides whether it requires one.
    return torch.is_grad_enabled() and (
        torch._C._are_functorch_transforms_active()
        or any(x.requires_grad for x in call.arrays.values())
    )


def is_functionalized() -> bool:
    """Whether `torch.func.functionalize` is on, and no transform that differentiates."""
    transforms = {level.key() for level in get_interpreter_stack() or ()}
    return transforms - {TransformType.Vmap} == {TransformType.Functionalize}


def is_traced(call: Call) -> bool:
    return are_traced(list(call.arrays.values()))


def are_traced(tensors: list[Any]) -> bool:
    """Whether anything is watching the operators, or a tensor has no memory of its own."""
    return is_watched() or any(type(x) not in PLAIN for x in tensors) or tensors[0].is_meta


def is_watched() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _run_unrecorded(call: Call) -> dict[str, Any]:
    if not is_traced(call):
        return TENSORS.run(call)
    flops.declare_to_running_counters()
    return ops.dispatch(call)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    _save_call(ctx, ops.forward_call(*inputs), output, ops.FORWARD_ARRAYS)


def _save_for_both_modes(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    _save(ctx, inputs, output)
    ctx.save_for_forward(*ops.forward_call(*inputs).arrays.values(), *output[:2])


def _save_call(
    ctx: Any, call: Call, output: tuple[Any, ...], inputs: tuple[str | None, ...]
) -> None:
    ctx.names, ctx.settings, ctx.inputs = (*call.arrays, "out", "lse"), call.settings, inputs
    ctx.save_for_backward(*call.arrays.values(), *output[:2])
    if len(output) > 2:
        ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Any, dlse: Any, dmax: Any = None) -> tuple[Any, ...]:
    arrays = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    arrays["dout"] = torch.zeros_like(arrays["out"]) if dout is None else dout
    if dlse is not None:
        arrays["dlse"] = dlse
    needed = list(zip(ctx.inputs, ctx.needs_input_grad, strict=False))  # the last may be left out
    wanted = tuple(f"d{name}" for name, needs in needed if needs and name in DIFFERENTIABLE)
    results = run(Call(arrays, ctx.settings, wanted))
    return tuple(results.get(f"d{name}") if needs else None for name, needs in needed)


def _push_forward(ctx: Any, *tangents: Any) -> tuple[Any, Any]:
    given = {f"t{n}": x for n, x in zip(ctx.inputs, tangents, strict=True) if n and x is not None}
    for name in sorted(given.keys() - TANGENTS):
        raise _core.UnsupportedError(NO_TANGENT.format(name[1:]))
    arrays = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    results = run(Call(arrays | given, ctx.settings, ("tout", "tlse")))
    return results["tout"], results["tlse"]


def _save_tensors(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in inputs))


def _refuse_when_run(ctx: Any, first: Any, *others: Any) -> tuple[Any, ...]:
    """A compiler traces this even if nothing will call it, so an operator does the refusing."""
    grad = first[0] if isinstance(first, list) else first
    return tuple(
        torch.ops.anyattn.second_derivative(x, grad) if needed else None
        for x, needed in zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    )


def _refuse(ctx: Any, *tangents: Any) -> Any:
    raise _core.UnsupportedError(
        "attention: there is no second derivative. Detach the first, or use the plain formula for "
        "this term. With dual tensors, run the backward pass after their level has ended."
    )


class _Eager(torch.autograd.Function):
    backward = staticmethod(_differentiate)

    @staticmethod
    def forward(
        ctx: Any, q: Any, k: Any, v: Any, bias: Any, sinks: Any, call: Call
    ) -> tuple[Any, ...]:
        output = tuple(TENSORS.run(call.changed(results=call.recorded)).values())
        _save_call(ctx, call, output, (*DIFFERENTIABLE, None))
        return output


class _Forward(torch.autograd.Function):
    generate_vmap_rule = True
    setup_context = staticmethod(_save_for_both_modes)
    backward = staticmethod(_differentiate)
    jvp = staticmethod(_push_forward)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Any, ...]:
        return tuple(_run_unrecorded(ops.forward_call(*arguments)).values())


class _ForwardWithMax(_Forward):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Any, ...]:
        return tuple(_run_unrecorded(ops.forward_with_max_call(*arguments)).values())

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Any, ...]:
        return *_push_forward(ctx, *tangents), None


class _Backward(torch.autograd.Function):
    generate_vmap_rule = True
    setup_context = staticmethod(_save_tensors)
    backward = staticmethod(_refuse_when_run)
    jvp = staticmethod(_refuse)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Any, ...]:
        return tuple(_run_unrecorded(ops.backward_call(*arguments)).values())


class _Jvp(_Backward):
    @staticmethod
    def forward(*arguments: Any) -> tuple[Any, ...]:
        return tuple(_run_unrecorded(ops.jvp_call(*arguments)).values())


_FUNCTIONS: dict[str, Any] = {
    "forward": _Forward,
    "forward_with_max": _ForwardWithMax,
    "backward": _Backward,
    "jvp": _Jvp,
}
torch.library.register_autograd("anyattn::jvp", _refuse_when_run, setup_context=_save_tensors)
torch.library.register_autograd("anyattn::forward", _differentiate, setup_context=_save)
torch.library.register_autograd("anyattn::forward_with_max", _differentiate, setup_context=_save)
torch.library.register_autograd("anyattn::backward", _refuse_when_run, setup_context=_save_tensors)
torch.library.define("anyattn::second_derivative", "(Tensor like, Tensor arriving) -> Tensor")
torch.library.impl("anyattn::second_derivative", "default", _refuse)
torch.library.register_fake("anyattn::second_derivative", lambda like, _: torch.empty_like(like))

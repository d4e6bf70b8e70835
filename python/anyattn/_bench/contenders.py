"""Who is timed. Each binds a case's inputs into a call that returns out, or (dq, dk, dv)."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._api import attention, attention_backward
from .cases import Case
from .machines import Machine, OffStream, Thunk

OURS = "anyattn"
Binder = Callable[..., Thunk]  # takes a case and its inputs


def _ours(case: Case, q: Any, k: Any, v: Any, dout: Any = None) -> Thunk:
    options = case.options
    if case.packed:
        offsets = _offsets(case, q)
        options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
        return lambda: attention(q[0], k[0], v[0], **options)[None]
    if dout is None:
        return functools.partial(attention, q, k, v, **options)
    if hasattr(q, "requires_grad"):
        return _through_autograd(case, functools.partial(attention, **options), q, k, v, dout)
    return lambda: attention_backward(
        dout, q, k, v, *attention(q, k, v, return_lse=True, **options), **options
    )[:3]


def _offsets(case: Case, like: Any) -> Any:
    import torch

    return torch.tensor(case.offsets, dtype=torch.int32, device=like.device)


def _through_autograd(case: Case, forward: Callable[..., Any], *inputs: Any) -> Thunk:
    import torch

    *given, dout = inputs
    if dout is None:
        return functools.partial(forward, *given)
    leaves = [x.detach().requires_grad_() for x in given]
    if case.passes == "both":
        return lambda: torch.autograd.grad(forward(*leaves), leaves, dout)
    return functools.partial(torch.autograd.grad, forward(*leaves), leaves, dout, retain_graph=True)


def _pytorch(backend: str, case: Case, q: Any, k: Any, v: Any, dout: Any = None) -> Thunk:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    def forward(q: Any, k: Any, v: Any) -> Any:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            grouped = case.kv_heads is not None
            return scaled_dot_product_attention(q, k, v, is_causal=case.causal, enable_gqa=grouped)

    views = [None if x is None else x.transpose(1, 2) for x in (q, k, v, dout)]
    call = _through_autograd(case, forward, *views)
    if dout is None:
        return lambda: call().transpose(1, 2)
    return lambda: [x.transpose(1, 2) for x in call()]


def _flash_attention_3(module: Any, case: Case, q: Any, k: Any, v: Any, dout: Any = None) -> Thunk:
    if not case.packed:
        forward = functools.partial(module.flash_attn_func, causal=case.causal)
        return _through_autograd(case, forward, q, k, v, dout)
    packing = [_offsets(case, q)] * 2 + [max(case.packed)] * 2
    return lambda: module.flash_attn_varlen_func(q[0], k[0], v[0], *packing, causal=case.causal)[
        None
    ]


def _flash_attention_3_in_jax(module: Any, case: Case, *inputs: Any) -> Thunk:
    import jax

    *given, dout = (jax.numpy.from_dlpack(x) for x in inputs)
    _, pull = jax.vjp(functools.partial(module.flash_mha, is_causal=case.causal), *given)
    apply = jax.jit(lambda function, argument: function(argument))
    return OffStream(functools.partial(apply, pull, dout), jax.block_until_ready)


@functools.cache
def _try_import(name: str) -> Any:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX must share the GPU
    try:
        return importlib.import_module(name)
    except Exception:  # a peer built for another PyTorch fails in many ways
        return None


def peers(case: Case, machine: Machine) -> dict[str, Binder]:
    if machine.torch is None:
        return {}
    if machine.device == "cpu":
        return {"PyTorch": functools.partial(_pytorch, "FLASH_ATTENTION")}
    found: dict[str, Binder] = {}
    if not case.packed:
        found["cuDNN"] = functools.partial(_pytorch, "CUDNN_ATTENTION")
        found["FA2"] = functools.partial(_pytorch, "FLASH_ATTENTION")
    forward_only = case.passes == "forward" and _try_import("fa3_fwd_interface")
    if module := _try_import("flash_attn_interface") or forward_only:
        found["FA3"] = functools.partial(_flash_attention_3, module)
    elif case.passes == "backward" and case.dim == 128 and _try_import("flash_attn3_jax"):
        found["FA3"] = functools.partial(_flash_attention_3_in_jax, _try_import("flash_attn3_jax"))
    return found


def contenders(case: Case, machine: Machine) -> dict[str, tuple[Binder, Case]]:
    """Return each contender, and the case that it computes. Two options race our own plain call."""
    ours: dict[str, tuple[Binder, Case]] = {OURS: (_ours, case)}
    if case.window:
        return ours | {"anyattn causal": (_ours, replace(case, window=None))}
    if case.deterministic:
        return ours | {"anyattn default": (_ours, replace(case, deterministic=False))}
    return ours | {name: (bind, case) for name, bind in peers(case, machine).items()}

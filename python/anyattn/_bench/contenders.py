"""Who is timed. Each contender binds a case's inputs into a call that returns the output."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._api import attention
from .cases import Case
from .machines import Machine, Thunk

OURS = "anyattn"
Binder = Callable[[Case, Any, Any, Any], Thunk]


def _ours(case: Case, q: Any, k: Any, v: Any) -> Thunk:
    return functools.partial(attention, q, k, v, **case.options)


def _pytorch(backend: str, case: Case, q: Any, k: Any, v: Any) -> Thunk:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    grouped = case.kv_heads is not None

    def call() -> Any:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            out = scaled_dot_product_attention(q, k, v, is_causal=case.causal, enable_gqa=grouped)
        return out.transpose(1, 2)

    return call


def _flash_attention_3(module: Any, case: Case, q: Any, k: Any, v: Any) -> Thunk:
    return functools.partial(module.flash_attn_func, q, k, v, causal=case.causal)


def _first_import(*names: str) -> Any:
    for name in names:
        try:
            return importlib.import_module(name)
        except Exception:  # a peer built for another PyTorch fails in many ways
            continue
    return None


def peers(machine: Machine) -> dict[str, Binder]:
    if machine.torch is None:
        return {}
    if machine.device == "cpu":
        return {"PyTorch": functools.partial(_pytorch, "FLASH_ATTENTION")}
    found: dict[str, Binder] = {
        "cuDNN": functools.partial(_pytorch, "CUDNN_ATTENTION"),
        "FA2": functools.partial(_pytorch, "FLASH_ATTENTION"),
    }
    if module := _first_import("flash_attn_interface", "fa3_fwd_interface"):
        found["FA3"] = functools.partial(_flash_attention_3, module)
    return found


def contenders(case: Case, machine: Machine) -> dict[str, tuple[Binder, Case]]:
    """Return each contender, and the case that it computes. A window races our own causal call."""
    if case.window:
        return {OURS: (_ours, case), "anyattn causal": (_ours, replace(case, window=None))}
    return {name: (bind, case) for name, bind in ({OURS: _ours} | peers(machine)).items()}

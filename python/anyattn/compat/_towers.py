"""Vision and audio towers pack their windows into one varlen call only if the name has "flash".

For any other name they make a call for each window, or a dense mask. So for those towers' configs
alone, their file's `is_flash_attention_requested` is made to say yes to our name.
"""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

from torch.nn import Module

from ._patches import NAME, keywords_of, wrap

_QUESTION = "is_flash_attention_requested"
_CONFIGS: set[type] = set()


def pack_windows(model: Module) -> None:
    for layer in model.modules():
        if hasattr(layer, "config") and (file := _packing_file(type(layer))):  # type: ignore[arg-type]
            _CONFIGS.add(type(layer.config))
            _patch(file)


def is_packing(layer: Module) -> bool:
    return type(getattr(layer, "config", None)) in _CONFIGS


@functools.cache
def _packing_file(kind: type[Module]) -> str | None:
    """Return the file of a `forward` that asks the question, and passes offsets by keyword."""
    forward = inspect.unwrap(kind.forward)
    code = getattr(forward, "__code__", None)
    if code is None or _QUESTION not in code.co_names or _QUESTION not in forward.__globals__:
        return None
    return forward.__module__ if "cu_seq_lens_q" in keywords_of(code) else None


@functools.cache
def _patch(file: str) -> None:
    wrap(sys.modules[file], _QUESTION, _answer)


def _answer(ask: Any, config: Any = None, *args: Any, **kwargs: Any) -> Any:
    ours = type(config) in _CONFIGS and config._attn_implementation == NAME
    return (ours and not args and not kwargs) or ask(config, *args, **kwargs)

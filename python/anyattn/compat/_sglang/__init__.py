"""The attention backend "anyattn", which SGLang finds through an entry point."""

from __future__ import annotations

from typing import Any

_NAME = "anyattn"


def register() -> None:
    """Every SGLang calls this in each of its processes, whichever backend it is to use."""
    import sglang

    if sglang.__version__.startswith("0."):
        return
    from sglang.srt.arg_groups.choices import add_attention_backend_choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    add_attention_backend_choices([_NAME])
    register_attention_backend(_NAME)(_create)


def _create(runner: Any) -> Any:
    from .backend import Backend

    return Backend(runner)

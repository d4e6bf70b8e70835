"""cuEquivariance's `triangle_attention`. The modules `torch` and `jax` each have that one's."""

from __future__ import annotations

from typing import Any

__all__ = ["triangle_attention"]


def triangle_attention(q: Any, *arguments: Any, **named: Any) -> Any:
    """Call `cuequivariance_torch`'s form or `cuequivariance_jax`'s, by q's type."""
    if hasattr(q, "untyped_storage"):
        from . import torch

        return torch.triangle_attention(q, *arguments, **named)
    from . import jax

    return jax.triangle_attention(q, *arguments, **named)

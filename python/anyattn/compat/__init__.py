"""Drop-ins for other libraries' attention. Each imports its framework when it is first named."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from ._install import install

if TYPE_CHECKING:
    from . import cuequivariance, flash_attn, flash_attn_interface, flash_mla, transformers
    from ._jax_nn import dot_product_attention
    from ._sdpa import scaled_dot_product_attention

__all__ = [
    "cuequivariance",
    "dot_product_attention",
    "flash_attn",
    "flash_attn_interface",
    "flash_mla",
    "install",
    "scaled_dot_product_attention",
    "transformers",
]

_FUNCTIONS = {"dot_product_attention": "_jax_nn", "scaled_dot_product_attention": "_sdpa"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_FUNCTIONS.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _FUNCTIONS else module
    return globals()[name]

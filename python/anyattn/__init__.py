"""Exact, memory-efficient attention for PyTorch, JAX, CuPy and NumPy."""

from . import _hip  # noqa: F401  # isort: skip
from . import compat, distributed
from ._api import (
    Gradients,
    attention,
    attention_backward,
    attention_jvp,
    explain,
    triangle_attention,
)
from ._core import Plan, UnsupportedError
from ._frameworks import register_operators
from ._inference import append_kv, merge
from ._info import BuildInfo, build_info
from ._segments import key_range_from_segment_ids

__version__ = build_info().version

__all__ = [
    "BuildInfo",
    "Gradients",
    "Plan",
    "UnsupportedError",
    "append_kv",
    "attention",
    "attention_backward",
    "attention_jvp",
    "build_info",
    "compat",
    "distributed",
    "explain",
    "key_range_from_segment_ids",
    "merge",
    "register_operators",
    "triangle_attention",
]

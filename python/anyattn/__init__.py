"""Exact, memory-efficient attention for PyTorch, JAX, CuPy and NumPy."""

from ._api import attention, explain
from ._core import Plan, UnsupportedError
from ._info import BuildInfo, build_info

__version__ = build_info().version

__all__ = ["BuildInfo", "Plan", "UnsupportedError", "attention", "build_info", "explain"]

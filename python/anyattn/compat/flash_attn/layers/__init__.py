"""Of FlashAttention's layers, the rotary embedding's function."""

from . import rotary

__all__ = ["rotary"]

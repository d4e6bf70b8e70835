"""What `install` gives as the package `flash_attn_3`."""

from .. import flash_attn_interface

__all__ = ["flash_attn_interface"]

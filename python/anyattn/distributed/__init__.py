"""Attention across devices, on `torch.distributed` or under JAX's `shard_map`.

Every rank calls the same function with its own shard, and all shards have one shape. `group` is a
PyTorch process group (by default, all ranks), or the name of a JAX mesh axis.
"""

from ._heads import all_to_all_attention
from ._layout import from_zigzag, to_zigzag
from ._ring import ring_attention
from ._triangle import triangle_attention

__all__ = [
    "all_to_all_attention",
    "from_zigzag",
    "ring_attention",
    "to_zigzag",
    "triangle_attention",
]

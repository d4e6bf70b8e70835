"""transformers' layers whose indexer selects each query's keys. Their lists become `indices`.

Those that pass `indices` also spell the lists out as a dense mask, unless the implementation's name
has "flash" in it. So their file's mask builder is made to return None for our name too.

MiniMax's layer passes `block_indices`, and drops its mask, padding and all. So its `forward` is
made to pass that on.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._core import UnsupportedError
from ._flash import Options
from ._patches import NAME, keywords_of, wrap

_MASK_BUILDER = "build_attention_mask_from_topk"
_COUNTS = "anyattn_token_counts"


def adopt(layers: Iterable[Module]) -> None:
    for kind in {type(x) for x in layers}:
        _adopt_class(kind)  # type: ignore[arg-type]


@functools.cache
def _adopt_class(kind: type[Module]) -> None:
    forward = inspect.unwrap(kind.forward)
    code = getattr(forward, "__code__", None)
    if code is None or _MASK_BUILDER not in code.co_names:
        return
    if "block_indices" in keywords_of(code):
        wrap(kind, "forward", _passing_counts)
    elif "indices" in keywords_of(code):
        _patch_file(forward.__module__)


@functools.cache
def _patch_file(file: str) -> None:
    wrap(sys.modules[file], _MASK_BUILDER, _no_mask_for_us)


def _no_mask_for_us(build: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    return None if config._attn_implementation == NAME else build(config, *args, **kwargs)


def _passing_counts(forward: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    if layer.config._attn_implementation == NAME and layer.indexer is not None:
        kwargs[_COUNTS] = args[2] if len(args) > 2 else kwargs["attention_mask"]
    return forward(layer, *args, **kwargs)


def token_options(indices: Tensor) -> Options:
    """Take the keys that an indexer chose, `[batch, Sq, n]`. -1 is no key."""
    if indices.dim() != 3:
        raise UnsupportedError(
            f"attention: indices has shape {tuple(indices.shape)}; it must be [batch, queries, n]."
        )
    return {"indices": indices[:, :, None]}


def block_options(layer: Any, blocks: Tensor, keys: int, others: dict[str, Any]) -> Options:
    """Take the blocks that MiniMax's indexer chose, `[batch, Hk, Sq, n]`.

    Its mask, `[batch, slots + 1]`, is a running count of the tokens that are not padding. With a
    static cache the first column is negative, and that many slots are still unused.
    """
    counts = others.get(_COUNTS)
    if counts is None or "read_index" in others:
        raise UnsupportedError(
            "attention: block_indices is supported only from MiniMax's own layer, and not in "
            'continuous batching. Use attn_implementation="eager" for it.'
        )
    slots, unused = counts.shape[1] - 1, -counts[:, :1]
    columns = (torch.arange(keys, device=counts.device) + unused).clamp(max=slots - 1)
    return {
        "indices": blocks.transpose(1, 2),
        "block_size": (1, layer.indexer.block_size),
        "causal": True,
        "q_offset": slots - unused[:, 0] - blocks.shape[2],
        "mask": (counts.diff().gather(1, columns) > 0)[:, None, None],
    }

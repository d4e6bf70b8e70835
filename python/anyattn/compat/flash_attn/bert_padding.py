"""Between padded batches and packed ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Return these rows."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Return these rows, and all of them. Both results carry gradients back."""
    return index_first_axis(input, indices), input.view_as(input)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Return `first_axis_dim` rows of zeros, but for `values` at these."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`, with zeros for the padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *rows.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens of `[batch, tokens, ...]` that either mask marks.

    Returns:
        Those tokens, their indices among all, the sequences' offsets, the longest length, and the
        lengths by `attention_mask` alone.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_packed(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Like `unpad_input`, where each row of the mask lists its sequences' lengths, then zeros."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[-1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _packed(hidden_states, kept, lengths[lengths != 0])


def _packed(tokens: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if kept.shape != tokens.shape[:2]:
        raise ValueError(
            f"unpad_input: the mask has shape {tuple(kept.shape)}; it must be "
            f"{tuple(tokens.shape[:2])}, hidden_states' batch and tokens."
        )
    indices = kept.flatten().nonzero()[:, 0]
    lengths = torch.cat([lengths.new_zeros(1), lengths])
    offsets = lengths.cumsum(0, dtype=torch.int32)
    return index_first_axis(tokens.flatten(0, 1), indices), indices, offsets, int(lengths.max())


def __getattr__(name: str) -> Any:
    """Programs import these two of einops' through this module."""
    if name not in ("rearrange", "repeat"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import einops

    return getattr(einops, name)

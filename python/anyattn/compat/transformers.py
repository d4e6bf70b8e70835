"""`attn_implementation="anyattn"`, for transformers 5."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._api import attention
from .._core import UnsupportedError
from . import _masks
from ._flash import Options, sequence_of_tokens
from ._sdpa import masking, tokens_first

__all__ = ["register"]

# A model passes on every keyword that it was called with, so only these can be told from noise.
_REFUSED = ("output_attentions", "head_mask", "sinks", "indices", "block_indices", "read_index")


def register() -> None:
    """Add "anyattn" to the implementations that `attn_implementation` can name."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("anyattn", _attention)
    AttentionMaskInterface.register("anyattn", _masks.make_mask)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Take `[batch, heads, tokens, dim]`, and return `[batch, tokens, heads, dim]`."""
    _refuse(others)
    options: Options = {"scale": scaling, "dropout": dropout or None}
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        options.update(_unmasked(query, key, causal, sliding_window))
    elif isinstance(attention_mask, _masks.Mask):
        options.update(_masks.options_of(attention_mask))
    else:
        options.update(masking(attention_mask[..., : key.shape[2]]))
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias

    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        if len(query) != 1:
            raise ValueError(f"attention: cu_seq_lens_q needs a batch of 1, not {len(query)}.")
        if not any(name in options for name in ("bias", "mask", "key_range", "kv_starts")):
            q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
            options.update({"cu_seqlens_q": cu_seq_lens_q, "cu_seqlens_k": cu_seq_lens_k})
            options.pop("q_offset", None)
            return attention(q, k, v, **options)[None].contiguous(), None
        options["key_range"] = _within_sequences(query, cu_seq_lens_q, cu_seq_lens_k, options)
    return tokens_first(query, key, value, True, options).contiguous(), None


def _refuse(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name in _REFUSED and value is not None and value is not False:
            raise UnsupportedError(
                f'attention: {name} is not supported. Use attn_implementation="eager" for it.'
            )


def _unmasked(query: Tensor, key: Tensor, causal: bool, window: int | None) -> Options:
    """As for "sdpa", a lone query is the last, and more are the first of a static cache."""
    options: Options = {}
    if window is not None and key.shape[2] > window:
        options["window"] = window - 1, window - 1
    if causal and query.shape[2] > 1:
        options.update({"causal": True, "q_offset": 0})
    return options


def _within_sequences(
    query: Tensor, q_offsets: Tensor, k_offsets: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    sequence, _ = sequence_of_tokens(q_offsets, query.shape[2])
    start, end = k_offsets[sequence], k_offsets[sequence + 1]
    if "key_range" not in options:
        return start, end
    return start.maximum(options["key_range"][0]), end.minimum(options["key_range"][1])

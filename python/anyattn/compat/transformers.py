"""`attn_implementation="anyattn"`, for transformers 5."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from .._api import attention
from .._core import UnsupportedError
from . import _continuous, _documents, _indexers, _masks, _recurrences, _towers
from ._flash import Options
from ._mask_tensor import Mask, cannot_read
from ._sdpa import _refuse_context_parallel, masking, tokens_first

__all__ = ["register"]

# A model passes on every keyword that it was called with, so only these can be told from noise.
_REFUSED = frozenset(("output_attentions", "head_mask"))
_NOT_PACKED = (
    "bias",
    "mask",
    "key_range",
    "kv_starts",
    "indices",
)  # what a packed call cannot have
_THEIR_MODELS = "transformers.models."
_OFFERS: dict[tuple[str, str], bool] = {}  # not functools.cache, which dynamo would trace through


def register() -> None:
    """Add "anyattn" to the implementations that `attn_implementation` can name.

    A model that cannot use it then raises `UnsupportedError` when it is built with that name, or
    set to it.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    from . import _models

    AttentionInterface.register("anyattn", _attention)
    AttentionMaskInterface.register("anyattn", _masks.make_mask)
    _models.wrap_methods()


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
    position_ids: Tensor | None = None,
    indices: Tensor | None = None,
    sinks: Tensor | None = None,
    block_indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Take `[batch, heads, tokens, dim]`, and return `[batch, tokens, heads, dim]`."""
    if not _REFUSED.isdisjoint(others):
        _refuse(others)
    if block_indices is not None:
        options = _indexers.block_options(module, block_indices, key.shape[2], others)
        options.update({"scale": scaling, "dropout": dropout or None})
        return tokens_first(query, key, value, True, options).contiguous(), None
    if "read_index" in others:
        if any(x is not None for x in (attention_mask, position_bias, indices, sinks)):
            raise UnsupportedError(
                "attention: continuous batching cannot take a mask, a position bias, indices, or "
                "a sink for each token. Use generate."
            )
        step, scores = others.get("anyattn_step"), {"softcap": softcap, "sinks": s_aux}
        out = _continuous.attend(step, query, key, value, scale=scaling, **scores)
        return out.contiguous(), None
    # A tower's offsets hold for each row. Anyone else's may count through the whole batch.
    has_offsets = cu_seq_lens_q is not None and cu_seq_lens_k is not None
    if has_offsets and len(query) != 1 and not _towers.is_packing(module):
        raise ValueError(f"attention: cu_seq_lens_q needs a batch of 1, not {len(query)}.")
    if attention_mask is None:
        file = type(module).__module__
        sliding_window = None if file.startswith(_THEIR_MODELS) else sliding_window
        if is_causal is None and getattr(module, "is_causal", False):
            is_causal = _offers(file, "_supports_sdpa") or _offers(file, "_supports_flash_attn")
    if position_ids is not None and (
        (isinstance(attention_mask, Mask) and not attention_mask.may_be_packed)
        or not _offers(type(module).__module__, "_supports_flash_attn")
    ):
        position_ids = None
    out = _attend(
        query, key, value, attention_mask, dropout, scaling, is_causal, sliding_window, softcap,
        s_aux, position_bias, cu_seq_lens_q, cu_seq_lens_k, position_ids, indices, sinks,
        type(module) in _recurrences.ATTENTION_LAYERS,
    )  # fmt: skip
    return out.contiguous(), None


# Dynamo does not run every edit of a mask as it reads a model. The pass after it does, and so this
# is left for that pass to trace.
@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _attend(
    query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, dropout: float,
    scaling: float | None, causal: bool | None, sliding_window: int | None, softcap: float | None,
    s_aux: Tensor | None, position_bias: Tensor | None, cu_seq_lens_q: Tensor | None,
    cu_seq_lens_k: Tensor | None, position_ids: Tensor | None, indices: Tensor | None,
    sinks: Tensor | None, reads_padding: bool,
) -> Tensor:  # fmt: skip
    options: Options = {"scale": scaling, "dropout": dropout or None}
    if attention_mask is None:
        if indices is None:  # which already say all that is seen
            options.update(_unmasked(query, key, causal, sliding_window))
    elif isinstance(attention_mask, Mask) or hasattr(attention_mask, "anyattn_pattern"):
        options.update(_masks.options_of(attention_mask))
    else:
        options.update(masking(attention_mask[..., : key.shape[2]]))
    if softcap is not None:
        options["softcap"] = softcap
    if s_aux is not None:
        options["sinks"] = s_aux
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if indices is not None:
        options.update(_indexers.token_options(indices))

    if position_ids is not None and (cu_seq_lens_q is None or cu_seq_lens_k is None):
        if len(query) == 1 and not cannot_read(query.device):
            offsets = _documents.offsets_of(attention_mask, position_ids, query, key)
            cu_seq_lens_q = cu_seq_lens_k = offsets
        elif documents := _documents.from_positions(attention_mask, position_ids, query, key):
            _narrow(options, *documents)
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        if _documents.are_in(options):  # the offsets say the same, to a faster kernel
            del options["key_range"]
        if len(query) == 1 and sinks is None and not any(name in options for name in _NOT_PACKED):
            _refuse_context_parallel()
            q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
            options.update({"cu_seqlens_q": cu_seq_lens_q, "cu_seqlens_k": cu_seq_lens_k})
            options.pop("q_offset", None)
            return attention(q, k, v, **options)[None]
        _narrow(options, *_documents.from_offsets(cu_seq_lens_q, cu_seq_lens_k, query.shape[2]))
    if sinks is not None:
        return _with_sinks(query, key, value, sinks, options)
    if reads_padding and query.shape[2] > 1 and not options.keys().isdisjoint(_NOT_PACKED):
        return _with_eagers_padding(query, key, value, options)
    return tokens_first(query, key, value, True, options)


def _refuse(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name in _REFUSED and value is not None and value is not False:
            raise UnsupportedError(
                f'attention: {name} is not supported. Use attn_implementation="eager" for it.'
            )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _offers(file: str, flag: str) -> bool:
    """Whether a layer from this file may rely on more than "eager" reads, which is the mask alone.

    transformers' own models do so only if they offer a kernel that reads more: `is_causal` for
    "sdpa", and the position ids too for a flash kernel. Others' layers are taken at their word.
    """
    if (file, flag) not in _OFFERS:
        _OFFERS[file, flag] = not file.startswith(_THEIR_MODELS) or any(
            isinstance(x, type) and getattr(x, flag, False)
            for x in vars(sys.modules[file]).values()
        )
    return _OFFERS[file, flag]


def _unmasked(query: Tensor, key: Tensor, causal: bool | None, window: int | None) -> Options:
    """As for "sdpa", a lone query is the last, and more are the first of a static cache."""
    options: Options = {}
    if window is not None and key.shape[2] > window:
        options["window"] = window - 1, window - 1
    if causal and query.shape[2] > 1:
        options.update({"causal": True, "q_offset": 0})
    return options


def _narrow(options: Options, start: Tensor, end: Tensor) -> None:
    if "key_range" in options:
        start, end = start.maximum(options["key_range"][0]), end.minimum(options["key_range"][1])
    options["key_range"] = start, end


def _with_sinks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, options: Options) -> Tensor:
    """Each query has a sink, `[batch, heads, Sq, 1]`, which takes its share of the weight."""
    if sinks.shape != (*q.shape[:3], 1):
        raise UnsupportedError(
            f"attention: sinks has shape {tuple(sinks.shape)}; it must be {(*q.shape[:3], 1)}."
        )
    out, lse = _with_lse(q, k, v, options)
    kept: Tensor = out * (lse[..., None] - sinks).sigmoid().transpose(1, 2)
    return kept.to(out.dtype)


def _with_eagers_padding(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """A query that sees no key, and no sink, gives the mean of all the values."""
    out, lse = _with_lse(q, k, v, options)
    mean = v.mean(2).repeat_interleave(q.shape[1] // v.shape[1], 1).to(out.dtype)
    return torch.where(lse.isneginf().transpose(1, 2)[..., None], mean[:, None], out)


def _with_lse(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    _refuse_context_parallel()
    out, lse = attention(*(x.transpose(1, 2) for x in (q, k, v)), return_lse=True, **options)
    return out, lse

"""`S_dmask`, FlashAttention-2's debugging view of the weights and of what dropout kept."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._api import attention
from ..._core import UnsupportedError
from .._flash import Options, sequence_of_tokens

_ROUNDED_TO = 128


def signed_weights(q: Tensor, k: Tensor, queries: int, keys: int, options: Options) -> Tensor:
    """Return each weight over its row's largest, negated if dropped: `[batch, heads, Sq, Sk]`.

    `queries` and `keys` are the longest lengths, and are rounded up.
    """
    if "page_table" in options:
        raise UnsupportedError("attention: with block_table, return_attn_probs takes no dropout_p.")
    queries, keys = (-(-length // _ROUNDED_TO) * _ROUNDED_TO for length in (queries, keys))
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        weights = _weights(q, k, keys, options | {"dropout": 0.0})
        signed = torch.where(_weights(q, k, keys, options) > 0, weights, -weights)
        signed = (signed / weights.norm(torch.inf, -1, keepdim=True)).nan_to_num()

    offsets = options.get("cu_seqlens_q")
    batch = len(q) if offsets is None else len(offsets) - 1
    padded: Tensor = signed.new_zeros(batch, queries, q.shape[-2], keys)
    if offsets is None:
        padded[:, : q.shape[1]] = signed
    else:
        used = int(offsets[-1])
        padded[sequence_of_tokens(offsets, used)] = signed[:used]
    return padded.transpose(1, 2).contiguous()


def _weights(q: Tensor, k: Tensor, keys: int, options: Options) -> Tensor:
    """Attention over the columns of an identity matrix gives the weights themselves."""
    places = torch.arange(k.shape[-3], device=k.device)
    if "cu_seqlens_k" in options:
        places = sequence_of_tokens(options["cu_seqlens_k"], len(k))[1]
    q, k = q.float(), k.float()
    weights = q.new_empty(*q.shape[:-1], keys)
    for first in range(0, keys, _ROUNDED_TO):
        columns = torch.arange(first, first + _ROUNDED_TO, device=k.device)
        identity = (places[:, None, None] == columns).float().expand(*k.shape[:-1], -1)
        weights[..., columns] = attention(q, k, identity, precision="float32", **options)
    return weights

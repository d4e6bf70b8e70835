"""What FlashAttention's interfaces share: their arguments, as anyattn's."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._api import Gradients, attention_backward
from .._core import UnsupportedError
from .._options import DESCALES

Options = dict[str, Any]
Window = tuple[int, int] | list[int] | Tensor


def options_of(
    scale: float | None, causal: bool, window_size: Window, softcap: float = 0.0,
    num_splits: int | None = None, sm_margin: int = 0, **others: Any,
) -> Options:  # fmt: skip
    """Leave out whatever is switched off, since each option costs the call some time."""
    options = {name: x for name, x in others.items() if x is not None and x is not False}
    if scale is not None:
        options["scale"] = scale
    if causal:
        options["causal"] = True
    left, right = window_size
    if left >= 0 or right >= 0:
        options["window"] = (int(left) if left >= 0 else None, int(right) if right >= 0 else None)
    if softcap > 0:
        options["softcap"] = softcap
    if num_splits is not None and num_splits > 0:  # which promises batch-invariant results
        options["num_splits"] = num_splits
    if sm_margin and sm_margin > 0:
        options["sm_margin"] = sm_margin
    return options


def used_keys(q: Tensor, k: Tensor, lengths: Tensor) -> Options:
    """The last query lines up with the last used key. Where Sq == Sk, anyattn wants that said."""
    if 1 < q.shape[1] == k.shape[1] and q.dim() == k.dim() == 4:
        return {"kv_lengths": lengths, "q_lengths": torch.full_like(lengths, q.shape[1])}
    return {"kv_lengths": lengths}


def used_lengths(q: Tensor, k: Tensor, queries: Tensor | None, keys: Tensor | None) -> Options:
    """Return `seqused_q` and `seqused_k`, if given."""
    options = {} if keys is None else used_keys(q, k, keys)
    return options if queries is None else {**options, "q_lengths": queries}


def split_qkv(caller: str, qkv: Tensor, num_heads_q: int | None) -> Sequence[Tensor]:
    """qkv is `[batch, tokens, 3, H, dim]`, or `[batch, tokens, num_heads_q + 2 Hk, dim]`."""
    if qkv.dim() == 5 and qkv.shape[2] == 3 and num_heads_q in (None, qkv.shape[3]):
        return qkv.unbind(2)
    if qkv.dim() == 4 and num_heads_q and qkv.shape[2] - num_heads_q in range(2, 2**31, 2):
        kv_heads = (qkv.shape[2] - num_heads_q) // 2
        return torch.split(qkv, [num_heads_q, kv_heads, kv_heads], 2)
    raise ValueError(
        f"{caller}: qkv has shape {tuple(qkv.shape)} and num_heads_q is {num_heads_q}; qkv must be "
        "(batch, tokens, 3, H, dim), or (batch, tokens, num_heads_q + 2 Hk, dim)."
    )


def written(name: str, given: Tensor | None, result: Tensor) -> Tensor:
    """Return the result, in the caller's tensor if there is one."""
    if given is None:
        return result
    if given.shape != result.shape:
        raise ValueError(
            f"attention: {name} has shape {tuple(given.shape)}; it must be {tuple(result.shape)}."
        )
    return given.copy_(result)


def backward_into(
    given: tuple[Tensor | None, Tensor | None, Tensor | None], dout: Tensor, q: Tensor, k: Tensor,
    v: Tensor, out: Tensor, lse: Tensor, options: Options,
) -> Gradients:  # fmt: skip
    """Run the backward pass, and put dq, dk and dv in those of `given` that are tensors."""
    with torch.no_grad():
        found = attention_backward(dout, q, k, v, out, lse, **options)
        dq, dk, dv = (written(*x) for x in zip(("dq", "dk", "dv"), given, found[:3], strict=True))
    return Gradients(dq, dk, dv, sinks=found.sinks)


def absorb_qv(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor, options: Options
) -> tuple[Tensor, Tensor, Any]:
    """q . k + qv . v is one product over a longer head, whose first elements are the value.

    Return q, k and v, which is None, and add `v_dim` to the options.
    """
    if qv.shape != (wanted := (*q.shape[:-1], v.shape[-1])) or k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            f"attention: qv has shape {tuple(qv.shape)}, k {tuple(k.shape)} and v "
            f"{tuple(v.shape)}. qv must be {wanted}, and k and v differ only in their last axis."
        )
    if any(name in options for name in DESCALES):
        raise UnsupportedError("attention: qv cannot be given with a descale.")
    dim = options["v_dim"] = v.shape[-1]
    if _follows_in_memory(k, v):
        joined = v.as_strided((*v.shape[:-1], dim + k.shape[-1]), v.stride())
    else:
        joined = torch.cat([v, k], -1)
    return torch.cat([qv, q], -1), joined, None


def _follows_in_memory(k: Tensor, v: Tensor) -> bool:
    """The stride of an axis of size 1 is arbitrary: `unsqueeze` gives k and v different ones."""
    learns = torch.is_grad_enabled() and (k.requires_grad or v.requires_grad)
    return (
        not (torch.compiler.is_compiling() or learns)
        and (k.dtype, k.stride(-1), v.stride(-1)) == (v.dtype, 1, 1)
        and all(
            k.size(axis) == 1 or k.stride(axis) == v.stride(axis) for axis in range(k.dim() - 1)
        )
        and k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
        and k.storage_offset() == v.storage_offset() + v.shape[-1]
    )


def sequence_of_tokens(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Return each packed token's sequence and its place there. The last takes any left over."""
    index = torch.arange(tokens, dtype=offsets.dtype, device=offsets.device)
    sequence = torch.searchsorted(offsets[1:-1].contiguous(), index, right=True)
    return sequence, index - offsets[sequence]

"""Jagged nested tensors, which are varlen arrays that carry their offsets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..base import Call

# For q and k: the options that their offsets and lengths become, and the arrays that share those.
_SIDES = {
    "q": ("cu_seqlens_q", "q_lengths", ("dout", "out", "lse", "dlse")),
    "k": ("cu_seqlens_k", "kv_lengths", ("v",)),
}
_PER_QUERY = ("key_range_start", "key_range_end", "draft_mask", "indices")


def run(call: Call, run_varlen: Callable[[Call], dict[str, Any]]) -> dict[str, Any]:
    return {
        name: _nested_like(call.arrays["k" if name in ("dk", "dv") else "q"], name, x)
        for name, x in run_varlen(as_varlen(call)).items()
    }


def as_varlen(call: Call) -> Call:
    arrays = dict(call.arrays)
    for side, (offsets, lengths, followers) in _SIDES.items():
        leader = arrays[side]
        if not leader.is_nested:
            continue
        if leader.dim() != 4 or leader._ragged_idx != 1:
            raise ValueError(
                f"attention: {side} is jagged, of shape {tuple(leader.shape)}; it must be "
                "(batch, jagged tokens, heads, dim)."
            )
        for option, own in ((offsets, leader.offsets()), (lengths, leader.lengths())):
            if own is None:
                continue
            if option in arrays:
                raise ValueError(
                    f"attention: {side} is jagged, and has its own {option}. Leave that out."
                )
            arrays[option] = own
        for name, x in call.arrays.items():
            if name in followers or (side == "q" and name in _PER_QUERY and x.is_nested):
                _require_same_sequences(name, x, side, leader)
                arrays[name] = x.values()
        arrays[side] = leader.values()
    return call.changed(arrays=arrays)


def _jagged_axis(name: str) -> int:
    return 2 if name in ("lse", "dlse", "max") else 1


def _require_same_sequences(name: str, array: Any, side: str, leader: Any) -> None:
    axis = _jagged_axis(name)
    if array.is_nested and array._ragged_idx == axis:
        if array.shape[axis] == leader.shape[1]:  # then they have one tensor of offsets
            return
        if _sequences(array) == _sequences(leader):
            return
    raise ValueError(
        f"attention: {name} has shape {tuple(array.shape)}; its axis {axis} must be jagged, with "
        f"the same offsets and lengths as {side}'s tokens."
    )


def _sequences(array: Any) -> list[Any]:
    """This waits for the device."""
    return [x.tolist() for x in (array.offsets(), array.lengths()) if x is not None]


def _nested_like(like: Any, name: str, values: Any) -> Any:
    if not like.is_nested or name in ("dbias", "dsinks"):
        return values
    return torch.nested.nested_tensor_from_jagged(
        values,
        like.offsets(),
        like.lengths(),
        _jagged_axis(name),
        like._maybe_min_seqlen,
        like._maybe_max_seqlen,
    )

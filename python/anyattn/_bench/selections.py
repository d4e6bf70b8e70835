"""Sparse attention, with lists of random keys as `indices`. It needs PyTorch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from .._api import attention
from . import libraries
from .contenders import in_pages, through_autograd
from .formula import TOLERANCE, attend, compare, hidden_keys, require_shape
from .machines import Machine, Thunk
from .scores import Options
from .workload import FORWARD_PASSES_OF_WORK, OURS, QUICK, Entry, Pace, Passes, h100_floor

_ELEMENTS_AT_ONCE = 2**27  # in drawing the lists, and in the check
_ROWS = 8  # that are checked at least


@dataclass(frozen=True)
class Selection:
    """Under `causal`, a query's list has its own block of keys and earlier ones."""

    name: str
    queries: int
    keys: int
    heads: int
    kv_heads: int
    dim: int
    entries_in_list: int
    block_size: tuple[int, int] = (1, 1)
    shares_a_list: bool = True  # among all heads. Otherwise each key head has one.
    batch: int = 1
    causal: bool = False
    latent: int | None = None  # the first elements of a key, which are its value
    page_size: int | None = None
    peer: Literal["FlashMLA", "Flex", "anyattn dense"] | None = None
    passes: Passes = "forward"

    pace: ClassVar[Pace] = QUICK
    sets_of_inputs: ClassVar[int] = 1

    def __str__(self) -> str:
        return self.name

    @property
    def flops(self) -> float:
        """Every key of a selected block counts."""
        size, positions = self.block_size[1], range(self.keys - self.queries, self.keys)
        blocks = sum(
            min(self.entries_in_list, (position if self.causal else self.keys - 1) // size + 1)
            for position in positions
        )
        width = self.dim + (self.latent or self.dim)
        scores = self.batch * self.heads * blocks * size
        return 2 * scores * width * FORWARD_PASSES_OF_WORK[self.passes]

    @property
    def floor(self) -> float:
        """Each key that may be selected is read once."""
        keys = min(self.keys, self.queries * self.entries_in_list * self.block_size[1])
        cache = keys * self.kv_heads * self.dim * (1 if self.latent else 2)
        rows = self.queries * self.heads * (self.dim + (self.latent or self.dim))
        traffic = 2 * self.batch * (cache + rows)
        return h100_floor(self.flops, traffic * (1 if self.passes == "forward" else 2))

    def entries(self, machine: Machine) -> dict[str, Entry]:
        q = self.batch, self.queries, self.heads, self.dim
        k = self.batch, self.keys, self.kv_heads, self.dim
        inputs = [machine.randn(x, machine.dtype) for x in ([q, k] if self.latent else [q, k, k])]
        out = (*q[:-1], self.latent or self.dim)
        dout = None if self.passes == "forward" else machine.randn(out, machine.dtype)
        indices = self._draw_lists(machine)

        def checker(lists: Any) -> Callable[[Any], float]:
            expected = functools.cache(functools.partial(self._expected, inputs, dout, lists))
            shapes = [out] if dout is None else [x.shape for x in inputs]
            return functools.partial(_check, expected, shapes, TOLERANCE[machine.dtype])

        def of_peer(forward: Callable[..., Any]) -> Thunk:
            return through_autograd(self.passes, forward, *inputs, dout)

        sparse, check = {"indices": indices, "block_size": self.block_size}, checker(indices)
        found = {OURS: Entry(lambda: self._ours(inputs, dout, sparse), check)}
        if self.peer == "anyattn dense":
            found[self.peer] = Entry(lambda: self._ours(inputs, dout, {}), checker(None))
        elif self.peer == "Flex":
            flex = functools.partial(libraries.flex_blocks, indices, self.block_size[1], self.keys)
            found[self.peer] = Entry(lambda: of_peer(flex()), check)
        elif self.peer == "FlashMLA":
            mla = functools.partial(libraries.flash_mla_sparse, indices, self.latent)
            found[self.peer] = Entry(lambda: of_peer(mla), check)
        return found

    def _ours(self, inputs: list[Any], dout: Any, sparse: Options) -> Thunk:
        q, *cache = inputs
        options: Options = {"causal": self.causal, **sparse}
        if self.page_size:
            cache, paging = in_pages(self.page_size, *cache)
            options |= paging
        if self.latent:
            options |= {"v": None, "v_dim": self.latent}
        forward = functools.partial(attention, **options)
        return through_autograd(self.passes, forward, q, *cache, dout)

    def _draw_lists(self, machine: Machine) -> Any:
        torch, (query_block, key_block) = machine.torch, self.block_size
        lists = 1 if self.shares_a_list else self.kv_heads
        blocks = torch.arange(math.ceil(self.keys / key_block), device=machine.device)
        positions = torch.arange(self.keys - self.queries, self.keys, query_block).to(blocks)
        together = max(1, _ELEMENTS_AT_ONCE // (self.batch * lists * len(blocks)))
        parts = []
        for own in (positions[:, None, None] // key_block).split(together):
            merit = torch.rand(self.batch, len(own), lists, len(blocks), device=machine.device)
            if self.causal:
                merit = (merit + (blocks == own)).masked_fill_(blocks > own, -1)
            merit, chosen = merit.topk(self.entries_in_list)
            parts.append(chosen.masked_fill(merit < 0, -1).int())
        return torch.cat(parts, 1)

    def _expected(self, inputs: list[Any], dout: Any, indices: Any) -> list[tuple[Any, Any]]:
        """Return an index and values for each result, in the last sequence and key head.

        The gradients are those of one block of keys, and of all the queries that see it.
        """
        import torch

        (query_block, key_block), group = self.block_size, self.heads // self.kv_heads
        tokens = torch.arange(self.keys, device=inputs[0].device)
        queries, blocks = tokens[: self.queries], tokens // key_block
        if indices is None:
            probe = blocks[-1]
            is_checked = queries + self.keys - self.queries >= probe * key_block
        else:
            lists = indices[-1, :, -1]
            probe = lists[-1][lists[-1] >= 0].median()
            is_checked = (lists == probe).any(-1)[queries // query_block]
        is_checked &= dout is not None
        is_checked[:: max(1, self.queries // _ROWS)] = True
        at_q = -1, queries[is_checked], slice(-group, None)
        leaves = [inputs[0][at_q], *(x[-1, :, -1:] for x in inputs[1:])]
        leaves = [x.double().requires_grad_(dout is not None) for x in leaves]

        outs = []
        together = max(1, _ELEMENTS_AT_ONCE // (group * self.keys))
        for rows, q in zip(at_q[1].split(together), leaves[0].split(together), strict=True):
            hidden = hidden_keys(rows + self.keys - self.queries, self.keys, self.causal, None)
            if indices is not None:  # column 0 takes the empty entries
                named = hidden.new_zeros(len(rows), int(blocks[-1]) + 2)
                hidden |= ~named.scatter(1, lists[rows // query_block].long() + 1, True)[
                    :, blocks + 1
                ]
            out = attend(q, leaves[1], leaves[-1][..., : self.latent], hidden)
            if dout is not None:
                out.backward(dout[-1, rows, -group:].double())
            outs.append(out.detach())
        if dout is None:
            return [(at_q, torch.cat(outs))]
        at_k = -1, blocks == probe, slice(-1, None)
        return [(at_q, leaves[0].grad), *((at_k, x.grad[at_k[1]]) for x in leaves[1:])]


def _check(expected: Callable[[], Any], shapes: list[Any], tolerance: float, result: Any) -> float:
    """A gradient is compared as a whole: with few keys, a row of it is noise."""
    is_out = len(shapes) == 1
    errors = []
    for got, shape, (at, want) in zip(
        [result] if is_out else result, shapes, expected(), strict=True
    ):
        require_shape(got, shape)
        if is_out:
            errors.append(compare(got[at], want, tolerance))
        else:
            errors.append(compare(got[at].flatten(), want.flatten(), 2 * tolerance))
    return sum(errors) / len(errors)

"""Who is timed on a server's batch: the peers, or anyattn asked for the same in another way."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from .._api import attention
from . import libraries
from .machines import Thunk
from .workload import OURS, Entry

if TYPE_CHECKING:
    from .batches import Step

_DRAFT_WEIGHT = 64


def _packed(step: Step, **changes: Any) -> Thunk:
    options = {
        "q": step.q,
        "k": step.k,
        "v": None if step.batch.latent else step.v,
        "v_dim": step.batch.latent,
        "causal": True,
        "window": step.batch.window,
        "page_table": step.table,
        "kv_lengths": step.lengths,
        "cu_seqlens_q": step.offsets,
        "max_seqlen_q": max(step.batch.q_lengths),
    }
    return partial(attention, **(options | changes))


def _unpacked(step: Step, **changes: Any) -> Thunk:
    call = _packed(step, q=step.unpacked_q, cu_seqlens_q=None, max_seqlen_q=None, **changes)
    return lambda: call().flatten(0, 1)


def peers(step: Step) -> dict[str, Entry]:
    check = step.checker()
    # With a float8 cache, FlashAttention-3 rounds q and the weights to float8 too.
    rough = partial(check, dtype="float8") if step.batch.float8 else check
    return {
        OURS: Entry(partial(_packed, step), check),
        "FA3": Entry(partial(libraries.fa3_paged, step), rough),
        "FlashInfer": Entry(partial(libraries.flashinfer_paged, step), check),
    }


def latent_peers(step: Step) -> dict[str, Entry]:
    check = step.checker()
    return {
        OURS: Entry(partial(_unpacked, step), check),
        "FlashMLA": Entry(partial(libraries.flash_mla, step), check),
        "FA3": Entry(partial(libraries.fa3_latent, step), check),
        "FlashInfer": Entry(partial(libraries.flashinfer_latent, step), check),
    }


def invariant(step: Step) -> dict[str, Entry]:
    check = step.checker()
    return {
        OURS: Entry(partial(_packed, step, batch_invariant=True), check),
        "anyattn default": Entry(partial(_packed, step), check),
    }


def widened(step: Step) -> dict[str, Entry]:
    """A float8 cache, beside the same values in q's type."""
    check, dtype = step.checker(), step.q.dtype
    return {
        OURS: Entry(partial(_packed, step), check),
        "anyattn bfloat16": Entry(
            lambda: _packed(step, k=step.k.to(dtype), v=step.v.to(dtype)), check
        ),
    }


def two_calls(step: Step) -> dict[str, Entry]:
    """Decodes and then one prefill, beside a call for the decodes and a call for the prefill."""
    check, decodes = step.checker(), len(step.table) - 1

    def part(rows: slice, sequences: int) -> Thunk:
        return _packed(
            step, q=step.q[rows].unflatten(0, (sequences, -1)), page_table=step.table[rows],
            kv_lengths=step.lengths[rows], cu_seqlens_q=None, max_seqlen_q=None,
        )  # fmt: skip

    def bind() -> Thunk:
        calls = part(slice(decodes), decodes), part(slice(decodes, None), 1)
        return lambda: [call().flatten(0, 1) for call in calls]

    return {
        OURS: Entry(partial(_packed, step), check),
        "anyattn in two calls": Entry(bind, lambda parts: check(step.machine.torch.cat(parts))),
    }


def tree_as_mask(step: Step) -> dict[str, Entry]:
    tree, keys = _draft_tree(step), step.batch.kv_lengths[0]
    mask = tree.new_ones((len(tree), step.table.shape[1] * step.batch.page_size))
    mask[:, keys - len(tree) : keys] = tree
    return _beside_causal(step, tree, mask=mask)


def tree_as_draft_mask(step: Step) -> dict[str, Entry]:
    tree = _draft_tree(step)
    return _beside_causal(step, tree, draft_mask=tree[None])


def _beside_causal(step: Step, tree: Any, **option: Any) -> dict[str, Entry]:
    return {
        OURS: Entry(partial(_unpacked, step, causal=False, **option), step.checker(tree)),
        "anyattn causal": Entry(partial(_unpacked, step), step.checker()),
    }


def _draft_tree(step: Step) -> Any:
    """Return a binary tree of one sequence's queries, in which each sees its ancestors.

    Their values are made larger. Among so many keys, the check would else pass a wrong tree.
    """
    (queries,), (keys,), size = step.batch.q_lengths, step.batch.kv_lengths, step.batch.page_size
    torch = step.machine.torch
    tree = torch.eye(queries, dtype=torch.bool)
    for node in range(1, queries):
        tree[node] |= tree[(node - 1) // 2]
    drafts = torch.arange(keys - queries, keys, device=step.q.device)
    step.v[step.table[0, drafts // size].long(), drafts % size] *= _DRAFT_WEIGHT
    return tree.to(step.q.device)

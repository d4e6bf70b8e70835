"""The batches that a server sends."""

from __future__ import annotations

import random
from dataclasses import replace

from . import lineups
from .batches import Batch
from .workload import spread

_CHAT = spread(64, 256, 16384)
_DECODE = Batch("decode chat", (1,) * 64, _CHAT)
_CHUNK = Batch("chunk 2048 on 32k", (2048,), (32768,))


def _mixed(decodes: int, chunk: int, keys: int) -> Batch:
    contexts = (_CHAT * 4)[:decodes]
    return Batch(f"mixed {decodes}+{chunk}", (*(1,) * decodes, chunk), (*contexts, keys))


SERVE = [
    _DECODE,
    Batch("decode chat tp8", (1,) * 256, _CHAT * 4, 8, 1),
    replace(_DECODE, name="decode chat page1", page_size=1),
    replace(_DECODE, name="decode chat fp8", float8=True),
    Batch("decode long h64/4", (1,) * 8, spread(8, 16384, 131072), 64, 4),
    Batch("decode window", (1,) * 256, _CHAT * 4, 64, 8, 64, window=(127, 0)),
    Batch("decode d256", (1,) * 64, _CHAT, 16, 2, 256),
    Batch("draft 4", (4,) * 64, _CHAT, 64, 8),
    Batch("draft 8 h64/4", (8,) * 64, _CHAT, 64, 4),
    Batch("draft 32", (32,) * 16, _CHAT[:16]),
    Batch("turn 64 on 100k", (64,), (100000,)),
    Batch("chunk 512 on 64k tp8", (512,), (65536,), 8, 1),
    _CHUNK,
    replace(_CHUNK, name=f"{_CHUNK} page1", page_size=1),
    replace(_CHUNK, name=f"{_CHUNK} fp8", float8=True),
    Batch("turns on prefixes", spread(32, 8, 256), tuple(n + 256 for n in _CHAT[:32])),
    _mixed(63, 512, 4096),
    _mixed(63, 2048, 8192),
    _mixed(255, 3800, 16384),
]
INVARIANT = [replace(batch, lineup=lineups.invariant) for batch in SERVE]

QUERIES = [
    Batch(f"queries {n}", (n,), (32768,))
    for n in (1, 2, 4, 8, 16, 17, 32, 33, 48, 64, 65, 96, 128, 129, 256, 384, 512)
]
PAGES = [
    replace(batch, name=f"{batch} page{size}", page_size=size)
    for batch in (_DECODE, Batch("chunk 2048 on 8k", (2048,), (8192,)))
    for size in (1, 2, 3, 4, 8, 16, 24, 32, 64, 100, 128, 256)
]
MIX = [
    _DECODE,
    *(_mixed(63, chunk, 8192) for chunk in (16, 64, 128, 256, 512, 1024, 2048, 4096)),
    *(_mixed(decodes, 4096, 8192) for decodes in (15, 3, 0)),
]

_TREE = Batch("tree of 8 on 32k as mask", (8,), (32768,), lineup=lineups.tree_as_mask)
COMPARISONS = [
    Batch(
        "7 decodes on 32k and a prefill of 256", (*(1,) * 7, 256), (*(32768,) * 7, 256), 16, 2,
        lineup=lineups.two_calls,
    ),
    _TREE,
    replace(_TREE, name="tree of 8 on 32k as draft_mask", lineup=lineups.tree_as_draft_mask),
    Batch("prefill 8192 fp8", (8192,), (8192,), 16, 2, float8=True, lineup=lineups.widened),
]  # fmt: skip

_MLA = Batch(
    "", (), spread(64, 1024, 16384), 1, 1, 576, 64, latent=512, lineup=lineups.latent_peers
)
LATENT = [
    *(
        replace(_MLA, name=f"latent h{h}", q_lengths=(1,) * 64, heads=h)
        for h in (8, 16, 20, 40, 64, 96, 128)
    ),
    replace(_MLA, name="latent h128 draft 2", q_lengths=(2,) * 64, heads=128),
]

_FEWEST_BYTES, _LONGEST_FLOOR = 2**23, 1e-3  # of a random batch, so that each is quick to time


def _draw(number: int, generator: random.Random) -> Batch:
    def between(low: int, high: int) -> int:
        return round(low * float((high / low) ** generator.random()))

    pick, size, longest = generator.choice, between(1, 256), between(2048, 131072)
    chunks = min(size, pick((0, 0, 1, 1, 2, 4)))
    drafts = round((size - chunks) * pick((0, 0, 0.3, 1)))
    queries = [between(32, 4096) for _ in range(chunks)] + [between(2, 16)] * drafts
    queries += [1] * (size - len(queries))
    generator.shuffle(queries)
    keys = [n + between(longest // 64, longest) for n in queries]
    group, kv_heads = pick((1, 2, 4, 5, 7, 8, 12, 16)), pick((1, 2, 4, 8))
    dim, page = pick((64, 128, 128, 256)), pick((1, 8, 16, 16, 32, 48, 64, 128, 256))
    name = (
        f"random {number}: {size - chunks - drafts}+{drafts}+{chunks} q{sum(queries)} "
        f"s{max(keys)} h{group * kv_heads}/{kv_heads} d{dim} page{page}"
    )
    return Batch(name, tuple(queries), tuple(keys), group * kv_heads, kv_heads, dim, page)


def _random_batch(seed: int) -> Batch:
    """Its name has its decodes, drafts and chunks, its queries, and its longest context."""
    generator = random.Random(seed)
    while True:
        batch = _draw(seed, generator)
        if batch.heads >= 4 and batch.traffic >= _FEWEST_BYTES and batch.floor <= _LONGEST_FLOOR:
            return batch


RANDOM = [_random_batch(seed) for seed in range(100)]

"""Continuous batching over a paged cache.

Requests join and leave a running batch. Each step is one packed call, in which some sequences are
being prefilled in chunks and the others decode. The tokens are compared with those of plain
attention over each whole sequence.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import anyattn
import torch
from torch import Tensor, nn

VOCABULARY, LAYERS, HEADS, KV_HEADS, DIM = 97, 2, 4, 2, 32
PAGES, PAGE_SIZE, LONGEST = 24, 16, 128
CHUNK = 24  # the most tokens that a sequence brings to one step

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # takes the layer, q, k and v


class Model(nn.Module):
    """A decoder that leaves attention, and so its cache, to the caller."""

    def __init__(self) -> None:
        super().__init__()
        width = HEADS * DIM
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(LONGEST, width)
        self.into = nn.ModuleList(
            nn.Linear(width, (HEADS + 2 * KV_HEADS) * DIM) for _ in range(LAYERS)
        )
        self.back = nn.ModuleList(nn.Linear(width, width) for _ in range(LAYERS))
        self.logits = nn.Linear(width, VOCABULARY)

    def forward(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        x = self.tokens(tokens) + self.places(positions)
        for layer in range(LAYERS):
            heads = 3 * self.into[layer](x).unflatten(-1, (-1, DIM))
            mixed = attend(layer, *heads.split([HEADS, KV_HEADS, KV_HEADS], -2))
            x = nn.functional.layer_norm(x + self.back[layer](mixed.flatten(-2)), x.shape[-1:])
        return self.logits(x).argmax(-1)


@dataclass
class Request:
    tokens: list[int]
    length: int  # at which it is done
    cached: int = 0
    pages: list[int] = field(default_factory=list)


def step(model: Model, caches: Tensor, batch: list[Request]) -> None:
    def array(values: list) -> Tensor:
        return torch.tensor(values, device=caches.device)

    spans = [range(r.cached, min(r.cached + CHUNK, len(r.tokens))) for r in batch]
    offsets = array([0, *itertools.accumulate(map(len, spans))])
    starts, lengths = array([s.start for s in spans]), array([s.stop for s in spans])
    table = array([r.pages + [-1] * (LONGEST // PAGE_SIZE - len(r.pages)) for r in batch])

    def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        anyattn.append_kv(*caches[layer], k, v, starts=starts, page_table=table, cu_seqlens=offsets)
        return anyattn.attention(
            q,
            *caches[layer],
            causal=True,
            cu_seqlens_q=offsets,
            page_table=table,
            kv_lengths=lengths,
        )

    tokens = array([r.tokens[i] for r, span in zip(batch, spans, strict=True) for i in span])
    following = model(tokens, array([*itertools.chain(*spans)]), attend)[offsets[1:] - 1].tolist()
    for request, span, token in zip(batch, spans, following, strict=True):
        request.cached = span.stop
        if request.cached == len(request.tokens):
            request.tokens.append(token)


def serve(model: Model, requests: list[Request], device: str) -> None:
    caches = torch.empty(LAYERS, 2, PAGES, PAGE_SIZE, KV_HEADS, DIM, device=device)
    free, waiting, batch = list(range(PAGES)), list(requests), []
    while waiting or batch:
        while waiting and len(free) >= (needed := -(-waiting[0].length // PAGE_SIZE)):
            batch.append(waiting.pop(0))
            batch[-1].pages = [free.pop() for _ in range(needed)]
        step(model, caches, batch)
        free += [page for r in batch if len(r.tokens) == r.length for page in r.pages]
        batch = [r for r in batch if len(r.tokens) < r.length]


def plain(_: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, -2) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * DIM**-0.5
    scores += torch.full_like(scores[0], -torch.inf).triu(1)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1), v)


@torch.no_grad()
def main(argv: list[str] | None = None) -> tuple[list[list[int]], list[list[int]]]:
    """Return the tokens that were served, and those that plain attention predicts."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args(argv).device
    torch.manual_seed(0)
    model = Model().to(device)
    prompts = [torch.randint(VOCABULARY, (n,)).tolist() for n in torch.randint(1, 90, (12,))]
    requests = [Request(list(x), len(x) + int(torch.randint(1, 38, ()))) for x in prompts]
    serve(model, requests, device)

    served, wanted = [], []
    for prompt, request in zip(prompts, requests, strict=True):
        tokens = torch.tensor(request.tokens[:-1], device=device)
        following = model(tokens, torch.arange(len(tokens), device=device), plain)
        served.append(request.tokens[len(prompt) :])
        wanted.append(following[len(prompt) - 1 :].tolist())
    verdict = "equal" if served == wanted else "DIFFER from"
    print(f"{sum(map(len, served))} tokens for {len(served)} requests {verdict} plain attention's")
    return served, wanted


if __name__ == "__main__":
    main()

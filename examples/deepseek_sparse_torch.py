"""DeepSeek's sparse attention layer in PyTorch, absorbed, beside its plain version.

Each token keeps one latent key, from which every head's key and value could be projected. The plain
layer does project them. The absorbed one moves those projections to the query and the result, so
all heads read the latent itself, and share each row that is gathered.

A small indexer chooses each query's keys. Choosing has no gradient, so the indexer has its own
loss: its softmax over the chosen keys should match the heads' mean attention weights. Rotary
embeddings are left out, since they change nothing here.
"""

import argparse
import math

import anyattn
import torch
from torch import Tensor, nn

WIDTH, HEADS, PLAIN_DIM, ROTARY_DIM, VALUE_DIM, LATENT_DIM = 256, 16, 32, 64, 32, 512
INDEXER_HEADS, INDEXER_DIM, TOP_K = 4, 32, 32
SCALE = (PLAIN_DIM + ROTARY_DIM) ** -0.5
QUERIES_AT_ONCE = 64  # whose keys are gathered for the indexer's target


class Indexer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q = nn.Linear(WIDTH, INDEXER_HEADS * INDEXER_DIM, bias=False)
        self.k = nn.Linear(WIDTH, INDEXER_DIM, bias=False)
        self.gates = nn.Linear(WIDTH, INDEXER_HEADS, bias=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the chosen keys, [batch, tokens, TOP_K], and their scores. -1 is no key."""
        q = self.q(x).unflatten(-1, (INDEXER_HEADS, INDEXER_DIM))
        products = torch.einsum("bihd,bjd->bihj", q, self.k(x)).relu()
        scores = torch.einsum("bih,bihj->bij", self.gates(x), products).float()
        is_later = torch.ones_like(scores[0], dtype=torch.bool).triu(1)
        best, chosen = scores.masked_fill(is_later, -math.inf).topk(TOP_K)
        return chosen.masked_fill(best == -math.inf, -1), best


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q = nn.Linear(WIDTH, HEADS * (PLAIN_DIM + ROTARY_DIM), bias=False)
        self.cache = nn.Linear(WIDTH, LATENT_DIM + ROTARY_DIM, bias=False)
        self.up_k = nn.Parameter(torch.randn(HEADS, PLAIN_DIM, LATENT_DIM) * LATENT_DIM**-0.5)
        self.up_v = nn.Parameter(torch.randn(HEADS, VALUE_DIM, LATENT_DIM) * LATENT_DIM**-0.5)
        self.mix = nn.Linear(HEADS * VALUE_DIM, WIDTH, bias=False)
        self.indexer = Indexer()

    def forward(self, x: Tensor, absorbs: bool) -> tuple[Tensor, Tensor]:
        """Return the layer's result, and the indexer's loss."""
        q = self.q(x).unflatten(-1, (HEADS, -1))
        chosen, scores = self.indexer(x.detach())
        out, target = (self.absorbed if absorbs else self.plain)(q, self.cache(x), chosen)
        log_guess = scores.log_softmax(-1).masked_fill(chosen < 0, 0)
        divergence = (torch.xlogy(target, target) - target * log_guess).sum(-1)
        return self.mix(out.flatten(-2)), divergence.mean()

    def absorbed(self, q: Tensor, cache: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        latent_q = torch.einsum("bihd,hdc->bihc", q[..., :PLAIN_DIM], self.up_k)
        q = torch.cat([latent_q, q[..., PLAIN_DIM:]], -1)
        out, lse = anyattn.attention(
            q, cache[:, :, None], None, v_dim=LATENT_DIM, scale=SCALE, indices=chosen[:, :, None],
            return_lse=True,
        )  # fmt: skip
        return torch.einsum("bihc,hdc->bihd", out, self.up_v), mean_weights(q, cache, chosen, lse)

    def plain(self, q: Tensor, cache: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """It takes quadratic memory for each head."""
        latent, rotary = cache[..., :LATENT_DIM], cache[:, :, None, LATENT_DIM:]
        k, v = (torch.einsum("bjc,hdc->bjhd", latent, up) for up in (self.up_k, self.up_v))
        k = torch.cat([k, rotary.expand(-1, -1, HEADS, -1)], -1)
        is_chosen = (chosen[..., None] == torch.arange(k.shape[1], device=k.device)).any(-2)
        scores = SCALE * torch.einsum("bihd,bjhd->bhij", q, k).float()
        weights = scores.masked_fill(~is_chosen[:, None], -math.inf).softmax(-1)
        target = weights.detach().mean(1).gather(-1, chosen.clamp(0)).masked_fill(chosen < 0, 0)
        return torch.einsum("bhij,bjhd->bihd", weights.to(v.dtype), v), target


@torch.no_grad()
def mean_weights(q: Tensor, cache: Tensor, chosen: Tensor, lse: Tensor) -> Tensor:
    """Return the heads' mean weight of each chosen key. A weight is exp(score - lse)."""
    sequences, parts = torch.arange(len(q), device=q.device)[:, None, None], []
    for first in range(0, q.shape[1], QUERIES_AT_ONCE):
        rows = slice(first, first + QUERIES_AT_ONCE)
        keys = cache[sequences, chosen[:, rows]]
        scores = SCALE * torch.einsum("bihc,binc->bhin", q[:, rows].float(), keys.float())
        parts.append((scores - lse[:, :, rows, None]).exp().mean(1))
    return torch.cat(parts, 1).masked_fill(chosen < 0, 0)


def main(arguments: list[str] | None = None) -> dict[str, float]:
    """Return the relative differences between the two versions."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=160)
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    dtype = torch.float32 if options.device == "cpu" else torch.bfloat16
    layer = Layer().to(options.device, dtype)
    x = torch.randn(2, options.tokens, WIDTH).to(options.device, dtype)

    def step(absorbs: bool) -> dict[str, Tensor]:
        out, indexer_loss = layer(x, absorbs)
        names, weights = zip(*layer.named_parameters(), strict=True)
        gradients = torch.autograd.grad(out.float().square().mean() + indexer_loss, weights)
        results = {"out": out, "indexer's loss": indexer_loss}
        return results | {f"d {name}": x for name, x in zip(names, gradients, strict=True)}

    ours, theirs = step(absorbs=True), step(absorbs=False)
    differences = {}
    for name, wanted in theirs.items():
        differences[name] = ((ours[name] - wanted).float().norm() / wanted.float().norm()).item()
        print(f"{name:24} differs by {differences[name]:.1e}")
    return differences


if __name__ == "__main__":
    main()

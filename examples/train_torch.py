"""Trains a small transformer twice, with anyattn and with PyTorch's attention, and compares.

The task is to repeat a random sequence, which takes attention to learn.
"""

import argparse
from collections.abc import Callable

import anyattn
import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY, TOKENS, WIDTH, HEADS, KEY_HEADS, DIM = 16, 32, 64, 4, 2, 16
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def with_anyattn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return anyattn.attention(q, k, v, causal=True)


def with_pytorch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2)


class Block(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, (HEADS + 2 * KEY_HEADS) * DIM)
        )
        self.mix = nn.Linear(HEADS * DIM, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, DIM)).split([HEADS, KEY_HEADS, KEY_HEADS], -2)
        x = x + self.mix(self.attention(q, k, v).flatten(-2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, attention: Attention) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(TOKENS - 1, WIDTH))
        self.layers = nn.Sequential(
            Block(attention), Block(attention), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the loss on the repeated half."""
        logits = self.layers(self.embedding(tokens[:, :-1]) + self.positions)
        half = TOKENS // 2
        return functional.cross_entropy(logits[:, -half:].transpose(1, 2), tokens[:, -half:])


def train(attention: Attention, device: str, steps: int, compiled: bool) -> list[float]:
    torch.manual_seed(0)
    model = Transformer(attention).to(device)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    loss_of = torch.compile(model, fullgraph=True) if compiled else model
    losses = []
    for tokens in torch.randint(VOCABULARY, (steps, 32, TOKENS // 2)).repeat(1, 1, 2).to(device):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = loss_of(tokens)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def main(argv: list[str] | None = None) -> tuple[list[float], list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--compile", action="store_true", help="compile the anyattn model")
    arguments = parser.parse_args(argv)
    ours = train(with_anyattn, arguments.device, arguments.steps, arguments.compile)
    theirs = train(with_pytorch, arguments.device, arguments.steps, compiled=False)
    print("step  anyattn  PyTorch")
    for step in range(0, arguments.steps, 10):
        print(f"{step:4} {ours[step]:8.4f} {theirs[step]:8.4f}")
    return ours, theirs


if __name__ == "__main__":
    main()

"""The triangle attention of a Pairformer block in PyTorch, beside its plain version.

The pair representation z is [batch, tokens, tokens, channels]. Around the starting node, each of
its rows attends along itself, with a bias that z gives too. The ending node does that to z^T.
"""

import argparse
from collections.abc import Callable

import anyattn
import torch
from torch import Tensor, nn

CHANNELS, HEADS, DIM = 128, 4, 32
Attention = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def plain_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    """It takes cubic memory."""
    scores = (q @ k.mT * DIM**-0.5 + bias).masked_fill(~mask, -1e9)
    return (scores.softmax(-1) * mask) @ v


class TriangleAttention(nn.Module):
    def __init__(self, ending: bool) -> None:
        super().__init__()
        self.ending = ending
        self.norm = nn.LayerNorm(CHANNELS)
        self.qkv = nn.Linear(CHANNELS, 3 * HEADS * DIM, bias=False)
        self.bias = nn.Linear(CHANNELS, HEADS, bias=False)
        self.gate = nn.Linear(CHANNELS, HEADS * DIM)
        self.mix = nn.Linear(HEADS * DIM, CHANNELS)

    def forward(self, z: Tensor, mask: Tensor, attention: Attention) -> Tensor:
        if self.ending:
            z, mask = z.transpose(1, 2), mask.transpose(1, 2)
        z = self.norm(z)
        # All of these are views, which anyattn takes as they are.
        q, k, v = self.qkv(z).unflatten(-1, (3 * HEADS, DIM)).transpose(2, 3).chunk(3, dim=2)
        bias = self.bias(z).permute(0, 3, 1, 2)[:, None]
        out = attention(q, k, v, bias, mask[:, :, None, None]).transpose(2, 3).flatten(-2)
        update: Tensor = self.mix(out * self.gate(z).sigmoid())
        return update.transpose(1, 2) if self.ending else update


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.nodes = nn.ModuleList(TriangleAttention(ending) for ending in (False, True))
        self.transition = nn.Sequential(
            nn.LayerNorm(CHANNELS),
            nn.Linear(CHANNELS, 4 * CHANNELS),
            nn.SiLU(),
            nn.Linear(4 * CHANNELS, CHANNELS),
        )

    def forward(self, z: Tensor, mask: Tensor, attention: Attention) -> Tensor:
        """Return what the block adds to z."""
        update = torch.zeros_like(z)
        for node in self.nodes:
            update = update + node(z + update, mask, attention)
        return update + self.transition(z + update)


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Return the relative difference in the block's update, and in each gradient."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=72)
    arguments = parser.parse_args(argv)
    device, tokens = arguments.device, arguments.tokens

    torch.manual_seed(0)
    block = Block().to(device)
    z, arriving = torch.randn(2, 2, tokens, tokens, CHANNELS, device=device)
    lengths = torch.tensor([tokens, 2 * tokens // 3], device=device)  # the second is padded
    is_token = torch.arange(tokens, device=device) < lengths[:, None]
    mask = is_token[:, :, None] & is_token[:, None, :]
    leaves = {"z": z.requires_grad_(), **dict(block.named_parameters())}

    def run(attention: Attention) -> list[Tensor]:
        with torch.autocast("cuda", torch.bfloat16, enabled=device != "cpu"):
            update = block(z, mask, attention)
        return [update.detach(), *torch.autograd.grad(update, list(leaves.values()), arriving)]

    pairs = zip(run(anyattn.triangle_attention), run(plain_attention), strict=True)
    differences = {
        name: float((ours - plain).norm() / plain.norm())
        for name, (ours, plain) in zip(["update", *leaves], pairs, strict=True)
    }
    for name, difference in differences.items():
        print(f"{name:24} {difference:.1e}")
    return differences


if __name__ == "__main__":
    main()

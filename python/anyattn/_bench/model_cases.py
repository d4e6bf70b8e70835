"""The calls that models make in training."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from .layers import Documents, Jvp, Layer, Packed, Padded, Tf32
from .workload import spread

_LLAMA = Layer("llama3-8b", (8192,) * 2, 32, 8, 128, causal=True)
_GPT_OSS = Layer("gpt-oss full", (8192,) * 2, 64, 8, 64, causal=True, sinks=True)
_DOCUMENTS = spread(32, 64, 4096)

TRAIN = [
    _LLAMA,
    Layer("qwen3-235b", (4096,) * 2, 64, 4, 128, causal=True),
    Layer("deepseek-v3", (4096,), 128, 128, 192, causal=True, v_dim=128),
    _GPT_OSS,
    replace(_GPT_OSS, name="gpt-oss window", window=(127, 0)),
    Layer("gemma window", (8192,) * 2, 16, 8, 256, causal=True, window=(1023, 0)),
    Layer("qwen3.5", (8192,) * 2, 16, 2, 256, causal=True),
    Layer("gemma4 global", (8192,), 16, 2, 512, causal=True),
    Layer("gemma4 global v_dim", (8192,), 16, 2, 512, causal=True, latent=512),
    Layer("gpt2", (1024,) * 32, 12, 12, 64, causal=True),
    Layer("flux", (4608,), 24, 24, 128),
    Layer("wan self", (32760,), 12, 12, 128),
    Layer("wan cross", (32760,), 12, 12, 128, kv_lengths=(512,)),
    Layer("sd self", (4096,) * 8, 8, 8, 40),
    Layer("sd cross", (4096,) * 8, 10, 10, 64, kv_lengths=(77,) * 8),
    Layer("vit-b", (197,) * 256, 12, 12, 64),
    Layer("swin", (49,) * 4096, 6, 6, 32, bias=True),
    Layer("pair bias", (1024,), 16, 16, 48, bias=True),
    Layer("temporal", (16,) * 4096, 8, 8, 64),
    Layer("perceiver", (64,) * 2, 8, 8, 64, kv_lengths=(65536,) * 2),
    Packed("sft packed", _DOCUMENTS, 32, 8, 128, causal=True),
    Packed("bert packed", spread(256, 16, 512), 12, 12, 64),
    Packed("modernbert local", spread(32, 128, 8192), 12, 12, 64, window=(64, 64)),
]

MASKS = [
    Documents("masks documents", _DOCUMENTS, 32, 8, 128, causal=True),
    Padded("masks padding", (2048,) * 32, 16, 16, 64, kv_lengths=spread(32, 256, 2048)),
]

SHORT = [
    *(Layer(f"{n} tokens", (n,) * (65536 // n), 8, 8, 64) for n in (16, 32, 64, 128)),
    Layer("32 tokens d128", (32,) * 2048, 4, 4, 128),
    Packed("8 to 32 packed", spread(4096, 8, 32), 8, 8, 64),
    Packed("16 to 128 packed", spread(1024, 16, 128), 8, 8, 64),
]

JVP = [
    Jvp(f"b4 s4096 d{dim} {mask}", (4096,) * 4, 2048 // dim, 2048 // dim, dim, mask == "causal")
    for dim in (64, 128)
    for mask in ("full", "causal")
]

TF32 = [Tf32("boltz diffusion", (1024,) * 5, 16, 16, 48, bias=True)]


def _slope(last: int, q: Any, k: Any) -> None:
    """Make the scores rise or fall along the keys."""
    import torch

    q[..., 0] = 16
    k[..., 0] = torch.linspace(-last, last, k.shape[1], device=k.device)[:, None]


# A kernel that seldom moves its softmax reference has a speed that depends on the scores.
TRAINED = [
    replace(_LLAMA, name="scores x4", reshape_scores=lambda q, k: q.mul_(4)),
    replace(_LLAMA, name="scores x16", reshape_scores=lambda q, k: q.mul_(16)),
    replace(_LLAMA, name="scores rising", reshape_scores=functools.partial(_slope, 64)),
    replace(_LLAMA, name="scores falling", reshape_scores=functools.partial(_slope, -64)),
]

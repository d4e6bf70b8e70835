"""On a GPU: transformers' "anyattn" beside "flash_attention_2", and a small layer under JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import anyattn
import torch
from anyattn import compat
from timing import Thunk, race

LAYERS = 32


def windowed_prefill(implementation: str) -> Thunk:
    from models import llama

    model = llama(2, "mistral", sliding_window=4096, attn_implementation=implementation).model
    return functools.partial(model, torch.randint(1000, (1, 32768)), use_cache=False)


def vision_tower(implementation: str) -> Thunk:
    """Eight of Qwen2.5-VL's layers, on 128 x 128 patches."""
    import transformers
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

    config = transformers.AutoConfig.for_model(
        "qwen2_5_vl_vision", hidden_size=1280, depth=8, fullatt_block_indexes=[7]
    )
    model = modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel._from_config(
        config, dtype=torch.bfloat16, attn_implementation=implementation
    )
    patches = torch.randn(128 * 128, 3 * 2 * 14 * 14).bfloat16()
    return functools.partial(model, patches, torch.tensor([[1, 128, 128]]))


def jax_layers(attend: Callable[..., Any]) -> Thunk:
    """A projection and attention, on 128 tokens with 4 heads of 64."""
    import jax

    @jax.jit
    def layers(x: Any, weights: Any) -> Any:
        for weight in weights:
            x = attend(x @ weight, x, x)
        return x

    x = jax.random.normal(jax.random.key(0), (1, 128, 4, 64), "bfloat16")
    weights = [jax.numpy.eye(64, dtype="bfloat16") for _ in range(LAYERS)]
    return lambda: layers(x, weights).block_until_ready()


def main() -> None:
    import jax

    ours, theirs = race(
        [jax_layers(anyattn.attention), jax_layers(jax.nn.dot_product_attention)], 20, 7
    )
    print(f"A JAX layer: {1e6 * ours / LAYERS:.1f} us, with XLA's {1e6 * theirs / LAYERS:.1f}")
    compat.install("flash_attn")
    compat.install("transformers")
    for program in (windowed_prefill, vision_tower):
        with torch.device("cuda"):
            calls = [program(name) for name in ("anyattn", "flash_attention_2")]
        with torch.no_grad():
            ours, flash = race(calls, 2, 5)
        print(f'{program.__name__}: {1e3 * ours:.1f} ms, as "flash_attention_2" {1e3 * flash:.1f}')


if __name__ == "__main__":
    main()

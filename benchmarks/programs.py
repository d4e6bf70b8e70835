"""Three programs that know nothing of anyattn, with random weights. launcher.py runs them."""

from __future__ import annotations

import argparse
import functools
import random
from collections.abc import Callable
from typing import Any

import torch
import transformers
from models import llama
from timing import Thunk, race


def flash_if_installed() -> str:
    return "flash_attention_2" if transformers.utils.is_flash_attn_2_available() else "sdpa"


def generate_batch() -> Thunk:
    """64 prompts of up to 2048 tokens, and 32 new ones each. Return the first's log-probability."""
    model = llama(attn_implementation=flash_if_installed()).eval()
    prompts = [torch.randint(1000, (random.randint(64, 2048),)).tolist() for _ in range(64)]
    generation = transformers.GenerationConfig(max_new_tokens=32, do_sample=False, eos_token_id=-1)

    def run() -> Any:
        batching = transformers.ContinuousBatchingConfig(
            num_blocks=512, max_batch_tokens=4096, return_logprobs=True
        )
        results = model.generate_batch(prompts, generation, batching, progress_bar=False)
        return torch.tensor([x.logprobs[0] for x in results.values()])

    return run


def flux() -> Thunk:
    """Four of FLUX.1's blocks, on an image of 1024 x 1024."""
    import diffusers

    model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=2).bfloat16()
    image, text, pooled = (torch.randn(1, *x).bfloat16() for x in ((4096, 64), (512, 4096), (768,)))
    given = image, text, pooled, torch.rand(1), 64 * torch.rand(4096, 3), torch.zeros(512, 3)
    return torch.no_grad()(lambda: model(*given).sample)


def packed_training(dtype: torch.dtype = torch.bfloat16) -> Thunk:
    """Both passes on 8192 tokens of 16 documents. Return the first layer's gradient of W_q."""
    model = llama(attn_implementation=flash_if_installed(), use_cache=False)
    for weight in model.parameters():  # the rotary frequencies stay in float32
        weight.data = weight.data.to(dtype)
    text, cuts = torch.randint(1000, (1, 8192)), sorted(random.sample(range(1, 8192), 15))
    positions = torch.cat([x - x[0] for x in torch.arange(8192).tensor_split(cuts)])[None]

    def run() -> Any:
        model.zero_grad()
        model(text, position_ids=positions, labels=text).loss.backward()
        return model.model.layers[0].self_attn.q_proj.weight.grad

    return run


def measure(program: Callable[[], Thunk]) -> tuple[Any, float]:
    transformers.set_seed(0)
    with torch.device("cuda"):
        run = program()
    results = []
    (seconds,) = race([lambda: results.append(run())], 1, 1 if program is generate_batch else 5)
    return results[-1].float().cpu(), seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", help="the file for each one's result and time")
    parser.add_argument("--float32", action="store_true", help="only train, in float32")
    given = parser.parse_args()
    programs: dict[str, Any] = {x.__name__: x for x in (flux, packed_training, generate_batch)}
    if given.float32:
        programs = {"packed_training": functools.partial(packed_training, torch.float32)}
    torch.save({name: measure(x) for name, x in programs.items()}, given.output)

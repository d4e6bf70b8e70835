"""`generate` and `generate_batch` give the same text with "anyattn" as with "eager"."""

import copy
import inspect

import pytest
import torch
import transformers
from paired_models import (
    DECODERS,
    PADDINGS,
    SLOW_OPTIONS,
    TOKENS,
    assert_same_text,
    pair,
    slow,
)
from transformers import masking_utils


def generate_batch(model, prompts, **settings):
    batching = transformers.ContinuousBatchingConfig(
        page_size=8, num_blocks=32, max_batch_tokens=8, return_logprobs=True, **settings
    )
    generation = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, generation, batching, progress_bar=False)
    return list(results.values())


WITHOUT_INDUCTOR = transformers.CompileConfig(backend="aot_eager", mode=None, options={})


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("gpt_oss", {}),
        slow("gemma2", {}),
        slow("llama", {"max_blocks_per_request": 0}),
        slow("llama", {"decode_compile_config": WITHOUT_INDUCTOR}),
        slow("deepseek_v3", {}),
    ],
)
def test_generate_batch(torch_backend, family, settings, kernels_run, monkeypatch):
    cache_allocators = pytest.importorskip(
        "transformers.generation.continuous_batching.cache_allocators"
    )
    ours, eager = pair(family, torch_backend.device)
    gathered, full = [], cache_allocators.FullAttentionCacheAllocator
    monkeypatch.setattr(
        full, "update", lambda *x, f=full.update: gathered.append(len(x[4])) or f(*x)
    )
    prompts = [TOKENS[0].tolist(), TOKENS[1, :3].tolist(), TOKENS[0, :10].tolist(), [7]]
    results = generate_batch(copy.deepcopy(ours), prompts, **settings)
    assert [x.prompt_ids for x in results] == prompts
    for result in results:
        assert len(result.generated_tokens) == 6, result.error
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=eager.device)
        best = eager(tokens).logits[0, -7:-1].log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        assert result.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
    assert not any(gathered)
    assert any("page_table" in x for x in kernels_run) == (family != "deepseek_v3")
    assert not SLOW_OPTIONS & set.union(*kernels_run)


def test_generate_batch_refuses_a_layer_that_changes_its_cached_keys(monkeypatch):
    attend = transformers.AttentionInterface()["anyattn"]
    monkeypatch.setitem(
        transformers.AttentionInterface._global_mapping, "anyattn",
        lambda layer, q, k, *x, **y: attend(layer, q, 2 * k, *x, **y),
    )  # fmt: skip
    (result,) = generate_batch(copy.deepcopy(pair("llama", "cpu")[0]), [[5, 6]])
    assert "what its cache's update returned" in result.error


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("family", [*DECODERS, "t5"])
def test_generate(torch_backend, family, padding, cache):
    tokens, mask = TOKENS.to(torch_backend.device), PADDINGS[padding].to(torch_backend.device)
    chunked = inspect.signature(masking_utils.create_chunked_causal_mask).parameters
    if (family, cache) == ("llama4_text", "static") and "block_sequence_ids" not in chunked:
        pytest.skip("this transformers cannot, with any attention")
    models = pair(family, torch_backend.device)
    assert_same_text(models, input_ids=tokens, attention_mask=mask, cache_implementation=cache)

"""Small transformers models, each with our attention and with "eager", and inputs for them."""

import copy
import functools

import anyattn
import pytest
import torch
import transformers
from transformers import AutoConfig

anyattn.compat.transformers.register()

SMALL = {
    "vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
    "initializer_range": 0.15, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 64}
FAMILIES = {
    "llama": GROUPED,
    "gpt2": SMALL | {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0},
    "gemma2": GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 0.2},
    "gpt_oss": GROUPED | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": GROUPED | {"attention_chunk_size": 5, "intermediate_size_mlp": 64,
                              "moe_layers": []},
    "bert": SMALL | {"intermediate_size": 64, "hidden_dropout_prob": 0,
                     "attention_probs_dropout_prob": 0},
    "t5": SMALL | {"d_kv": 16, "d_ff": 64, "num_decoder_layers": 2, "dropout_rate": 0,
                   "decoder_start_token_id": 1},
}  # fmt: skip
LATENT = SMALL | {
    "num_key_value_heads": 4, "intermediate_size": 64, "kv_lora_rank": 16, "q_lora_rank": 16,
    "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16,
}  # fmt: skip
KINDS = {"bert": "AutoModelForMaskedLM", "t5": "AutoModelForSeq2SeqLM"}
DECODERS = [name for name in FAMILIES if name not in KINDS]
TOKENS = torch.randint(2, 99, (3, 13), generator=torch.Generator().manual_seed(0))
LEFT = (torch.arange(13) >= torch.tensor([[0], [4], [9]])).long()
PADDINGS = {
    "none": torch.ones_like(LEFT),
    "left": LEFT,
    "right": LEFT.flip(1),
    "holes": LEFT.flip(1) | (torch.arange(13) > 10),
}


@functools.cache
def pair(family, device):
    """The same random model, with our attention and with eager."""
    kind, models = getattr(transformers, KINDS.get(family, "AutoModelForCausalLM")), []
    for name in ("anyattn", "eager"):
        torch.manual_seed(0)
        config = AutoConfig.for_model(
            family, **copy.deepcopy((FAMILIES | {"deepseek_v3": LATENT})[family])
        )
        models.append(kind.from_config(config, attn_implementation=name).to(device))
    return models


SLOW_OPTIONS = {"key_range_start", "mask", "bias"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_same_text(models, **given):
    ours, eager = (
        model.generate(
            **given, max_new_tokens=8, do_sample=False, disable_compile=True, output_logits=True,
            return_dict_in_generate=True,
        )
        for model in models
    )  # fmt: skip
    assert torch.equal(ours.sequences, eager.sequences)
    torch.testing.assert_close(ours.logits, eager.logits, atol=1e-3, rtol=1e-3)

"""`attn_implementation="anyattn"` gives what "eager" does."""

import copy
import functools
import itertools

import anyattn
import pytest
import torch
import transformers
from anyattn.compat import _masks, _recurrences
from paired_models import (
    FAMILIES,
    GROUPED,
    LATENT,
    LEFT,
    PADDINGS,
    SLOW_OPTIONS,
    SMALL,
    TOKENS,
    assert_same_text,
    pair,
    slow,
)
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoConfig, AutoModelForCausalLM, masking_utils


def assert_same_training(models, kept, **given):
    results = []
    for model in models:
        logits = model(use_cache=False, **given).logits[kept]
        gradients = torch.autograd.grad(logits.logsumexp(-1).mean(), model.parameters())
        results.append([logits, *gradients])
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(torch_backend, family, padding, kernels_run):
    tokens, mask = TOKENS.to(torch_backend.device), PADDINGS[padding].to(torch_backend.device)
    given = {"input_ids": tokens, "attention_mask": mask}
    if family == "t5":
        given |= {"decoder_input_ids": tokens, "decoder_attention_mask": mask}
    assert_same_training(pair(family, torch_backend.device), mask.bool(), **given)
    assert len(kernels_run) == (12 if family == "t5" else 4)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("told", ["positions", "offsets", "ones"])
@pytest.mark.parametrize("cache", ["none", "dynamic", "static"])
def test_packed_documents(torch_backend, family, told, cache):
    ours, eager = pair(family, torch_backend.device)
    tokens = TOKENS[:1].to(torch_backend.device)
    offsets = torch.tensor([0, 9, 13], dtype=torch.int32, device=tokens.device)
    given = {"position_ids": torch.tensor([[*range(9), *range(4)]], device=tokens.device)}
    if told == "offsets":
        given |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    if told == "ones":
        given["attention_mask"] = torch.ones_like(tokens)
    if cache == "static":
        given["past_key_values"] = transformers.StaticCache(ours.config, max_cache_len=20)
    logits = ours(tokens, use_cache=cache != "none", **given).logits
    apart = torch.cat([eager(x).logits for x in tokens.split([9, 4], 1)], 1)
    torch.testing.assert_close(logits, apart, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("case", ["hole", "own mask", "past", "jump"])
def test_positions_that_are_not_documents(case):
    logits = []
    for model in pair("llama", "cpu"):
        given = {"position_ids": torch.tensor([[0, 1, 0, 2, 3]])}
        if case == "hole":
            given["attention_mask"] = torch.tensor([[1, 1, 0, 1, 1]])
        elif case == "own mask":
            given["attention_mask"] = torch.full((1, 1, 5, 5), -torch.inf).triu(1)
        elif case == "past":
            given["past_key_values"] = model(TOKENS[1:2]).past_key_values
        else:
            given["position_ids"] = torch.tensor([[0, 1, 7, 8, 9]])
        logits.append(model(TOKENS[:1, :5], **given).logits)
    torch.testing.assert_close(*logits, atol=2e-4, rtol=1e-3)


def test_one_document_keeps_the_causal_kernel(kernels_run):
    pair("llama", "cpu")[0](TOKENS[:1])
    assert len(kernels_run) == 2
    assert not {"key_range_start", "mask", "bias"} & set.union(*kernels_run)


DOCUMENTS = torch.tensor([[*range(9), *range(4)]])
OFFSETS = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 9, 13]))


@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_a_window_reaches_the_kernel_without_being_evaluated(padding, kernels_run, monkeypatch):
    monkeypatch.delattr(masking_utils, "_non_vmap_expansion_sdpa")
    pair("gemma2", "cpu")[0](TOKENS, PADDINGS[padding])
    assert ["window_left" in x for x in kernels_run] == [True, False]
    assert not SLOW_OPTIONS & set.union(*kernels_run)


@pytest.mark.parametrize("told", ["positions", "offsets"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_documents_are_one_varlen_call(told, use_cache, kernels_run, monkeypatch):
    monkeypatch.delattr(masking_utils, "_non_vmap_expansion_sdpa")
    given = OFFSETS if told == "offsets" else {}
    pair("gemma2", "cpu")[0](TOKENS[:1], position_ids=DOCUMENTS, use_cache=use_cache, **given)
    assert ["cu_seqlens_q" in x for x in kernels_run] == [True, True]
    assert not SLOW_OPTIONS & set.union(*kernels_run)


@pytest.mark.parametrize("rows", [1, 3])
def test_training_on_documents(torch_backend, rows):
    positions = torch.tensor(
        [[0, 1, 2, 3, 4, 5, 6, 0, 1, 5, 6, 7, 0], range(13), *DOCUMENTS.tolist()]
    )
    given = {"input_ids": TOKENS, "position_ids": positions}
    given = {name: x[:rows].to(torch_backend.device) for name, x in given.items()}
    assert_same_training(pair("gemma2", torch_backend.device), ..., **given)


@pytest.mark.parametrize(
    ("rows", "given", "extra", "dynamic"),
    [
        (1, {"use_cache": False}, set(), False),
        slow(1, {}, set(), False),
        slow(1, {"position_ids": DOCUMENTS, "use_cache": False, **OFFSETS}, set(), False),
        slow(3, {"use_cache": False}, set(), True),
        slow(3, {"attention_mask": LEFT}, {"mask"}, True),
        slow(1, {"position_ids": DOCUMENTS, "use_cache": False}, {"key_range_start"}, False),
        slow(3, {"position_ids": DOCUMENTS, "use_cache": False}, {"key_range_start"}, True),
    ],
)
@torch.inference_mode()
def test_a_compiled_model_gets_causal_and_window(rows, given, extra, dynamic, kernels_run):
    with torch.inference_mode(False):  # other tests train these
        ours, eager = pair("gemma2", "cpu")
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    kept = given.get("attention_mask", PADDINGS["none"])[:rows].bool()
    logits = [x(TOKENS[:rows], **given).logits[kept] for x in (compiled, eager)]
    torch.testing.assert_close(*logits, atol=2e-4, rtol=1e-3)
    assert ["window_left" in x for x in kernels_run] == [True, False]
    assert all("causal" in x and x & SLOW_OPTIONS == extra for x in kernels_run)


@pytest.mark.parametrize("family", ["qwen2_5_vl_vision", "pixtral"])
def test_a_tower_makes_one_varlen_call_a_layer(family, kernels_run):
    if family == "pixtral":
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        given = {"pixel_values": torch.randn(2, 3, 8, 8), "image_sizes": [(8, 8), (4, 6)]}
    else:
        sizes = {"hidden_size": 32, "depth": 2, "num_heads": 2, "window_size": 8,
                 "fullatt_block_indexes": [1], "out_hidden_size": 8}  # fmt: skip
        grid = torch.tensor([[1, 8, 6], [1, 4, 4]])
        given = {"hidden_states": torch.randn(64, 24), "grid_thw": grid}
    config = AutoConfig.for_model(
        family, patch_size=2, intermediate_size=32, initializer_range=0.3, **sizes
    )
    model = transformers.AutoModel.from_config(config, attn_implementation="anyattn")
    ours = model(**given).last_hidden_state
    assert ["cu_seqlens_q" in x for x in kernels_run] == [True, True]
    model.set_attn_implementation("eager")
    torch.testing.assert_close(ours, model(**given).last_hidden_state, atol=2e-4, rtol=1e-3)


def test_offsets_for_a_batch_are_taken_only_from_a_tower():
    from transformers.models.minicpmv4_6 import modeling_minicpmv4_6 as minicpm

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = minicpm.MiniCPMV4_6VisionConfig(num_hidden_layers=1, insert_layer_id=0, **sizes)
    tower = minicpm.MiniCPMV4_6VisionModel._from_config(config, attn_implementation="anyattn")
    layer, x, offsets = tower.encoder.layers[0].self_attn, torch.randn(2, 13, 32), [0, 9, 13]
    ours, _ = layer(x, torch.tensor(offsets), None)
    tower.set_attn_implementation("eager")
    torch.testing.assert_close(ours, layer(x, torch.tensor(offsets), None)[0])
    with pytest.raises(ValueError, match="needs a batch of 1, not 3"):
        pair("llama", "cpu")[0](TOKENS, **OFFSETS)


def test_bfloat16_is_as_close_as_eager(torch_backend):
    ours, eager = pair("llama", torch_backend.device)
    tokens, mask = TOKENS.to(torch_backend.device), LEFT.to(torch_backend.device)
    exact = eager(tokens, mask).logits
    with torch.autocast(torch_backend.device, torch.bfloat16):
        errors = [(x(tokens, mask).logits - exact)[mask.bool()].norm() for x in (ours, eager)]
    assert errors[0] < 1.5 * errors[1]


def test_compiled_whole(torch_backend):
    ours, eager = pair("llama", torch_backend.device)
    tokens, mask = TOKENS.to(torch_backend.device), LEFT.to(torch_backend.device)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    logits = [x(tokens, mask, use_cache=False).logits[mask.bool()] for x in (compiled, eager)]
    torch.testing.assert_close(*logits, atol=2e-4, rtol=1e-3)


WINDOW = masking_utils.sliding_window_causal_mask_function(3)
BOTH_WAYS = masking_utils.sliding_window_bidirectional_mask_function(3)
CHUNKS = masking_utils.chunked_causal_mask_function(3, torch.zeros(3, dtype=torch.long))
LENGTHS = {"kv_starts", "kv_lengths", "q_offset"}


def unrecognised(function):
    return lambda *indices: function(*indices)


@pytest.mark.parametrize(
    ("function", "padding", "options"),
    [
        (masking_utils.causal_mask_function, "none", {"causal"}),
        (masking_utils.causal_mask_function, "left", {"causal", *LENGTHS}),
        (masking_utils.causal_mask_function, "right", {"causal", *LENGTHS}),
        (masking_utils.causal_mask_function, "holes", {"causal", "mask"}),
        (masking_utils.bidirectional_mask_function, "right", {"kv_starts", "kv_lengths"}),
        (WINDOW, "none", {"causal", "window"}),
        (WINDOW, "left", {"causal", "window", *LENGTHS}),
        (WINDOW, "holes", {"causal", "window", "mask"}),
        (BOTH_WAYS, "right", {"window", *LENGTHS}),
        (CHUNKS, "left", {"key_range"}),
        (unrecognised(masking_utils.causal_mask_function), "left", {"causal", *LENGTHS}),
        (unrecognised(WINDOW), "left", {"key_range"}),
        (unrecognised(masking_utils.causal_mask_function), "holes", {"mask"}),
    ],
)
def test_a_mask_takes_the_least_memory_that_will_do(function, padding, options, monkeypatch):
    monkeypatch.setattr(_masks, "_MOST_AT_ONCE", 200)
    given = {"mask_function": function, "attention_mask": PADDINGS[padding].bool()}
    mask = _masks.make_mask(3, 13, 13, local_size=3, **given).detach().to("cpu", copy=True)
    assert _masks.options_of(mask).keys() == options
    assert mask.pattern.numel() <= 3 * 13 * 2 or options == {"mask"}
    wanted = masking_utils.eager_mask(3, 13, 13, **given)
    with pytest.warns(UserWarning, match="reads its mask"):
        mask[1, :, 2] = wanted[1, :, 2] = 5
    assert torch.equal(_masks.options_of(mask)["bias"], wanted)


@pytest.mark.parametrize(
    "function",
    [masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function, WINDOW,
     BOTH_WAYS],
)  # fmt: skip
@pytest.mark.parametrize("readable", [True, False])
def test_a_recognised_mask_is_the_one_that_was_meant(function, readable, monkeypatch):
    monkeypatch.setattr(_masks, "cannot_read", lambda device: not readable)
    q, k, v = torch.randn(3, 3, 16, 1, 8, generator=torch.Generator().manual_seed(0))
    paddings = [None, LEFT * torch.tensor([[1], [0], [1]]), *PADDINGS.values()]
    # Queries, keys and their offsets, as dynamic, sliding and static caches give them.
    steps = [(13, 13, 0, 0), (4, 13, 9, 0), (1, 13, 12, 0), (1, 3, 12, 10), (3, 5, 10, 8),
             (2, 2, 0, 0), (13, 16, 0, 0), (1, 16, torch.tensor(12), 0),
             (4, 16, torch.tensor(9), 0)]  # fmt: skip
    for padding, step in itertools.product(paddings, steps):
        given = {"mask_function": function, "local_size": 3}
        given["attention_mask"] = None if padding is None else padding.bool()
        options = _masks.options_of(_masks.make_mask(3, *step, **given))
        seen = masking_utils.sdpa_mask(3, *step, allow_is_causal_skip=False, **given)
        arrays = q[:, : step[0]], k[:, : step[1]], v[:, : step[1]]
        torch.testing.assert_close(
            anyattn.attention(*arrays, **options), anyattn.attention(*arrays, mask=seen)
        )


def test_a_finished_mask_enters_a_compiled_graph(torch_backend):
    tokens, padding = TOKENS.to(torch_backend.device), LEFT.to(torch_backend.device)
    ours, eager = pair("llama", torch_backend.device)
    ours, graphs = copy.deepcopy(ours), CompileCounterWithBackend("aot_eager")
    compiled, prefill = torch.compile(ours.forward, fullgraph=True, backend=graphs), ours.forward

    @functools.wraps(prefill)
    def forward(input_ids, **given):
        return (compiled if input_ids.shape[1] == 1 else prefill)(input_ids, **given)

    ours.forward = forward
    given = {"input_ids": tokens, "attention_mask": padding, "cache_implementation": "static"}
    assert_same_text([ours, eager], **given)
    assert graphs.frame_count == 1


@pytest.mark.parametrize("how", ["built", "set", "compiled"])
@torch.no_grad()
def test_a_recurrence_that_carries_padding_on_to_the_tokens(how, monkeypatch):
    monkeypatch.setattr(_recurrences, "ATTENTION_LAYERS", set())
    blocks = {"block_types": ["attention", "recurrent"], "w_init_variance_scale": 2.0}
    config = AutoConfig.for_model("recurrent_gemma", **GROUPED, **blocks)
    eager, ours = (
        AutoModelForCausalLM.from_config(copy.deepcopy(config), attn_implementation=name)
        for name in ("eager", "eager" if how == "set" else "anyattn")
    )
    for weight in eager.parameters():
        weight.normal_(0, 0.2)
    ours.load_state_dict(eager.state_dict())
    if how == "set":
        ours.set_attn_implementation("anyattn")
    if how == "compiled":
        ours = torch.compile(ours, backend="aot_eager", fullgraph=True)
    logits = [x(TOKENS, attention_mask=LEFT, use_cache=False).logits for x in (ours, eager)]
    torch.testing.assert_close(*logits, atol=2e-4, rtol=1e-3)


def test_a_recurrence_that_reads_the_mask_costs_attention_nothing(monkeypatch):
    monkeypatch.setattr(_recurrences, "ATTENTION_LAYERS", set())
    config = AutoConfig.for_model("lfm2", **GROUPED, layer_types=["full_attention", "conv"])
    AutoModelForCausalLM.from_config(config, attn_implementation="anyattn")
    assert not _recurrences.ATTENTION_LAYERS


def test_a_layer_that_does_not_say_that_it_is_causal():
    ours, eager = map(copy.deepcopy, pair("llama", "cpu"))
    for layer in ours.model.layers:
        layer.self_attn.is_causal = False
    torch.testing.assert_close(ours(TOKENS).logits, eager(TOKENS).logits, atol=2e-4, rtol=1e-3)


def test_refusals():
    with pytest.raises(anyattn.UnsupportedError, match="output_attentions"):
        pair("llama", "cpu")[0](TOKENS, output_attentions=True)


@pytest.mark.parametrize(
    "family", ["bloom", "deberta", "wavlm", "swinv2", "xlnet", "sam", "git", "resnet"]
)
def test_a_model_that_would_not_call_us_is_refused_when_built(family):
    config = AutoConfig.for_model(family)
    with torch.device("meta"), pytest.raises(anyattn.UnsupportedError, match="its own attention"):
        transformers.AutoModel.from_config(config, attn_implementation="anyattn")


# The sparse families whose default configuration has no indexer, or does not shrink.
INDEXED = {
    "minimax_m3_vl_text": GROUPED | {
        "layer_types": ["minimax_m3_sparse"] * 2, "num_local_experts": 4, "index_block_size": 3,
        "index_topk_blocks": 2, "index_n_heads": 2, "index_head_dim": 16,
    },
    "qwen4_exp_text": GROUPED | {
        "layer_types": ["indexed_attention"] * 2, "num_experts": 2, "num_experts_per_tok": 2,
        "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 4,
        "indexer_compress_ratio": 2,
    },
    "dots3_note_text": LATENT | {
        "layer_types": ["indexed_attention"] * 2, "mlp_layer_types": ["dense"] * 2, "index_topk": 5,
        "index_head_dim": 16, "index_n_heads": 2,
    },
}  # fmt: skip


@pytest.mark.parametrize(("padding", "cache"), [("none", "dynamic"), ("left", "static")])
@pytest.mark.parametrize("family", INDEXED)
def test_an_indexers_lists(family, padding, cache, kernels_run):
    logits = []
    for name in ("anyattn", "eager"):
        torch.manual_seed(0)
        config = AutoConfig.for_model(family, **copy.deepcopy(INDEXED[family]))
        model = AutoModelForCausalLM.from_config(config, attn_implementation=name).eval()
        out = model.generate(
            TOKENS, attention_mask=PADDINGS[padding], max_new_tokens=4, do_sample=False,
            cache_implementation=cache, output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        logits.append(out.logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    assert len(kernels_run) == 8
    assert all("indices" in call and "bias" not in call for call in kernels_run)


def test_a_refused_model_is_left_as_it_was(tmp_path):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("bloom", **SMALL))
    with pytest.raises(anyattn.UnsupportedError, match="BloomForCausalLM has its own attention"):
        model.set_attn_implementation("anyattn")
    assert model.config._attn_implementation == "eager"
    model.save_pretrained(tmp_path)
    with pytest.raises(anyattn.UnsupportedError, match="BloomForCausalLM has its own attention"):
        AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="anyattn")


def test_a_part_may_keep_its_own_attention(kernels_run):
    def build(name):
        torch.manual_seed(0)
        parts = (AutoConfig.for_model(x, **FAMILIES["bert"]) for x in ("megatron-bert", "bert"))
        config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts)
        return transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation=name)

    ours, eager = build("anyattn"), build("eager")
    logits = [x(TOKENS, LEFT, decoder_input_ids=TOKENS).logits for x in (ours, eager)]
    torch.testing.assert_close(*logits, atol=2e-4, rtol=1e-3)
    assert len(kernels_run) == 4
    with pytest.raises(anyattn.UnsupportedError, match="passes that name to no layer"):
        build({"encoder": "anyattn", "decoder": "eager"})
    eager.set_attn_implementation("anyattn")
    eager(TOKENS, LEFT, decoder_input_ids=TOKENS)
    assert len(kernels_run) == 8


def test_transformers_4_is_refused_when_a_model_is_built(monkeypatch):
    config = AutoConfig.for_model("llama", **GROUPED)
    monkeypatch.setattr("anyattn.compat._models.transformers.__version__", "4.57.6")
    with pytest.raises(anyattn.UnsupportedError, match=r"needs transformers 5, and this is 4\.57"):
        AutoModelForCausalLM.from_config(config, attn_implementation="anyattn")


def pretrained(kind, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return tokenizer, [
        kind.from_pretrained(name, attn_implementation=x, dtype=torch.float32)
        for x in ("anyattn", "eager")
    ]


PROMPTS = ["The capital of France is", "Once upon a time, in a land far away, there lived a"]


@pytest.mark.slow
@torch.no_grad()
def test_a_pretrained_language_model():
    tokenizer, models = pretrained(AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct")
    given = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
    assert_same_text(models, **given)
    assert_same_text(models, **given, cache_implementation="static")


@pytest.mark.slow
@torch.no_grad()
def test_pretrained_bert():
    tokenizer, models = pretrained(
        transformers.AutoModelForMaskedLM, "google-bert/bert-base-uncased"
    )
    given = tokenizer([f"{x} [MASK]." for x in PROMPTS], padding=True, return_tensors="pt")
    logits = [model(**given).logits for model in models]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)
    assert tokenizer.decode(logits[0][0, 6].argmax()) == "paris"

"""A tiny random model of any transformers family, and inputs that it takes.

No family is named here. Its default configuration is shrunk by what the fields are called, in a few
ways, until one of them runs under "eager".
"""

import copy
import inspect
import re
from collections import Counter

import torch
import transformers
from transformers.models.auto import modeling_auto

HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT")
TABLES = [getattr(modeling_auto, f"MODEL_FOR_{x}_MAPPING_NAMES") for x in HEADS]
TABLES.append(modeling_auto.MODEL_MAPPING_NAMES)
FAMILIES = sorted({family for table in TABLES for family in table})
TOKENS, VOCABULARY, MOST_WEIGHTS = 12, 128, 30_000_000

WIDTH = r"hidden_size|d_model|n_embd|embed_dim|dim|hidden_dim|emb_dim"
HEAD_COUNT = r"(?!mamba)(\w+_)?(attention_heads|n_heads?|num_heads)"
LAYER_COUNT = r"(?!.*(shared|dense|nextn|mtp))(\w*(num|n)_\w*layers?|(en|de)coder_layers|depth)"
SIZE = r"size|dim|width|d_model|embd|channels|sample_groups"
NO_WIDTH = r"head_dim|image|patch|position|window|max_|cache"
# A field that matches is capped at this. The first match counts.
CAPS = {
    r"\w*vocab_size\w*": VOCABULARY,
    r"\w*(intermediate|ffn|mlp|inner|d_ff|feedforward|_ff_)\w*": 32,
    r"\w*(experts_per_tok\w*|moe_k|moe_top_?k|top_k_experts)|top_k": 2,
    r"\w*(n_group|topk_group|n_groups|expert_groups?|shared_experts?)": 1,
    r"\w*(_experts|expert_num)": 4,
    r"num_query_tokens|latent_query_num": 2,
    r"\w*lora_rank|\w*chunk_size(?<!attention_chunk_size)": 16,
    r"sliding_window\w*|attention_chunk_size|local_attention": 6,
    r"index_topk": 8,
    r"index_(kpool|group_size|block_size)|[HL]_cycles|num_loops": 2,
    r"\w*hash_group_vocab|codebook_size|num_embeddings": VOCABULARY,
    r"\w*(d_state|state_size)": 8,
    r"max_position_embeddings": 2048,
}
# What a default configuration may leave as None, though its model needs it.
NEEDED = {
    "vocab_size": VOCABULARY, "pad_token_id": 0, "vocabulary_map": {"<image>": 99},
    "image_token_index": 99, "video_token_index": 98,
    "num_key_value_heads": 2, "attn_layer_indices": [1], "prediction_length": 4,
    "num_experts": 4, "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2,
    "top_k_experts": 2, "moe_intermediate_size": 32, "default_language": "en_XX",
    "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 64, "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}  # fmt: skip
# How the widths shrink, whether layers are dropped, and whether gaps are filled.
WAYS = [
    ("heads", True, False),
    ("heads", True, True),
    ("all", True, True),
    ("heads", False, False),
    (None, True, False),
]


class TooLargeError(Exception):
    pass


def class_of(family):
    name = next(table[family] for table in TABLES if family in table)
    return getattr(transformers, name if isinstance(name, str) else name[0])


def default_config(family):
    kind = class_of(family).config_class
    return (kind or transformers.CONFIG_MAPPING[family])()


def _fields(config):
    return {k: v for k, v in vars(config).items() if not k.startswith(("_", "ignore_keys"))}


def _first(config, pattern):
    found = (v for k, v in _fields(config).items() if re.fullmatch(pattern, k) and type(v) is int)
    return next(found, None)


def _parts(config):
    yield config
    for part in _fields(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            yield from _parts(part)


def _kept_layers(config, layers):
    """One layer of each kind, and at least two."""
    lists = [
        v for v in _fields(config).values() if isinstance(v, (list, tuple)) and len(v) == layers
    ]
    kept = set()
    for values in lists:
        kinds = {str(value): i for i, value in reversed(list(enumerate(values)))}
        kept.update(kinds.values() if len(kinds) <= 4 else ())
    return sorted(kept if len(kept) > 1 else range(min(2, layers)))


def shrunk(config, narrow, shallow, fills, widths=None):
    """Narrowing "heads" leaves two, of their old size. Narrowing "all" makes every width small."""
    if config.model_type == "timm_backbone":  # which would need timm
        stages = {"hidden_sizes": [32] * 4, "depths": [1] * 4, "out_indices": [2, 3, 4]}
        return transformers.ResNetConfig(embedding_size=32, **stages)
    if widths is None:
        widths = {}
        for part in _parts(config):
            width, heads = _first(part, WIDTH), _first(part, HEAD_COUNT)
            if narrow and width and heads:
                small = 2 * (width // heads) if narrow == "heads" else 64
                widths.setdefault(width, small // 16 * 16 if width % heads else small)
    layers = getattr(config, "num_hidden_layers", None) or _first(config, LAYER_COUNT)
    kept = _kept_layers(config, layers) if shallow and type(layers) is int else None
    heads, fields = _first(config, HEAD_COUNT), {}
    patch = getattr(config, "patch_size", None)
    for name, value in _fields(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            value = shrunk(value, narrow, shallow, fills, widths)
        elif isinstance(value, (list, tuple)) and kept and len(value) == layers > 4:
            value = [value[i] for i in kept]
        elif name in ("depths", "depth") and isinstance(value, (list, tuple)):
            value = [min(x, 2) for x in value]
        elif re.search(r"token_(id|index)", name) and isinstance(value, list):
            value = [min(x, VOCABULARY - 1) if type(x) is int else x for x in value]
        elif name == "image_size" and not fills and type(value) is type(patch) is int:
            value = min(value, 16 * patch)
        elif name == "image_size" and patch is None and isinstance(value, (list, tuple)):
            value = [min(x, 128) for x in value]
        elif narrow == "all" and re.search(SIZE, name) and _are_widths(name, value):
            value = [min(x, 64) for x in value]
        elif name in ("num_frames", "frames_per_clip"):
            value = min(value, 4)
        elif type(value) is int:
            value = _shrunk_number(name, value, narrow and heads, kept, layers, widths)
            if (
                narrow == "all"
                and re.search(SIZE, name)
                and not re.search(NO_WIDTH, name)
                and value > VOCABULARY
            ):
                value = 64
        elif value is None and fills:
            value = NEEDED.get(name)
        fields[name] = copy.deepcopy(value)
    if type(fields.get("mamba_d_head")) is int and not fields.get("mamba_d_ssm"):
        inner = fields["mamba_expand"] * fields["hidden_size"]
        fields["mamba_n_heads"] = inner // fields["mamba_d_head"]
    if hasattr(config, "_out_indices"):  # a backbone's stages, which may now be fewer
        last = len(kept) if kept and len(config.stage_names) == layers + 1 else None
        fields["out_indices"] = sorted({min(x, last or x) for x in config._out_indices})
    return _filled(type(config)(**fields)) if fills else type(config)(**fields)


def _are_widths(name, value):
    is_list = isinstance(value, (list, tuple)) and all(type(x) is int for x in value)
    return is_list and not re.search(NO_WIDTH, name)


def _filled(config):
    width, heads = _first(config, WIDTH), _first(config, HEAD_COUNT)
    if width and heads:
        if _fields(config).get("head_dim", 0) is None:
            config.head_dim = width // heads
        rope = getattr(config, "rope_parameters", None) or {}
        if "rope_type" in rope:
            size = getattr(config, "head_dim", width // heads)
            pairs = int(size * rope.get("partial_rotary_factor", 1)) // 2
            rope["mrope_section"] = [pairs - pairs // 3 * 2, pairs // 3, pairs // 3]
    if _fields(config).get("layer_types", 0) is None:
        config.layer_types = ["full_attention"] * config.num_hidden_layers
    if set(_fields(config).get("layer_types") or ()) in ({"mamba"}, {"linear_attention"}):
        config.layer_types[-1] = "full_attention"
    return config


def _shrunk_number(name, value, heads, kept, layers, widths):
    if re.search(r"token_(id|index)|(?<!per)_token$", name):
        return value if value < VOCABULARY else 100 + value % 28
    if re.fullmatch(LAYER_COUNT, name):
        return value if not kept else len(kept) if value == layers else min(value, 2)
    if re.search(r"first_k_dense|num_dense_layers", name):
        return min(value, 1)
    if kept and "shared_layers" in name:
        return 0
    if heads and re.search(r"key_value_heads|kv_heads|query_groups", name):
        return 1 if value < heads and "linear" not in name else 2
    if heads and (re.fullmatch(HEAD_COUNT, name) or re.search(r"(key|value)_heads", name)):
        return min(value, 2)
    for pattern, cap in CAPS.items():
        if re.fullmatch(pattern, name) and not re.search("ratio|mult|factor|layer$", name):
            return min(value, cap)
    if re.search(SIZE, name) and not re.search(NO_WIDTH, name):
        return widths.get(value, value)
    return value


def build(family, config, implementation):
    """The weights are drawn anew: a family's own may be so small, or zero, as to hide attention."""
    count = Counter()

    def tally(module, name, weight):
        count["weights"] += weight.numel()
        if count["weights"] > MOST_WEIGHTS:
            raise TooLargeError(f"over {MOST_WEIGHTS:,} weights, at {type(module).__name__}")

    torch.manual_seed(0)
    with torch.nn.modules.module.register_module_parameter_registration_hook(tally):
        model = class_of(family)._from_config(
            copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32
        )
    with torch.no_grad():
        for weight in filter(torch.is_floating_point, model.parameters()):
            if weight.dim() > 1 and weight.numel():
                weight.normal_(0, (weight.numel() / len(weight)) ** -0.5)
            else:
                weight.add_(torch.randn_like(weight) * weight.where(weight != 0, 1), alpha=0.1)
    return model.eval()


def candidate_inputs(model):
    """Yield likely arguments for a batch of two, the simplest first."""
    takes, generator = inspect.signature(model.forward).parameters, torch.Generator().manual_seed(0)

    def setting(pattern, default):
        parts = sorted(_parts(model.config), key=lambda x: "text" in x.model_type)
        values = (v for x in parts for k, v in _fields(x).items() if re.fullmatch(pattern, k) and v)
        return next(values, default)

    def normal(*shape):
        return torch.randn(2, *shape, generator=generator)

    tokens = torch.randint(4, 20, (2, TOKENS), generator=generator)
    last = getattr(model.config.get_text_config(), "eos_token_id", None)
    if not model.can_generate():  # CLIP and its like pool this token, so it must not be padding
        tokens[:, -1] = last if type(last) is int and last > 20 else 20
    text = {name: tokens for name in ("input_ids", "qformer_input_ids") if name in takes}
    if "qformer_input_ids" in takes or hasattr(model, "qformer"):  # places for the image
        tokens[:, 4:6] = 99
    if "bbox" in takes:
        text["bbox"] = tokens[..., None] * torch.arange(1, 5)
    decoder = {"decoder_input_ids": tokens.flip(0)} if "decoder_input_ids" in takes else {}
    if text:
        yield text | decoder
    size, channels = setting("image_size", 64), setting("num_channels", 3)
    size = (size, size) if isinstance(size, int) else tuple(size)
    bins = setting(
        "num_mel_bins|input_feat_per_channel|feature_projection_input_dim|feature_size", 80
    )
    frames = 2 * setting("max_source_positions", 32)
    grid = next((name for name in takes if name.endswith("grid_thw")), None)
    if grid and not text:  # the patches of two images, packed
        side = setting("patch_size", 14)
        flat = normal(16, channels * setting("temporal_patch_size", 1) * side * side).flatten(0, 1)
        for patches in (flat, flat.view(32, -1, side, side), flat.view(1, 32, -1, side, side)):
            yield {next(iter(takes)): patches, grid: torch.tensor([[1, 4, 6], [1, 2, 4]])}
    shapes = {
        "pixel_values": [(channels, *size), (setting("num_frames", 2), channels, *size)],
        "pixel_values_videos": [(setting("num_frames|frames_per_clip", 2), channels, *size)],
        "input_values": [(2400,), (1, 2400), (setting("max_length", 64), bins)],
        "input_features": [(bins, frames), (64, bins), (64, setting("input_dim", 4 * bins))],
        "past_values": [(setting("context_length", 64), 1), (64,)],
        "inputs_embeds": [(TOKENS, setting(WIDTH, 64))],
    }
    for name in filter(takes.__contains__, shapes):
        for shape in shapes[name]:
            given = {name: normal(*shape)}
            if "input_features_mask" in takes and name == "input_features":
                given["input_features_mask"] = torch.ones(
                    2, shape[shape[0] == bins], dtype=torch.long
                )
            yield from [given | text | decoder, given | decoder] if text else [given | decoder]

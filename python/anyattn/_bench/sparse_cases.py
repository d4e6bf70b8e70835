"""The calls of the models that select their keys."""

from __future__ import annotations

from dataclasses import replace

from .selections import Selection

# DeepSeek and GLM: tokens for each query, on a latent cache.
_TOP_K = Selection("top-k prefill h128", 2048, 32768, 128, 1, 576, 2048, latent=512)
SPARSE = [
    replace(_TOP_K, peer="FlashMLA"),
    replace(_TOP_K, name="top-k prefill h64", heads=64, peer="FlashMLA"),
    replace(_TOP_K, name="top-k decode h128", queries=128, peer="FlashMLA"),
    replace(_TOP_K, name="top-k decode h128 paged", batch=128, queries=1, page_size=64),
    replace(
        _TOP_K, name="top-k backward h64", queries=8192, keys=8192, heads=64, passes="backward"
    ),
]

# Blocks of keys for each query, under grouped heads.
_QWEN = Selection(
    "selected qwen", 32768, 32768, 24, 2, 256, 512, (1, 4), causal=True, peer="anyattn dense"
)
SELECTED = [
    _QWEN,
    replace(_QWEN, name="selected qwen 128k", queries=131072, keys=131072, peer=None),
    Selection(
        "selected minimax", 65536, 65536, 64, 4, 128, 16, (1, 128), shares_a_list=False,
        causal=True, peer="anyattn dense",
    ),
]  # fmt: skip
SELECTED_DECODING = [
    replace(_QWEN, name="selected qwen decode", batch=64, queries=1, keys=65536, page_size=64)
]

# Video: each head's block of queries sees one block of keys in eight.
BLOCKS = [
    Selection(
        f"blocks of {size}", 32768, 32768, 12, 12, 128, 32768 // size // 8, (size, size),
        shares_a_list=False, peer="Flex",
    )
    for size in (128, 64)
]  # fmt: skip

"""The suites, and the cases of the plain ones."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from . import model_cases, serving_cases, sparse_cases
from .dense import Case
from .layers import Layer
from .selections import Selection
from .workload import Passes, Workload

Kind = TypeVar("Kind", Case, Layer, Selection)


def _packed(lengths: list[int], heads: int, kv_heads: int) -> Case:
    return Case(1, sum(lengths), heads, 128, True, kv_heads, packed=tuple(lengths))


def _each(cases: Sequence[Kind], **changes: Any) -> list[Kind]:
    return [replace(case, **changes) for case in cases]


_GPU_GRID = [
    *(
        Case(16384 // length, length, 2048 // dim, dim, causal)
        for dim in (64, 128, 256)
        for causal in (False, True)
        for length in (1024, 4096, 16384)
    ),
    Case(2, 8192, 32, 128, causal=True, kv_heads=8),
    Case(64, 256, 16, 64),
    Case(4, 4096, 16, 72),
    Case(4, 4096, 16, 96, causal=True),
    Case(4, 4096, 32, 32),
]
# Models' shapes are seldom the grid's.
_OFF_GRID = [
    Case(5, 3000, 28, 128, causal=True, kv_heads=4),
    Case(8, 2048, 32, 128, causal=True, kv_heads=8),
    Case(11, 1500, 20, 64),
    Case(8, 2100, 20, 128),
    Case(4, 4100, 32, 80, causal=True),
    Case(24, 729, 16, 80),
]
_CPU_GRID = [
    *(
        Case(4096 // length, length, 512 // dim, dim, causal)
        for dim in (64, 128)
        for causal in (False, True)
        for length in (256, 1024, 4096)
    ),
    Case(1, 2048, 2, 256),
    Case(1, 2048, 16, 32),
    Case(2, 1000, 6, 72),
    Case(1, 2048, 16, 128, causal=True, kv_heads=4),
    Case(4, 4096, 16, 128, queries=1),
]

_SCORES = [
    *(Case(4, 4096, 16, 128, scores=x) for x in ("bias", "dropout", "softcap", "alibi")),
    Case(4, 4096, 16, 128, causal=True, scores="documents"),
    Case(4, 8192, 16, 128, scores="blocks"),
]

_PLAIN_TRIANGLES = [
    *(Case(n, n, 4, 32, triangle="triangle") for n in (256, 384, 768, 1024, 2048, 3000)),
    *(Case(n, n, 4, dim, triangle="triangle") for n, dim in ((768, 16), (768, 64), (2000, 128))),
    Case(32, 3072, 4, 32, triangle="triangle"),
]
_LARGE_SCORE_TRIANGLES = [
    Case(n, n, 4, 32, triangle="bias + 100, 90% kept") for n in (768, 1024, 2048, 3000)
]
_MODEL_TRIANGLES = [
    Case(768, 768, 4, 32, triangle="half padding"),
    Case(768, 768, 4, 32, triangle="a model's views"),
    Case(32, 3072, 4, 32, triangle="a model's views"),
]

_PASSES_OF_A_MODEL: tuple[Passes, ...] = ("forward", "both")
_FLOAT32_AND_WIDE = [Case(4, 4096, 16, 64, dtype="float32"), Case(2, 4096, 8, 512)]

_DECODING = [
    Case(batch, length, 32, 128, kv_heads=8, queries=1)
    for batch, length in ((1, 1024), (1, 8192), (1, 131072), (16, 4096), (64, 8192), (256, 1024))
]
_PREFILL = Case(2, 8192, 32, 128, causal=True, kv_heads=8)
_PAGED_PREFILL = [
    *(replace(_PREFILL, page_size=size) for size in (128, 64, 16, 8, 4)),
    replace(_PREFILL, page_size=16, float8="cache"),
]
_FLOAT8 = [
    Case(16384 // length, length, 2048 // dim, dim, causal)
    for dim, length in ((128, 16384), (128, 4096), (64, 16384), (256, 16384))
    for causal in (False, True)
]

_ONE_KEY_HEAD = Case(2, 8192, 16, 128, causal=True, kv_heads=1)
_GPU_BACKWARD = _each([*_GPU_GRID, _ONE_KEY_HEAD], passes="backward")
_CPU_TRAINING = _each([case for case in _CPU_GRID if case.queries is None], passes="both")
_LENGTHS = [8192, 4096, 3000, 2048, 1500, 1024, 1000, 700, *[512] * 8, *[200] * 16, *[61] * 32]

# Each suite's cases on each device.
SUITES: dict[str, dict[str, Sequence[Workload]]] = {
    "forward": {"cuda": _GPU_GRID, "cpu": _CPU_GRID},
    "backward": {"cuda": _GPU_BACKWARD},
    "off-grid": {"cuda": _OFF_GRID},
    "off-grid-backward": {"cuda": _each(_OFF_GRID, passes="backward")},
    "deterministic": {
        "cuda": _each([c for c in _GPU_BACKWARD if c.length in (4096, 8192)], deterministic=True)
    },
    "scores": {"cuda": _SCORES},
    "scores-backward": {
        "cuda": _each([*_SCORES, Case(4, 4096, 16, 128, scores="bias gradient")], passes="backward")
    },
    "triangle": {"cuda": [*_PLAIN_TRIANGLES, *_LARGE_SCORE_TRIANGLES, *_MODEL_TRIANGLES]},
    "triangle-backward": {"cuda": _each([*_PLAIN_TRIANGLES, *_MODEL_TRIANGLES], passes="backward")},
    "triangle-training": {"cuda": _each([*_PLAIN_TRIANGLES, *_MODEL_TRIANGLES], passes="both")},
    "triangle-memory": {"cuda": [*_PLAIN_TRIANGLES, *_each(_PLAIN_TRIANGLES, passes="both")]},
    "float32-and-wide": {"cuda": _FLOAT32_AND_WIDE},
    "float32-and-wide-backward": {"cuda": _each(_FLOAT32_AND_WIDE, passes="backward")},
    "triangle-float32": {
        "cuda": [
            Case(768, 768, 4, 32, passes=passes, dtype="float32", triangle="triangle")
            for passes in _PASSES_OF_A_MODEL
        ]
    },
    "decoding": {"cuda": _DECODING},
    "decoding-pages": {"cuda": _each(_DECODING, page_size=16)},
    "decoding-latent": {"cuda": [Case(64, 8192, 16, 576, kv_heads=1, queries=1, latent=512)]},
    "decoding-float8": {"cuda": _each(_DECODING, float8="cache")},
    "float8": {"cuda": _each(_FLOAT8, float8="q, k and v")},
    "paged-prefill": {"cuda": _PAGED_PREFILL},
    "serve": {"cuda": serving_cases.SERVE},
    "serve-queries": {"cuda": serving_cases.QUERIES},
    "serve-pages": {"cuda": serving_cases.PAGES},
    "serve-mix": {"cuda": serving_cases.MIX},
    "serve-random": {"cuda": serving_cases.RANDOM},
    "serve-invariant": {"cuda": serving_cases.INVARIANT},
    "serve-cases": {"cuda": serving_cases.COMPARISONS},
    "latent": {"cuda": serving_cases.LATENT},
    "sparse": {"cuda": sparse_cases.SPARSE},
    "selected": {"cuda": [*sparse_cases.SELECTED, *sparse_cases.SELECTED_DECODING]},
    "selected-backward": {"cuda": _each(sparse_cases.SELECTED, passes="backward")},
    "blocks": {"cuda": sparse_cases.BLOCKS},
    "blocks-backward": {"cuda": _each(sparse_cases.BLOCKS, passes="backward")},
    "train": {"cuda": model_cases.TRAIN},
    "train-backward": {"cuda": _each(model_cases.TRAIN, passes="backward")},
    "short": {"cuda": model_cases.SHORT},
    "short-backward": {"cuda": _each(model_cases.SHORT, passes="backward")},
    "jvp": {"cuda": model_cases.JVP},
    "tf32": {"cuda": model_cases.TF32},
    "masks": {"cuda": model_cases.MASKS},
    "masks-backward": {"cuda": _each(model_cases.MASKS, passes="backward")},
    "trained": {"cuda": model_cases.TRAINED},
    "trained-backward": {"cuda": _each(model_cases.TRAINED, passes="backward")},
    "training": {"cpu": _CPU_TRAINING},
    "training-bfloat16": {"cpu": _each(_CPU_TRAINING, dtype="bfloat16")},
    "packed": {"cuda": [_packed(_LENGTHS, 32, 8)]},
    "window": {
        "cuda": [
            Case(1, 16384, 2048 // dim, dim, causal=True, window=1024) for dim in (64, 128, 256)
        ],
        "cpu": [Case(1, 16384, 2, 64, causal=True, window=1024)],
    },
    "backward-memory": {
        "cuda": [
            Case(1, length, 16, 128, True, kv_heads, passes="backward")
            for kv_heads in (16, 1)
            for length in (4000, 40000)
        ]
    },
    "memory": {
        "cuda": [Case(1, 65536, 16, 128, causal=True)],
        "cpu": [Case(1, 65536, 1, 64, causal=True)],
    },
}


def measures_memory(suite: str) -> bool:
    return suite.endswith("memory")

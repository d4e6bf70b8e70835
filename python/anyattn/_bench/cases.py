"""The workloads."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal

Passes = Literal["forward", "backward", "both"]
Scores = Literal["bias", "bias gradient", "dropout", "softcap", "alibi", "documents", "blocks"]
# The batch is the rows of a triangle attention. Its arrays are dense, its bias is of q's type
# and its mask keeps everything, but for what these say.
Triangle = Literal["triangle", "bias + 100, 90% kept", "half padding", "a model's views"]
DOCUMENTS = 8  # in a row, of one length
BLOCK, BLOCK_PERIOD = 128, 4  # the mask keeps one square of this size in so many
_FORWARD_PASSES_OF_WORK = {"forward": 1, "backward": 2.5, "both": 3.5}


@dataclass(frozen=True)
class Case:
    batch: int
    length: int
    heads: int
    dim: int
    causal: bool = False
    kv_heads: int | None = None
    window: int | None = None  # the keys before its own that a query sees
    queries: int | None = None  # if not `length`
    packed: tuple[int, ...] = ()  # the sequences into which a batch of one is cut
    passes: Passes = "forward"
    deterministic: bool = False
    dtype: str | None = None  # if not the device's usual one
    scores: Scores | None = None
    triangle: Triangle | None = None
    page_size: int | None = None
    latent: int | None = None  # the first elements of a key, which are its value
    float8: Literal["q, k and v", "cache"] | None = None

    def __str__(self) -> str:
        if self.float8:
            return f"{self._name}, float8 {self.float8}"
        return f"{self._name}, float32" if self.dtype == "float32" else self._name

    @property
    def _name(self) -> str:
        if self.triangle:
            name = f"n{self.batch} s{self.length} h{self.heads} d{self.dim} {self.passes}"
            return name if self.triangle == "triangle" else f"{name}, {self.triangle}"
        length = f"s{self.length}" if self.queries is None else f"q{self.queries} s{self.length}"
        batch = f"packed{len(self.packed)}" if self.packed else f"b{self.batch}"
        mask = f"window{self.window}" if self.window else "causal" if self.causal else "full"
        name = f"{batch} {length} h{self.heads}/{self.kv_heads or self.heads} d{self.dim} {mask}"
        if self.page_size or self.latent:
            return f"{name}, pages of {self.page_size}" if self.page_size else f"{name}, latent"
        return f"{name}, {self.scores}" if self.scores else name

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Those of q, k and v, and of dout if there is a backward pass."""
        q = self.batch, self.queries or self.length, self.heads, self.dim
        kv = self.batch, self.length, self.kv_heads or self.heads, self.dim
        return [q, kv, kv] if self.passes == "forward" else [q, kv, kv, q]

    @property
    def has_dbias(self) -> bool:
        return self.scores == "bias gradient" or (bool(self.triangle) and self.passes != "forward")

    @property
    def offsets(self) -> list[int]:
        return list(accumulate(self.packed or [self.length], initial=0))

    @property
    def options(self) -> dict[str, Any]:
        window = (self.window, 0) if self.window else None
        return {"causal": self.causal, "window": window, "deterministic": self.deterministic}

    @property
    def flops(self) -> float:
        scores = sum(
            (self.queries or length) * (self.window or (length / 2 if self.causal else length))
            for length in self.packed or [self.length]
        )
        scores /= {"documents": DOCUMENTS, "blocks": BLOCK_PERIOD}.get(self.scores or "", 1)
        return (
            4 * self.batch * self.heads * scores * self.dim * _FORWARD_PASSES_OF_WORK[self.passes]
        )


def _packed(lengths: list[int], heads: int, kv_heads: int) -> Case:
    return Case(1, sum(lengths), heads, 128, True, kv_heads, packed=tuple(lengths))


def _each(cases: list[Case], **changes: Any) -> list[Case]:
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
SUITES: dict[str, dict[str, list[Case]]] = {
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

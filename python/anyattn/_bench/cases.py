"""The workloads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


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

    def __str__(self) -> str:
        length = f"s{self.length}" if self.queries is None else f"q{self.queries} s{self.length}"
        mask = f"window{self.window}" if self.window else "causal" if self.causal else "full"
        return (
            f"b{self.batch} {length} h{self.heads}/{self.kv_heads or self.heads} d{self.dim} {mask}"
        )

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Those of q, k and v."""
        kv = self.batch, self.length, self.kv_heads or self.heads, self.dim
        return [(self.batch, self.queries or self.length, self.heads, self.dim), kv, kv]

    @property
    def options(self) -> dict[str, Any]:
        return {"causal": self.causal, "window": (self.window, 0) if self.window else None}

    @property
    def flops(self) -> float:
        keys = self.window or (self.length / 2 if self.causal else self.length)
        return 4 * self.batch * self.heads * (self.queries or self.length) * keys * self.dim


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

# Each suite's cases on each device.
SUITES: dict[str, dict[str, list[Case]]] = {
    "forward": {"cuda": _GPU_GRID, "cpu": _CPU_GRID},
    "window": {
        "cuda": [
            Case(1, 16384, 2048 // dim, dim, causal=True, window=1024) for dim in (64, 128, 256)
        ],
        "cpu": [Case(1, 16384, 2, 64, causal=True, window=1024)],
    },
    "memory": {
        "cuda": [Case(1, 65536, 16, 128, causal=True)],
        "cpu": [Case(1, 65536, 1, 64, causal=True)],
    },
}

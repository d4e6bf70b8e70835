"""Checking a result before it is timed."""

from __future__ import annotations

from typing import Any

import numpy as np

from .cases import Case
from .machines import Machine

_TOLERANCE = {"bfloat16": 2e-2, "float32": 1e-4}  # of a row, relative, in the L2 norm
_ROWS = 24


def check(case: Case, machine: Machine, inputs: list[Any], out: Any) -> None:
    """Compare rows from all along the first and the last head with the formula in float64."""
    q, k, v = inputs
    if tuple(out.shape) != tuple(q.shape):
        raise ArithmeticError(f"wrong shape {tuple(out.shape)}")
    rows = np.unique(np.linspace(0, q.shape[1] - 1, _ROWS).astype(int))
    lag = (rows + case.length - q.shape[1])[:, None] - np.arange(case.length)
    hidden = (lag < 0) & case.causal | (lag > (case.window or case.length))
    for end in (0, -1):
        queries, got = (machine.to_float64(x[end, rows.tolist(), end]) for x in (q, out))
        keys, values = (machine.to_float64(x[end, :, end]) for x in (k, v))
        scores = np.where(hidden, -np.inf, np.einsum("id,jd->ij", queries, keys) * case.dim**-0.5)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        want = np.einsum("ij,jd->id", weights, values) / weights.sum(-1, keepdims=True)
        error = (np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)).max()
        if not error <= _TOLERANCE[machine.dtype]:
            raise ArithmeticError(f"wrong result (relative error {error:.1e})")

"""Checking a result before it is timed, against the formula in float64."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .cases import Case
from .machines import Machine

_TOLERANCE = {"bfloat16": 2e-2, "float32": 1e-4}  # of a row, relative, in the L2 norm
_ROWS = 24
Matrix = np.ndarray[Any, Any]


def check(case: Case, machine: Machine, inputs: list[Any], result: Any) -> None:
    """Compare rows from all along the first and the last head. `result` is out, or (dq, dk, dv)."""
    results = [result] if case.passes == "forward" else result
    for got, like in zip(results, inputs, strict=False):
        if tuple(got.shape) != tuple(like.shape):
            raise ArithmeticError(f"wrong shape {tuple(got.shape)}")
    tolerance = _TOLERANCE[case.dtype or machine.dtype]
    first = 0 if case.passes == "forward" else 16  # with very few keys, dq is mostly rounding
    rows = np.unique(np.linspace(first, inputs[0].shape[1] - 1, _ROWS).astype(int))
    for end in (0, -1):
        q, k, v, *arriving = (machine.to_float64(x[end, :, end]) for x in inputs)
        weights = _weights(case, q, k, rows)
        want = np.einsum("ij,jd->id", weights, v)
        if arriving:
            dout = arriving[0][rows]
            slopes = np.einsum("id,jd->ij", dout, v) - (dout * want).sum(-1, keepdims=True)
            want = np.einsum("ij,jd->id", weights * slopes, k) * case.dim**-0.5
        _compare(machine.to_float64(results[0][end, rows.tolist(), end]), want, tolerance)
    if case.passes != "forward":
        _check_key_side(machine, inputs, results, tolerance)


def _weights(case: Case, q: Matrix, k: Matrix, rows: Matrix) -> Matrix:
    keys = np.arange(case.length)
    positions = (rows + case.length - len(q))[:, None]
    lag, offsets = positions - keys, case.offsets
    hidden = (lag < 0) & case.causal | (lag > (case.window or case.length))
    hidden |= np.searchsorted(offsets, positions, "right") != np.searchsorted(
        offsets, keys, "right"
    )
    scores = np.where(hidden, -np.inf, np.einsum("id,jd->ij", q[rows], k) * case.dim**-0.5)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def _check_key_side(machine: Machine, inputs: list[Any], results: Any, tolerance: float) -> None:
    """A row of dk or dv takes every score to compute, so two identities stand in for it.

    Scaling a column of q or of k does the same to the scores, so sum(dq * q) = sum(dk * k). The
    weights of a query sum to 1, so sum(dv) = sum(dout).
    """
    q, k, _, dout = inputs
    dq, dk, dv = results
    group = q.shape[2] // k.shape[2]

    def total(heads: int, *factors: Any) -> Matrix:
        """Sum a product over the last sequence's tokens and its last heads."""
        product: Any = math.prod(machine.widened(x[-1, :, -heads:]) for x in factors)
        return machine.to_float64(product.sum((0, 1)))

    _compare(total(1, dk, k), total(group, dq, q), tolerance)
    _compare(total(1, dv), total(group, dout), tolerance)


def _compare(got: Matrix, want: Matrix, tolerance: float) -> None:
    error = (np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)).max()
    if not error <= tolerance:
        raise ArithmeticError(f"wrong result (relative error {error:.1e})")

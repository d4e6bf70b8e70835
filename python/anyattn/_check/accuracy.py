"""The accuracy rule. `exact` is the formula in float64, and `plain` in the inputs' type."""

from __future__ import annotations

import numpy as np

from .formula import Array

EPSILON = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
FLOOR = {"float64": 1e-12, "float32": 2e-5, "float16": 1e-3, "bfloat16": 1e-3}
GRADIENT_FACTOR = 3


def allowance(exact: Array, plain: Array, dtype: str, factor: float = 2, slack: float = 0) -> Array:
    """Return `factor` times the plain formula's error, a rounding step, and a floor."""
    plain_error = np.abs(plain - exact)
    largest = plain_error[np.isfinite(plain_error)].max(initial=0)
    return np.asarray(factor * largest + FLOOR[dtype] + slack + EPSILON[dtype] * np.abs(exact))


def lse_tolerance(dtype: str, capped: bool) -> float:
    """Both absolute and relative. A GPU's tanh is less exact for 16-bit inputs."""
    return 2e-4 if capped and dtype.endswith("16") else min(FLOOR[dtype], FLOOR["float32"])


def summed(
    name: str, exact: Array, plain: Array, shape: tuple[int, ...], dtype: str
) -> tuple[Array, Array, float]:
    """Sum the terms of the gradient of "bias" or "sinks" to its shape, and give it some slack.

    The largest of a few sums' errors is a poor estimate, so their spread counts too.
    """

    def total(x: Array) -> Array:
        kept = shape if name == "bias" else (*shape, 1)
        x = x.sum(tuple(range(x.ndim - len(kept))))
        return np.reshape(x.sum(tuple(i for i, size in enumerate(kept) if size == 1)), shape)

    variance = total((plain - exact) ** 2)
    # The plain formula sums in float64, which flatters it in float32.
    spread = (4 if dtype.endswith("16") else 16) * np.sqrt(variance.max(initial=0))
    return total(exact), total(plain), spread if variance.size < 500 else 0

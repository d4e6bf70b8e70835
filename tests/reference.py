"""Holds results to the formula, by the accuracy rule."""

import ml_dtypes
import numpy as np
from anyattn._check import accuracy, formula

DTYPES = {
    "float64": np.float64,
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}


def _any(*arrays, working=np.float64, **options):
    return formula.evaluate(*arrays, working=np.dtype(working).name, **options)


def attention(q, k, v, **options):
    """Returns out and lse in float64. Each step's result is rounded to the type `working`."""
    return _any(q, k, v, **options)[:2]


def gradients(dout, q, k, v, dlse=None, **options):
    """Returns dq, dk and dv likewise."""
    return _any(q, k, v, dout, dlse, **options)[2:5]


def assert_accurate(got, exact, plain, dtype, factor=2, slack=0):
    assert got.shape == exact.shape
    allowed = accuracy.allowance(exact, plain, dtype, factor, slack)
    error = np.abs(got.astype(np.float64) - exact)
    wrong = ~(error <= allowed)
    assert not wrong.any(), f"{wrong.sum()} wrong, from {np.argwhere(wrong)[0]}, by {error.max()}"


def assert_matches(out, lse, q, k, v, **options):
    dtype = q.dtype.name
    exact, exact_lse = attention(q, k, v, **options)
    plain, _ = attention(q, k, v, working=q.dtype, **options)
    assert_accurate(
        out, exact, plain, dtype if out.dtype == q.dtype or dtype != "float64" else "float32"
    )
    empty_rows = np.swapaxes(exact_lse == -np.inf, -1, -2)
    assert (out[empty_rows] == 0).all()
    if lse is not None:
        assert lse.dtype == (np.float64 if dtype == "float64" else np.float32)
        tolerance = accuracy.lse_tolerance(dtype, bool(options.get("softcap")))
        np.testing.assert_allclose(lse, exact_lse, rtol=tolerance, atol=tolerance, equal_nan=False)


def slack_for_few_keys(q, k, v, scale=None, rounded_rows=0):
    """What gradients may gain where few keys take many queries, as the manual says. The plain
    formula's sums are exact, and its dP - delta cancels exactly."""
    rows, width = q.shape[-3] * q.shape[-2] // k.shape[-2], v.shape[-1]
    scale = q.shape[-1] ** -0.5 if scale is None else abs(scale)
    in_sums = 2.0**-23 * rows**0.5 * (q.dtype == np.float32)
    in_row = 4 * accuracy.EPSILON[q.dtype.name] * width**0.5 * (rounded_rows > 0)  # of out
    in_rows = in_row * rounded_rows**0.5
    return {
        "q": (in_sums * width + in_row) * scale,
        "k": (in_sums * width + in_rows) * scale,
        "v": 16 * in_sums,
        "bias": in_rows,
    }


def assert_gradients_match(got, dout, q, k, v, slacks=None, **options):
    _, lse, *exact = _any(q, k, v, dout, **options)
    plain = _any(q, k, v, dout, working=q.dtype, **options)[2:]
    inputs = {"q": q, "k": k, "v": v} | {n: options[n] for n in ("bias", "sinks") if n in options}
    inputs = {name: x for name, x in inputs.items() if x is not None}
    for result, wanted, rough, (name, like) in zip(got, exact, plain, inputs.items(), strict=True):
        assert result.dtype == like.dtype
        slack = 0
        if name in ("bias", "sinks"):
            wanted, rough, slack = accuracy.summed(name, wanted, rough, like.shape, q.dtype.name)
        slack += (slacks or {}).get(name, 0)
        coarser = max(q.dtype.name, like.dtype.name, key=accuracy.EPSILON.get)
        assert_accurate(result, wanted, rough, coarser, accuracy.GRADIENT_FACTOR, slack)
    assert (got[0][np.swapaxes(lse, -1, -2) == -np.inf] == 0).all()

"""`python -m anyattn check`."""

import anyattn
import ml_dtypes
import numpy as np
import pytest
from anyattn.__main__ import main
from anyattn._check import arrays, cases, formula, run

# The first case of each kind.
SOME = list({case.make: case for case in reversed(cases.CASES)}.values())
SHORT = [case for case in SOME if case.make is not cases.long]


@pytest.fixture
def check(monkeypatch, capsys):
    def invoke(chosen, device="cpu"):
        monkeypatch.setattr(run, "CASES", chosen)
        status = main(["check", "--device", device])
        return status, "".join(capsys.readouterr())

    return invoke


def only(monkeypatch, framework):
    def absent(*_):
        raise ImportError

    for other in {"PyTorch", "JAX", "CuPy"} - {framework}:
        monkeypatch.setattr(arrays, other, absent)


@pytest.mark.parametrize("framework", ["PyTorch", "JAX", "NumPy"])
def test_it_passes_through_each_framework(check, monkeypatch, framework):
    only(monkeypatch, framework)
    chosen = SOME if framework == "NumPy" else SHORT
    status, report = check(chosen)
    assert status == 0
    assert f"{len(chosen)} passed, 0 failed and 0 skipped" in report
    assert f"through {framework}" in report
    assert anyattn.build_info().commit in report


def test_it_passes_on_a_gpu(check, monkeypatch, gpu_backend):
    only(
        monkeypatch, {"Torch": "PyTorch", "Jax": "JAX", "CuPy": "CuPy"}[type(gpu_backend).__name__]
    )
    status, report = check(SOME, anyattn._info.devices()[1].label)
    assert (status, "cpu_forward" in report) == (0, False), report


@pytest.mark.parametrize("spoilt", ["out", "lse", "dq", "dk", "dv", "dbias", "dsinks"])
@pytest.mark.parametrize("error", [1.01, np.nan])
def test_each_wrong_result_is_named(check, monkeypatch, spoilt, error):
    def spoiling(*arguments):
        kernel, results = honest(*arguments)
        results[["out", "lse", "dq", "dk", "dv", "dbias", "dsinks"].index(spoilt)] *= error
        return kernel, results

    honest = run._run
    monkeypatch.setattr(run, "_run", spoiling)
    status, report = check([cases.Case(cases.every_option, "float32", 64)])
    assert status == 1
    assert f"FAILED  {spoilt} " in report


def test_an_error_is_a_line_of_the_report(check):
    status, report = check([cases.Case(cases.plain, "float32", 0), SHORT[-1]])
    assert status == 1
    assert "FAILED  ValueError" in report
    assert "1 passed, 1 failed" in report


def test_a_type_that_the_framework_lacks_is_skipped(check, monkeypatch):
    only(monkeypatch, "NumPy")
    monkeypatch.setattr(arrays.NumPy, "has", lambda _, dtype: dtype != "bfloat16")
    assert "skipped bfloat16 needs" in check(SHORT[:1])[1]


def test_an_unknown_device_is_refused(check):
    status, report = check(SHORT, "cuda:99")
    assert status == 2
    assert '--device is "cuda:99", and this build sees cpu' in report


def test_the_formula_rounds_to_bfloat16_as_ml_dtypes_does():
    bits = np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.uint32([0, 0x7FFF, 0x8000, 0x8001])
    with np.errstate(invalid="ignore"):
        x = bits.view(np.float32).astype(np.float64)
    np.testing.assert_array_equal(
        formula.rounded(x, "bfloat16"), x.astype(ml_dtypes.bfloat16).astype(np.float64)
    )

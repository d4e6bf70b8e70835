"""float32 on a GPU: as accurate as float32, unless TF32 is asked for."""

import contextlib

import anyattn
import numpy as np
import pytest
import reference
from backends import Backend, CuPy, Torch, arriving, inputs, randn


@pytest.mark.parametrize("dim", [32, 64, 128, 512])
def test_tf32_is_as_accurate_as_float16(torch_cuda, dim):
    q, k, v = inputs("float32", 150, 333, dim=dim)
    dout, options = arriving(q, v), {"causal": True}
    out, _, *gradients = torch_cuda.both_passes(q, k, v, dout, precision="tf32", **options)

    def formula(*given, **working):
        forward = reference.attention(*given[1:], **options, **working)[0]
        return forward, *reference.gradients(*given, **options, **working)

    exact = formula(dout, q, k, v)
    plain = formula(*(x.astype(np.float16) for x in (dout, q, k, v)), working=np.float16)
    for got, wanted, rough in zip((out, *gradients), exact, plain, strict=True):
        reference.assert_accurate(got, wanted, rough, "float16", factor=2 if got is out else 3)
        assert np.abs(got - wanted).max() > 5e-5


def test_the_error_does_not_grow_with_the_length(gpu):
    """Tensor cores round sums towards zero, which adds up if the values have a mean."""
    q, k, v = inputs("float32", 16, 2**16, heads=1, batch=())
    out, _ = gpu.attention(q, k, v + 3)
    np.testing.assert_allclose(out, reference.attention(q, k, v + 3)[0], rtol=4e-6)


@contextlib.contextmanager
def switched_to_tf32(backend):
    if isinstance(backend, Torch):
        backend.torch.set_float32_matmul_precision("high")
        try:
            yield
        finally:
            backend.torch.set_float32_matmul_precision("highest")
    elif isinstance(backend, CuPy):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CUPY_TF32", "1")
            yield
    else:
        with backend.jax.default_matmul_precision("tensorfloat32"):
            yield


def test_the_frameworks_switch_decides_unless_precision_is_given(gpu_backend):
    def results(**options):
        q, k, v = inputs("float32", 70)
        return np.concatenate(gpu_backend.both_passes(q, k, v, q, **options), None).tobytes()

    strict, rough = results(precision="float32"), results(precision="tf32")
    assert results() == strict != rough
    with switched_to_tf32(gpu_backend):
        assert results() == rough
        assert results(precision="float32") == strict


@pytest.mark.parametrize("precision", ["float32", "tf32"])
def test_precision_reaches_a_compiled_triangles_gradients(torch_cuda, precision):
    torch = torch_cuda.torch
    shapes = *[(1, 5, 2, 40, 32)] * 3, (1, 1, 2, 40, 40)
    given = [torch_cuda.put(randn(x, "float32", i)).requires_grad_() for i, x in enumerate(shapes)]

    def loss(*arrays):
        return anyattn.triangle_attention(*arrays, precision=precision).square().sum()

    got = torch.autograd.grad(
        torch.compile(loss, fullgraph=True, backend="aot_eager")(*given), given
    )
    doubles = [x.detach().cpu().double().requires_grad_() for x in given]
    exact = torch.autograd.grad(loss(*doubles), doubles)
    for a, b in zip(got, exact, strict=True):
        error = (a.cpu() - b).norm() / b.norm()
        assert error < 5e-6 if precision == "float32" else 5e-5 < error < 3e-3


def test_the_cpu_never_rounds_to_tf32():
    given = inputs("float32", 40)
    out, _ = Backend().attention(*given, precision="tf32")
    np.testing.assert_array_equal(out, Backend().check(*given)[0])


@pytest.mark.parametrize("precision", ["high", 32, True])
def test_unknown_precisions_are_refused(precision):
    with pytest.raises(ValueError, match='it must be "float32" or "tf32"'):
        anyattn.attention(*inputs("float32", 4), precision=precision)

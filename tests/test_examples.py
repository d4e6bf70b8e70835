"""The examples run, and learn."""

import fit_cupy
import numpy as np
import pytest


def assert_same_curve(ours, theirs, backend):
    assert ours[-1] < 0.05 * ours[0]
    # On a GPU the two round to bfloat16 differently, which training amplifies.
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=0.05 if backend.on_gpu else 1e-3)


@pytest.mark.parametrize("flags", [[], ["--compile"]], ids=["eager", "compiled"])
@pytest.mark.slow
def test_pytorch_transformer(torch_backend, flags):
    import train_torch

    assert_same_curve(*train_torch.main(["--device", torch_backend.device, *flags]), torch_backend)


def test_continuous_batching(torch_backend):
    import serve_torch

    served, wanted = serve_torch.main(["--device", torch_backend.device])
    assert served == wanted
    assert len({token for tokens in served for token in tokens}) > 20


@pytest.mark.slow
def test_jax_transformer(jax_backend):
    import train_jax

    device = "cuda" if jax_backend.on_gpu else "cpu"
    assert_same_curve(*train_jax.main(["--device", device]), jax_backend)


def test_pytorch_pairformer(torch_backend):
    import pairformer_torch

    differences = pairformer_torch.main(["--device", torch_backend.device])
    assert all(x < (3e-2 if torch_backend.on_gpu else 1e-5) for x in differences.values())


def test_jax_pairformer(jax_backend):
    import pairformer_jax

    differences = pairformer_jax.main(["--device", "cuda" if jax_backend.on_gpu else "cpu"])
    assert all(x < (3e-2 if jax_backend.on_gpu else 1e-5) for x in differences.values())


def test_the_absorbed_sparse_layer(torch_backend):
    import deepseek_sparse_torch

    differences = deepseek_sparse_torch.main(["--device", torch_backend.device])
    assert all(x < (5e-2 if torch_backend.on_gpu else 1e-4) for x in differences.values())


def test_cupy_fit(cupy_backend):
    np.testing.assert_allclose(fit_cupy.main([]), fit_cupy.main(["--numpy"]), rtol=0.02)


def test_the_fit_converges():
    losses = fit_cupy.main(["--numpy"])
    assert losses[-1] < 0.5 * losses[0]

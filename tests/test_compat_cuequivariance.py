"""cuEquivariance's contracts, against the formula that it documents."""

import jax
import numpy as np
import pytest
import torch
from anyattn.compat.cuequivariance import triangle_attention
from backends import coin, randn

SHAPES = [(1, 6, 2, 20, 32), (1, 6, 2, 28, 32), (1, 6, 2, 28, 32), (1, 1, 2, 20, 28)]
MASK = coin((1, 6, 1, 1, 28))
MASK[0, 2] = False


def given(dtype):
    return [randn(shape, dtype, seed) for seed, shape in enumerate(SHAPES)]


def formula(arrays, mask, scale):
    """Returns out, lse, the largest logits, and the gradients of the sum of cos(out)."""
    q, k, v, bias = leaves = [torch.tensor(x.astype(float), requires_grad=True) for x in arrays]
    logits = torch.where(torch.tensor(mask), scale * q @ k.mT + bias, -1e9)
    out = logits.softmax(-1) @ v
    results = (
        out,
        logits.logsumexp(-1),
        logits.amax(-1),
        *torch.autograd.grad(out.cos().sum(), leaves),
    )
    return [x.detach().numpy() for x in results]


def assert_close(found, wanted, backend):
    for index, (ours, theirs) in enumerate(zip(map(backend.get, found), wanted, strict=True)):
        rough = backend.on_gpu and index not in (1, 2)
        tolerance = 0.03 * abs(theirs).max() if rough else 5e-5
        np.testing.assert_allclose(
            ours.astype(float), theirs, atol=tolerance, rtol=1e-6, strict=True
        )


def test_pytorchs(torch_backend):
    arrays = given(torch_backend.dtype)
    leaves = [torch_backend.put(x).requires_grad_() for x in arrays]
    mask = torch_backend.put(MASK[0].astype(np.float32))
    out, *aux = triangle_attention(*(x[0] for x in leaves), mask, 0.3, True)
    assert all(x.dtype == torch.float32 and not x.requires_grad for x in aux)
    gradients = torch.autograd.grad(out.cos().sum(), leaves)
    assert_close([out, *aux, *gradients], formula(arrays, MASK, 0.3), torch_backend)


def test_lengths(torch_backend):
    arrays, lengths = given(torch_backend.dtype), np.array([28, 99, 0, 1, 5, 17], np.int32)
    lengths = lengths.reshape(1, 6, 1, 1, 1)
    found = triangle_attention(
        *map(torch_backend.put, arrays), return_aux=True, kv_lengths=torch_backend.put(lengths)
    )
    wanted = formula(arrays, np.arange(28) < lengths, 32**-0.5)[:3]
    for x in wanted:
        x[0, 2] = 0
    assert_close(found, wanted, torch_backend)


def test_autocast_and_a_models_layout(torch_backend):
    q, k, v, bias = map(torch_backend.put, given("float32"))
    q = q.transpose(2, 3).contiguous().transpose(2, 3)
    with torch.autocast(torch_backend.device, torch.bfloat16):
        out = triangle_attention(q, k, v, bias=bias, mask=torch_backend.put(MASK))
    assert out.dtype == torch.bfloat16
    assert out.transpose(2, 3).is_contiguous()


def test_refusals():
    q, k, v, bias = map(torch.tensor, given("float32"))
    with pytest.raises(ValueError, match=r"mask has shape \(1, 1, 2, 20, 28\)"):
        triangle_attention(q, k, v, bias, torch.ones(2, 20, 28))
    with pytest.raises(ValueError, match="bias has shape"):
        triangle_attention(q, k, v, bias[:, :, :1])
    with pytest.raises(ValueError, match="pass one"):
        triangle_attention(q, k, v, bias, torch.tensor(MASK), kv_lengths=torch.tensor(1))


def test_jaxs(jax_backend):
    def loss(*leaves):
        results = triangle_attention(*leaves, MASK, 0.3, jax.lax.Precision.HIGHEST)
        assert type(results) is list
        return jax.numpy.cos(results[0]).sum() + 0 * results[1].sum(), results

    arrays = given(jax_backend.dtype)
    gradients, (out, *aux) = jax.jit(jax.grad(loss, range(4), has_aux=True))(
        *map(jax_backend.put, arrays)
    )
    found = [out, *(x.squeeze(-1) for x in aux), *gradients]
    assert_close(found, formula(arrays, MASK, 0.3), jax_backend)

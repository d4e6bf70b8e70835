"""Dropout's mask: its statistics, and where it must and must not repeat."""

import anyattn
import numpy as np
import pytest
import reference
from anyattn._check import formula
from backends import Backend, arriving, inputs


def mask_of(backend, batch=2, heads=2, queries=200, keys=128, dropout=0.3, **options):
    """With equal scores and an identity for v, out is the mask."""
    q, k = (
        np.zeros((batch, n, heads, 8), reference.DTYPES[backend.dtype]) for n in (queries, keys)
    )
    v = np.broadcast_to(np.eye(keys, dtype=q.dtype)[:, None], (1, keys, heads, keys)).copy()
    out, _ = backend.attention(q, k, v, dropout=dropout, **options)
    return np.swapaxes(out != 0, 1, 2)


def test_a_seed_gives_the_same_mask_everywhere(backend):
    for seed in (0, 7, -1, 2**64 - 1, 2**40 + 3):
        assert (mask_of(backend, seed=seed) == formula.kept((2, 2, 200, 128), 0.3, seed)).all()


def test_a_seed_in_words(backend):
    expected = formula.kept((2, 2, 200, 128), 0.3, 5 * 2**32 + 2**32 - 9)
    for words in (np.array([5, -9], np.int32), np.array([5, 2**32 - 9], np.uint32), [5, 2**32 - 9]):
        assert (mask_of(backend, seed=words) == expected).all()


def test_shards_drop_what_the_whole_does(backend):
    whole = mask_of(backend, 3, 4, 300, 200, seed=9)
    for offset in [(1, 2, 101, 67), np.array([1, 2, 101, 67], np.int32)]:
        shard = mask_of(backend, 2, 2, 150, 128, seed=9, dropout_offset=offset)
        assert (shard == whole[1:, 2:, 101:251, 67:195]).all()


def test_gradients_of_a_shard(kernels):
    kernels.check_both(
        *inputs(kernels.dtype, 200, 150), dropout=0.4, seed=2, dropout_offset=(3, 1, 2**32 - 77, 13)
    )


@pytest.mark.parametrize("dropout", [1e-12, 1e-3, 0.1, 0.5, 0.998])
def test_the_rate_is_exact(kernels, dropout):
    """In 8 bits, 0.1 would be 0.1016: 10 standard deviations away."""
    mask = mask_of(kernels, 4, 4, 1000, 256, dropout, seed=1)
    assert abs(1 - mask.mean() - dropout) < 4 * np.sqrt(dropout * (1 - dropout) / mask.size)


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_the_mask_looks_independent(dropout):
    masks = np.concatenate([mask_of(Backend(), 2, 2, 512, 512, dropout, seed=s) for s in (0, 1)])
    x = (masks.reshape(-1, 512, 512) - (1 - dropout)) / np.sqrt(dropout * (1 - dropout))

    def is_noise(sums):
        """Whether they could be standard normal."""
        return abs(sums).max() < 6.5 and abs(sums.std() - 1) < 5 / np.sqrt(2 * sums.size)

    assert is_noise(x.sum(1) / np.sqrt(512))
    assert is_noise(x.sum(2) / np.sqrt(512))
    flat = x.reshape(len(x), -1)  # between heads, sequences and seeds
    assert is_noise((flat @ flat.T)[np.triu_indices(len(x), 1)] / 512)
    lags = np.fft.irfft2(abs(np.fft.rfft2(x[0])) ** 2)[1:256] / 512
    assert is_noise(lags)
    # The words' products have rank one; the mask must not. This is the Marchenko-Pastur edge.
    assert np.linalg.svd(x, compute_uv=False).max() < 2.05 * np.sqrt(512)


def test_no_dropout_needs_no_seed_and_ignores_one(backend):
    q, k, v = inputs(backend.dtype, 50)
    plain, _ = backend.attention(q, k, v)
    assert (backend.attention(q, k, v, dropout=0)[0] == plain).all()
    assert (backend.attention(q, k, v, dropout=0.0, seed=3)[0] == plain).all()


def test_lse_is_that_before_dropout(backend):
    q, k, v = inputs(backend.dtype, 50)
    np.testing.assert_allclose(
        backend.attention(q, k, v, dropout=0.5, seed=3)[1], backend.attention(q, k, v)[1], 1e-5
    )


def test_the_backward_pass_needs_the_seed(backend):
    q, k, v = inputs(backend.dtype, 10)
    given = [backend.put(x) for x in (q, k, v)]
    out, lse = anyattn.attention(*given, dropout=0.1, seed=1, return_lse=True)
    with pytest.raises(ValueError, match=r"dropout is 0\.1 but there is no seed"):
        anyattn.attention_backward(backend.put(arriving(q, v)), *given, out, lse, dropout=0.1)

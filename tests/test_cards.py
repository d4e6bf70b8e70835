"""Each card's kernels, for every type and head-size class, run on whichever GPU is present."""

import float8
import numpy as np
import pytest
from backends import arriving, inputs, offsets_of
from cases import every_option

DTYPES = ["bfloat16", "float16", "float32"]
HEAD_SIZES = [(24, 32), (59, 64), (96, 72), (128, 111), (192, 128), (256, 256), (512, 500)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("dim", "value_dim"), HEAD_SIZES)
def test_plain_scores_and_every_option(card, dtype, dim, value_dim):
    q, k, v = inputs(dtype, 150, 269, 4, 2, dim, value_dim)
    card.check_both(q, k, v)
    lengths = {"q_lengths": [150, 61], "kv_lengths": [269, 199], "kv_starts": [3, 70]}
    q[1, 61:] = k[1, 199:] = v[1, 199:] = k[0, :3] = v[1, :70] = np.nan
    card.check_both(q, k, v, causal=True, **lengths)
    card.check_both(q, k, v, causal=True, **lengths, **every_option(dtype, (2,), 4, 150, 269))
    card.check_both(q, k, v, causal=True, **lengths, softcap=2.0, dropout=0.2, seed=1, chunk=170)


@pytest.mark.parametrize("dim", [32, 64, 96, 128, 256])
def test_one_sequences_nan_stays_out_of_its_neighbours(card, dim):
    offsets = offsets_of([75, 130, 70])
    q, k, v = inputs("bfloat16", 275, dim=dim, batch=())
    options = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "causal": True}
    clean = card.check_both(q, k, v, **options)[2]
    k[75:205] = np.nan
    dq = card.both_passes(q, k, v, arriving(q, v), **options)[2]
    for others in (slice(75), slice(205, None)):
        np.testing.assert_allclose(*(x[others].astype(float) for x in (dq, clean)), atol=2e-2)


@pytest.mark.parametrize("dim", [64, 128, 256, 400])
def test_decoding_and_float8(card, dim):
    options = {"causal": True, "kv_lengths": [700, 99]}
    for queries in (1, 16, 50):
        card.check(*inputs("bfloat16", queries, 700, 8, 2, dim), **options)
        float8.check(card, *float8.narrowed("float8", queries, 700, 8, 2, dim), **options)


@pytest.mark.parametrize("dropout", [0.0, 0.17])
@pytest.mark.parametrize("dim", [192, 200, 224, 256])
def test_head_sizes_that_other_libraries_switch_off(card, dim, dropout):
    card.check_both(*inputs("float16", 130, 200, dim=dim), dropout=dropout, seed=3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_widest_heads(card, dtype):
    card.check_both(*inputs(dtype, 200, 333, 8, 4, 512, batch=()), causal=True)
    q, k, _ = inputs(dtype, 70, 333, 4, 1, 576)
    card.check(q, k, k[..., :512], causal=True)

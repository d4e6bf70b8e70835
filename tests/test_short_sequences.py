"""Many short sequences, which have kernels with small tiles."""

import anyattn
import numpy as np
import pytest
import reference
from backends import inputs, offsets_of, randn

COUNT = 80


def check(gpu, q, k, v, **options):
    for backward in (False, True):
        plan = anyattn.explain(*gpu.put_all(q, k, v), backward=backward, **gpu.put_options(options))
        assert "short" in plan.kernel or (gpu.is_emulated and q.shape[-1] > 64)
    gpu.check_both(q, k, v, slacks=reference.slack_for_few_keys(q, k, v), **options)


@pytest.mark.parametrize(("dim", "value_dim"), [(24, 32), (64, 64), (59, 59), (128, 96)])
@pytest.mark.parametrize(("queries", "keys"), [(1, 9), (16, 16), (25, 25), (9, 32), (32, 17)])
def test_sizes(gpu, queries, keys, dim, value_dim):
    given = inputs(gpu.dtypes[dim == 64], queries, keys, 4, 4, dim, value_dim, (COUNT,))
    check(gpu, *given, causal=dim != 64)


def test_padding_windows_sinks_and_grouped_heads(card):
    q, k, v = inputs("bfloat16", 30, 30, 4, 2, batch=(COUNT,))
    q_lengths, kv_lengths, starts = np.random.default_rng(0).integers(
        0, [[31], [31], [8]], (3, COUNT)
    )
    starts = np.minimum(starts, kv_lengths)
    q[np.arange(30) >= q_lengths[:, None]] = np.nan
    for x in (k, v):
        x[(np.arange(30) >= kv_lengths[:, None]) | (np.arange(30) < starts[:, None])] = np.nan
    lengths = {"q_lengths": q_lengths, "kv_lengths": kv_lengths, "kv_starts": starts}
    check(card, q, k, v, window=(11, 3), sinks=randn((4,), "float32"), **lengths)


def test_packed_sequences_and_a_hint_that_is_too_small(gpu):
    offsets = offsets_of([*np.random.default_rng(0).integers(0, 33, COUNT), 200])
    options = {
        f"{name}_{side}": x
        for side in "qk"
        for name, x in (("cu_seqlens", offsets), ("max_seqlen", 32))
    }
    check(gpu, *inputs("bfloat16", offsets[-1], heads=4, batch=()), causal=True, **options)


def check_fused(card, q, k, v, **options):
    plan = anyattn.explain(*card.put_all(q, k, v), backward=True, **card.put_options(options))
    assert "short_fused" in plan.kernel or card.is_emulated
    card.check_both(q, k, v, slacks=reference.slack_for_few_keys(q, k, v), **options)


@pytest.mark.parametrize(("dim", "value_dim"), [(24, 32), (64, 64), (59, 59)])
@pytest.mark.parametrize(("queries", "keys"), [(1, 40), (64, 64), (49, 49), (17, 64), (64, 33)])
def test_a_backward_pass_that_fits_one_tile(card, queries, keys, dim, value_dim):
    given = inputs(card.dtypes[dim == 64], queries, keys, 4, 2, dim, value_dim, (3,))
    check_fused(card, *given, causal=dim != 64)


@pytest.mark.parametrize("window", [None, (11, 3)], ids=str)
def test_one_tile_amid_nan(card, window):
    q, k, v = inputs("bfloat16", 60, 60, 4, 2, batch=(6,))
    q_lengths, kv_lengths = np.int32([[60, 0, 20, 33, 60, 47], [60, 60, 0, 50, 9, 60]])
    starts, tokens = np.int32([0, 0, 0, 17, 2, 40]), np.arange(60)
    q[tokens >= q_lengths[:, None]] = np.nan
    for x in (k, v):
        x[(tokens >= kv_lengths[:, None]) | (tokens < starts[:, None])] = np.nan
    lengths = {"q_lengths": q_lengths, "kv_lengths": kv_lengths, "kv_starts": starts}
    check_fused(card, q, k, v, window=window, sinks=randn((4,), "float32"), **lengths)


@pytest.mark.parametrize("deterministic", [False, True])
def test_one_tile_with_shared_keys(card, deterministic):
    q, k, v = inputs("bfloat16", 50, 50, 4, 2, batch=(40,))
    check_fused(card, q, k[:1], v[:1], deterministic=deterministic)

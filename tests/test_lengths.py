"""Padded and packed batches, forward and backward."""

import re

import anyattn
import numpy as np
import pytest
from backends import arriving, inputs, offsets_of, randn

Q_LENGTHS, KV_LENGTHS = [130, 0, 17, 200, 1, 64], [210, 50, 0, 129, 1, 33]
MASKS = [{}, {"causal": True}, {"window": (40, 9), "q_offset": 3}]


def spoil(arrays, begins, ends):
    """Fills each sequence with NaN outside its span."""
    for array in arrays:
        for sequence, begin, end in zip(array, begins, ends, strict=True):
            sequence[:begin] = sequence[end:] = np.nan


@pytest.mark.parametrize("masks", MASKS, ids=str)
def test_padding_has_no_effect(backend, masks):
    q, k, v = inputs(backend.dtype, 200, 210, 4, 2, value_dim=48, batch=(6,))
    dout, starts = arriving(q, v), [70, 0, 0, 5, 0, 40]
    spoil((q, dout), [0] * 6, Q_LENGTHS)
    spoil((k, v), starts, KV_LENGTHS)
    lengths = {"q_lengths": Q_LENGTHS, "kv_lengths": np.array(KV_LENGTHS, np.int32)}
    *_, dk, dv = backend.check_both(q, k, v, dout, kv_starts=starts, **lengths, **masks)
    assert (dk[np.isnan(k)] == 0).all()
    assert (dv[np.isnan(v)] == 0).all()


def test_decoding_from_a_cache_with_nan_past_the_lengths(backend):
    q, k, v = inputs(backend.dtype, 1, 128, batch=(4,))
    spoil((k, v), [0] * 4, [32, 64, 96, 48])
    backend.check_both(q, k, v, kv_lengths=[32, 64, 96, 48], causal=True)


def test_lengths_broadcast(backend):
    given = inputs(backend.dtype, 20, 30, batch=(2, 3))
    backend.check_both(*given, q_lengths=11, kv_lengths=[[30], [9]], kv_starts=[0, 4, 8])


@pytest.mark.parametrize("masks", MASKS, ids=str)
@pytest.mark.parametrize("packed", ["q", "k", "qk"])
def test_packed(backend, packed, masks):
    q, k, v = inputs(backend.dtype, 70, 90, 4, 2, batch=(6,))
    options = dict(masks)
    if "q" in packed:
        q = randn((sum(Q_LENGTHS), 4, 64), backend.dtype)
        options["cu_seqlens_q"] = offsets_of(Q_LENGTHS)
    if "k" in packed:
        k, v = (randn((sum(KV_LENGTHS), 2, 64), backend.dtype, seed) for seed in (1, 2))
        options["cu_seqlens_k"] = offsets_of(KV_LENGTHS).tolist()
    backend.check_both(q, k, v, **options)


def test_packed_queries_share_one_sequence_of_keys(backend):
    q, k, v = inputs(backend.dtype, sum(Q_LENGTHS), 150, batch=(1,))
    backend.check_both(q[0], k, v, cu_seqlens_q=offsets_of(Q_LENGTHS), causal=True)


def test_lengths_within_packed_sequences(backend):
    q, k, v = inputs(backend.dtype, 300, batch=())
    q[40:100] = k[90:110] = v[90:110] = np.nan
    offsets = {"cu_seqlens_q": [0, 100, 300], "cu_seqlens_k": [0, 100, 300]}
    lengths = {"q_lengths": [40, 200], "kv_lengths": [90, 200], "kv_starts": [0, 10]}
    backend.check_both(q, k, v, causal=True, **offsets, **lengths)


@pytest.mark.parametrize("offsets", [[0, 144, 432, 944], [200, 200, 500], [7]], ids=str)
def test_tokens_outside_the_offsets_get_zeros(backend, offsets):
    given = inputs(backend.dtype, 946, batch=())
    outside = ~np.isin(np.arange(946), range(offsets[0], offsets[-1]))
    for array in given:
        array[outside] = np.nan
    out, _, *gradients = backend.check_both(*given, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    for result in out, *gradients:
        assert (result[outside] == 0).all()


def test_tile_padding_in_the_backward(backend):
    q, k, v = (3 * x for x in inputs("float16", 256, 3, dim=32, batch=()))
    offsets = {"cu_seqlens_q": [0, 76, 110, 256], "cu_seqlens_k": [0, 1, 2, 3]}
    backend.check_both(q, k, v, causal=True, **offsets)


def test_a_wrong_hint_changes_nothing(backend):
    q, k, v = inputs(backend.dtype, 300, batch=())
    offsets = {"cu_seqlens_q": [0, 10, 300], "cu_seqlens_k": [0, 250, 300]}
    hints = {"max_seqlen_q": 1, "max_seqlen_k": np.array([10**6], np.int32)}
    np.testing.assert_equal(
        backend.both_passes(q, k, v, q, **offsets, **hints),
        backend.both_passes(q, k, v, q, **offsets),
    )


BAD_VALUES = [
    ({"cu_seqlens_q": [0, 9, 4]}, "cu_seqlens_q[2] is 4; it must be from 9 to 20"),
    ({"cu_seqlens_k": [0, 9, 21]}, "cu_seqlens_k[2] is 21"),
    ({"cu_seqlens_k": [-1, 9, 20]}, "cu_seqlens_k[0] is -1"),
    ({"q_lengths": [9, 12]}, "q_lengths has 12, for sequence 1; it must be from 0 to"),
    ({"kv_lengths": [-3, 2]}, "kv_lengths has -3, for sequence 0"),
    ({"kv_starts": [10, 0]}, "kv_starts has 10"),
]


@pytest.mark.parametrize(("bad", "message"), BAD_VALUES)
def test_bad_values_are_named(viewing_backend, monkeypatch, bad, message):
    if viewing_backend.on_gpu:
        monkeypatch.setenv("ANYATTN_CHECK", "1")
    given = inputs(viewing_backend.dtype, 20, batch=())
    good = {"cu_seqlens_q": [0, 9, 20], "cu_seqlens_k": [0, 9, 20]}
    with pytest.raises(ValueError, match=re.escape(message)):
        viewing_backend.attention(*given, **good | bad)
    viewing_backend.check(*given, **good)


def test_unchecked_garbage_stays_within_the_tensors(gpu):
    """A fault would also fail the last call. compute-sanitizer sees smaller overruns."""
    q, k, v = inputs("bfloat16", 500, heads=4, kv_heads=2, batch=())
    random = np.random.default_rng(0)
    for limit in 600, 600, 600, 2**31, 2**62:
        names = ("cu_seqlens_q", "cu_seqlens_k", "q_lengths", "kv_lengths", "kv_starts")
        garbage = {n: random.integers(-limit // 4, limit, 40 + ("cu" in n)) for n in names}
        out, *_ = gpu.both_passes(q, k, v, q, causal=True, **garbage)
        assert not (np.abs(out) > np.abs(v).max()).any()
    gpu.check_both(q, k, v)


@pytest.mark.parametrize(
    ("batch", "options", "error", "message"),
    [
        (
            (2,),
            {"kv_lengths": [3, 8], "causal": True},
            ValueError,
            "also pass q_lengths=kv_lengths",
        ),
        ((2,), {"kv_lengths": [1, 2, 3]}, ValueError, "kv_lengths has shape (3,)"),
        ((2,), {"q_lengths": 2.5}, TypeError, "q_lengths is 2.5"),
        ((2,), {"cu_seqlens_q": [0, 3, 8]}, ValueError, "it must be (total tokens, heads, dim)"),
        ((), {"cu_seqlens_q": [0, 3, 8]}, ValueError, "If it is packed too, pass cu_seqlens_k"),
        ((), {"cu_seqlens_q": [0, 8], "cu_seqlens_k": [0, 3, 8]}, ValueError, "must have as many"),
        ((), {"cu_seqlens_q": 8, "cu_seqlens_k": 8}, ValueError, "it must be (n + 1,)"),
        ((), {"max_seqlen_q": -1}, ValueError, "max_seqlen_q is -1"),
    ],
)
def test_bad_options(backend, batch, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        anyattn.attention(*map(backend.put, inputs(backend.dtype, 8, batch=batch)), **options)

"""Bias, masks, softcap, ALiBi, sinks and chunks, alone and together."""

import inspect
import itertools

import anyattn
import hypothesis
import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import pytest
import reference
from anyattn._check import formula
from backends import arriving, coin, inputs, offsets_of, paged, randn
from cases import each_option, every_option, slopes


def documents(*lengths):
    """Returns the key_range that keeps each query within its own."""
    offsets = offsets_of(lengths)
    return np.repeat(offsets[:-1], lengths), np.repeat(offsets[1:], lengths)


OPTIONS = list(each_option("float32", (), 1, 1, 1))


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(backend, name):
    q, k, v = inputs(backend.dtype, 150, 200, 4, 2)
    options = each_option(backend.dtype, (2,), 4, 150, 200)[name]
    backend.check_both(q, k, v, dlse=randn((2, 4, 150), "float32"), **options)


@pytest.mark.parametrize(
    ("dim", "value_dim"), [(24, 24), (59, 64), (96, 80), (128, 128), (192, 128), (256, 256)]
)
@pytest.mark.parametrize("name", [*OPTIONS, "all"])
def test_each_kernel(kernels, name, dim, value_dim):
    dtype = kernels.dtypes[:2][-1 if dim % 64 == 0 and name in ("bias", "all") else 0]
    sizes = dtype, (), 2, 277, 408
    options = every_option(*sizes) if name == "all" else each_option(*sizes)[name]
    kernels.check_both(
        *inputs(dtype, 277, 408, 2, 1, dim, value_dim, batch=()), causal=dim > 100, **options
    )


def test_everything_at_once(backend):
    for dtype in backend.dtypes:
        q, k, v = inputs(dtype, 90, 131, 4, 2)
        lengths = {"q_lengths": [90, 61], "kv_lengths": [131, 99], "kv_starts": [3, 0]}
        backend.check_both(q, k, v, causal=True, **lengths, **every_option(dtype, (2,), 4, 90, 131))


@pytest.mark.parametrize(("queries", "dim"), [(250, 48), (190, 64), (190, 128)])
@pytest.mark.parametrize(
    ("dtype", "masks"),
    [("float16", ()), ("bfloat16", ("mask",)), ("bfloat16", ("key_range", "chunk"))],
    ids=str,
)
def test_a_bias_with_no_other_term(gpu, dtype, masks, queries, dim):
    """Each of the biased kernels' tile heights. Of the lower tiles some CTAs take two."""
    heads = 34 if gpu.family == "hopper" else 2
    given = inputs(dtype, queries, 392, heads, heads // 2, dim)
    each = each_option("float32" if "mask" in masks else dtype, (2,), heads, queries, 392)
    options = {name: each[name][name] for name in ("bias", *masks)}
    gpu.check_both(*given, **options)
    gpu.check_both(*given, window=(170, 9), kv_starts=[3, 141], **options)


@pytest.mark.parametrize("dim", [32, 64, 128])
def test_options_with_dq_added_up_in_memory(gpu, dim):
    q, k, v = inputs("bfloat16", 333, 1500, 4, 2, dim)
    options = every_option("bfloat16", (2,), 4, 333, 1500)
    del options["bias"], options["key_range"], options["chunk"]
    options["mask"] &= np.kron(coin((4, 3, 12), 0.5), np.ones((128, 128), bool))[:, :333, :1500]
    given = map(gpu.put, (q, k, v))
    plan = anyattn.explain(*given, backward=True, **gpu.put_options(options))
    assert "atomic" in plan.kernel or plan.target.startswith("gfx")  # whose backward is split
    gpu.check_both(q, k, v, causal=True, **options)
    gpu.check_both(q, k, v, chunk=1200, dropout=0.5, seed=1)


SCORES = 3, 2, 300, 136
BROADCASTS = [tuple(s if keep else 1 for s, keep in zip(SCORES, kept, strict=True))
              for kept in itertools.product((True, False), repeat=4)]  # fmt: skip


@pytest.mark.parametrize("shape", [*BROADCASTS, SCORES[1:], SCORES[2:], SCORES[3:], ()], ids=str)
def test_broadcasts(kernels, shape):
    q, k, v = inputs(kernels.dtype, 300, 136, 2, 1, batch=(3,))
    dlse, bias = randn(SCORES[:3], "float32"), np.asarray(randn(shape, kernels.dtype, 6))
    for deterministic in (False, True)[: 1 + kernels.on_gpu]:
        kernels.check_both(q, k, v, dlse=dlse, bias=bias, deterministic=deterministic)
    kernels.check_both(q, k, v, mask=np.asarray(coin(shape)), window=(200, 30))


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize("dim", [64, 256])
def test_bias_of_any_float_type(kernels, dtype, dim):
    for inputs_dtype, batch in zip(kernels.dtypes, itertools.cycle((2, 1))):
        bias, sinks = randn((batch, 2, 70, 72), dtype, 6), randn((2,), dtype, 7)
        given = inputs(inputs_dtype, 70, 72, dim=dim)
        kernels.check_both(
            *given, bias=bias, sinks=sinks, alibi_slopes=slopes(2).astype(bias.dtype)
        )


LAYOUTS = {
    "heads innermost": lambda make: make((2, 75, 104, 4)).transpose(0, 3, 1, 2),
    "transposed": lambda make: make((2, 4, 104, 75)).swapaxes(-1, -2),
    "a corner": lambda make: make((2, 4, 128, 128))[..., :75, :104],
    "misaligned": lambda make: make((2, 4, 75, 107))[..., 3:],
    "reversed": lambda make: make((2, 4, 75, 104))[:, ::-1, ::-1, ::-1],
    "expanded": lambda make: np.broadcast_to(make((2, 1, 1, 104)), (2, 4, 75, 104)),
    "expanded along keys": lambda make: np.broadcast_to(make((4, 75, 1)), (2, 4, 75, 104)),
    "by distance": lambda make: np.lib.stride_tricks.sliding_window_view(make((4, 178)), 104, -1),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts(viewing_backend, name):
    for dtype in (viewing_backend.dtype, "float32"):
        bias = LAYOUTS[name](lambda shape, dtype=dtype: randn(shape, dtype, 6))
        given = inputs(viewing_backend.dtype, 75, 104, 4, 2)
        viewing_backend.check_both(*given, bias=bias, mask=LAYOUTS[name](coin))


def test_batch_axes_that_do_not_fold(backend):
    q, k, v = inputs(backend.dtype, 20, 24, batch=(2, 3, 2, 3))
    options = {"bias": randn((3, 1, 3, 2, 20, 24), "float32"), "sinks": randn((2,), "float32"),
               "mask": coin((2, 1, 1, 3, 1, 20, 24)), "dropout": 0.3, "seed": 4}  # fmt: skip
    assert (
        anyattn.explain(*map(backend.put, (q, k, v)), **backend.put_options(options)).launches > 1
    )
    backend.check_both(q, k[:, :1], v[:1], **options)


@pytest.mark.parametrize("last", list(itertools.product((1, 2), (1, 8), (1, 70))), ids=str)
def test_dbias_summed_across_launches(backend, last):
    q, k, v = inputs(backend.dtype, 8, 70, dim=8, batch=(2, 3, 4))
    dlse, bias = randn((2, 3, 4, 2, 8), "float32"), randn((1, 3, 1, *last), "float32")
    backend.check_both(q, k, v, dlse=dlse, bias=bias)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys", "heads"])
def test_empty_axes(backend, empty):
    sizes = {"batch": 2, "queries": 5, "keys": 8, "heads": 2} | {empty: 0}
    q, k, v = inputs(backend.dtype, **sizes | {"batch": (sizes["batch"],)})
    options = every_option(
        backend.dtype, q.shape[:1], sizes["heads"], sizes["queries"], max(sizes["keys"], 1)
    )
    for bias in (options["bias"][..., : sizes["keys"]], randn((1, 1, 1), "float32")):
        backend.check_both(q, k, v, **options | {"bias": bias})


def test_masked_rows(backend):
    q, k, v = inputs(backend.dtype, 8)
    mask = np.zeros((8, 8), bool)
    mask[:4, :4] = True
    out, lse, *_ = backend.check_both(q, k, v, mask=mask)
    assert (out[:, 4:] == 0).all()
    assert (lse[..., 4:] == -np.inf).all()


def test_a_mask_that_is_all_false(backend):
    results = backend.check_both(
        *inputs(backend.dtype, 200),
        mask=np.zeros((2, 1, 1, 200), bool),
        bias=randn((2, 200, 200), "float32"),
    )
    assert not any(x.any() for x in (results[0], *results[2:]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_additive_masks(kernels, dtype):
    """Rebuilding such a row's weights from a float32 lse would make dv 64 times too large."""
    q, k, v = inputs("bfloat16", 64)
    bias = randn((64, 64), dtype)
    for row, value in enumerate([-1e9, ml_dtypes.finfo(bias.dtype).min, -np.inf, -(2**29)]):
        bias[row], bias[10:20, row] = value, value
    out, lse, *_ = kernels.check_both(q, k, v, bias=bias)
    assert (out[:, :4] == 0).all()
    assert (lse[..., :4] == -np.inf).all()


@pytest.mark.parametrize("value", [-(2**29) + 32, 1e9, 3e38])
def test_a_huge_bias_is_still_a_number(kernels, value):
    q, k, v = inputs("bfloat16", 70, 200)
    bias = np.full((200,), -np.inf if value < 0 else 0, np.float32)
    bias[77] = value
    out, *others = kernels.both_passes(q, k, v, arriving(q, v), bias=bias)
    assert (out == v[:, 77:78]).all()
    assert all(np.isfinite(x).all() for x in others)


def test_mixed_bias(backend):
    q, k, v = inputs("bfloat16", 128, heads=4, dim=32, batch=(8,))
    backend.check_both(q, k, v, bias=randn((1, 4, 128, 128), "float32"), mask=coin((8, 1, 1, 128)))


@pytest.mark.parametrize("dim", [32, 64, 128, 256])
@pytest.mark.parametrize("size", [64, 128, 100])
def test_block_sparse_masks(kernels, dim, size):
    """Some rows of blocks, and some columns, are empty, and the heads differ."""
    blocks = coin((2, 7, 2400 // size + 1), 0.2)
    blocks[:, 2] = blocks[0, :, 1] = blocks[1, 3, 2:] = False
    mask = np.kron(blocks, np.ones((size, size), bool))[:, :420, :2400]
    q, k, v = inputs(kernels.dtype, 420, 2400, 2, 1, dim, batch=())
    kernels.check_both(
        q, k, v, mask=mask, bias=randn((420, 2400), kernels.dtype), causal=size == 100
    )
    kernels.check_both(k, q[:, :1], q[:, 1:], mask=mask[0].T, deterministic=True)


@pytest.mark.parametrize("dim", [32, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_documents(kernels, dim, causal):
    lengths = [256, 1, 300, 0, 77, 128, 238]
    q, k, v = inputs(kernels.dtype, 1000, heads=2, kv_heads=1, dim=dim, batch=())
    kernels.check_both(q, k, v, causal=causal, key_range=documents(*lengths))


def sliding_ranges(queries, keys):
    """Returns a key_range for these packed sequences, with whole blocks that are seen and not."""
    starts = np.concatenate(
        [np.arange(n) * m // (2 * n + 1) for n, m in zip(queries, keys, strict=True)]
    )
    ends = starts + np.repeat(keys, queries) * 2 // 3  # some lie past their sequence's keys
    ends[100:110] = 0
    return (starts - 5).astype(np.int32), ends.astype(np.int32)


@pytest.mark.parametrize("dim", [32, 128, 256])
@pytest.mark.parametrize("keys", ["packed", "padded", "shared"])
def test_key_range_of_a_packed_q(kernels, dim, keys):
    queries, lengths = [70, 1, 0, 333, 64, 30], np.int32([130, 65, 9, 500, 200, 0])
    options = {"cu_seqlens_q": 3 + offsets_of(queries), "causal": dim == 128}
    options["key_range"] = tuple(np.pad(x, (3, 5)) for x in sliding_ranges(queries, lengths))
    q = inputs(kernels.dtype, sum(queries) + 8, dim=dim, batch=())[0]
    if keys == "packed":
        tokens, batch, options["cu_seqlens_k"] = lengths.sum() + 9, (), 7 + offsets_of(lengths)
    else:
        tokens, batch, options["kv_lengths"] = 500, (6 if keys == "padded" else 1,), lengths
    _, k, v = inputs(kernels.dtype, tokens, heads=1, dim=dim, batch=batch)
    kernels.check_both(q, k, v, **options)


def test_key_range_of_one_long_sequence_among_many(kernels):
    lengths = [*[1] * 20, 1200, *[2] * 20]
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), offsets_of(lengths))
    given = inputs(kernels.dtype, sum(lengths), heads=1, dim=32, batch=())
    kernels.check_both(*given, key_range=sliding_ranges(lengths, lengths), **offsets)


@pytest.mark.parametrize("page_size", [1, 16, 128])
@pytest.mark.parametrize("queries", [[150, 1, 70], [3, 1, 2]], ids=str)
def test_key_range_of_a_packed_q_with_pages(kernels, page_size, queries):
    lengths = np.int32([400, 130, 75])
    q = inputs(kernels.dtype, sum(queries), heads=4, batch=())[0]
    _, k, v = inputs(kernels.dtype, 400, batch=(3,))
    options = {"cu_seqlens_q": offsets_of(queries), "kv_lengths": lengths}
    options["key_range"] = sliding_ranges(queries, lengths)
    caches, table = paged((k, v), lengths, page_size)
    out, lse = kernels.attention(q, *caches, page_table=table, **options)
    reference.assert_matches(out, lse, q, k, v, **options)


def test_key_range_forms_with_packed_keys(backend):
    q, k, v = inputs(backend.dtype, 210, 400, batch=())
    offsets = offsets_of([130, 3, 267])
    ends = np.arange(210, dtype=np.int32)
    for key_range in (2, 70), (None, ends):
        backend.check_both(
            q,
            k,
            v,
            key_range=key_range,
            cu_seqlens_q=offsets_of([100, 9, 101]),
            cu_seqlens_k=offsets,
        )
    for key_range in (2, 70), (None, 3 * ends[:70]), (1, ends.reshape(3, 70)):
        backend.check_both(q.reshape(3, 70, 2, 64), k, v, key_range=key_range, cu_seqlens_k=offsets)


def test_key_range_forms(backend):
    q, k, v = inputs(backend.dtype, 140)
    prefix = np.maximum(np.arange(140, dtype=np.int32) + 1, np.array([[30], [100]], np.int32))
    for key_range in [
        (None, prefix),
        (5, 70),
        ([[3], [139]], None),
        (prefix, prefix - 1),
        (-(2**31), 2**31 - 1),
    ]:
        backend.check_both(q, k, v, key_range=key_range)


@pytest.mark.parametrize("chunk", [1, 50, 128, 2**31 + 5, 2**40])
def test_chunks(kernels, chunk):
    q, k, v = inputs(kernels.dtype, 200, 333, batch=(3,))
    kernels.check_both(q, k, v, chunk=chunk, causal=True, kv_starts=[0, 17, 200])
    kernels.check_both(q, k, v, chunk=chunk, q_offset=[-70, 250, 2**31 - 99])


@pytest.mark.parametrize("dim", [32, 64, 128, 256])
def test_padding_has_no_effect(kernels, dim):
    q, k, v = inputs(kernels.dtype, 200, 304, dim=dim, batch=(3,))
    dout, dlse = arriving(q, v), randn((3, 2, 200), "float32")
    options = every_option(kernels.dtype, (3,), 2, 200, 304)
    lengths = {"q_lengths": [200, 77, 0], "kv_lengths": [301, 150, 9], "kv_starts": [133, 5, 2]}
    for i, (queries, end, start) in enumerate(zip(*lengths.values(), strict=True)):
        q[i, queries:] = dout[i, queries:] = dlse[i, :, queries:] = options["bias"][
            i, :, queries:
        ] = np.nan
        for keys in (slice(start), slice(end, None)):
            k[i, keys] = v[i, keys] = options["bias"][i, ..., keys] = np.nan
    kernels.check_both(q, k, v, dout, dlse, **lengths, **options)
    kernels.check_both(q, k, v, dout, dlse, **lengths, bias=options["bias"], causal=True)


def test_packed_sequences(backend):
    offsets = 3 + offsets_of([150, 0, 1, 70, 200])
    q, k, v = inputs(backend.dtype, 430, heads=4, kv_heads=2, batch=())
    packed = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "sinks": randn((4,), "float32")}
    backend.check_both(q, k, v, causal=True, **packed)
    backend.check_both(
        q,
        k,
        v,
        chunk=64,
        softcap=3.0,
        alibi_slopes=abs(randn((5, 4), "float32")) / 8,
        dropout=0.1,
        seed=3,
        **packed,
    )


def test_a_sink_is_all_that_a_row_without_keys_has(kernels):
    q, k, v = inputs(kernels.dtype, 40, 9, heads=3)
    sinks = np.array([0.5, -np.inf, 90], np.float32)
    _, lse, *_ = kernels.check_both(
        q, k, v, dlse=randn((2, 3, 40), "float32"), causal=True, sinks=sinks
    )
    assert (lse[..., :31] == sinks[:, None]).all()


def test_decoding(kernels):
    q, k, v = inputs(kernels.dtype, 1, 500, 8, 2)
    kernels.check_both(
        q,
        k,
        v,
        kv_lengths=[500, 301],
        **every_option(kernels.dtype, (2,), 8, 1, 500) | {"key_range": None},
    )


@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-30])
def test_any_scale(kernels, scale):
    q, k, v = inputs(kernels.dtype, 70, 200)
    for options in each_option(kernels.dtype, (2,), 2, 70, 200).values():
        kernels.check_both(q, k, v, scale=scale, causal=True, **options)


@pytest.mark.parametrize("softcap", [1e-30, 0.1, 50.0, 1e6, 1e300])
def test_any_softcap(kernels, softcap):
    kernels.check(*inputs("bfloat16", 70, 200), softcap=min(softcap, 1e30), causal=True)
    q, k, v = inputs(kernels.dtype, 70, 200)
    assert all(
        np.isfinite(x).all() for x in kernels.both_passes(q, k, v, arriving(q, v), softcap=softcap)
    )


def test_lists_of_slopes_and_sinks(backend):
    backend.check(*inputs(backend.dtype, 30), alibi_slopes=[0.5, 0.125], sinks=[1, -2.5])


@pytest.mark.parametrize(
    "shape", [(1, 4, 520, 264), (520, 264), (40, 1, 1, 264), (4, 520, 1)], ids=str
)
def test_deterministic_covers_the_bias_and_sinks(gpu, shape):
    """With more tiles than blocks."""
    q, k, v = inputs("bfloat16", 520, 264, 4, batch=(40,))
    options = {"bias": randn(shape, "float32"), "sinks": randn((4,), "float32"), "causal": True}
    first, *others = (
        gpu.both_passes(q, k, v, arriving(q, v), deterministic=True, **options) for _ in range(4)
    )
    for other in others:
        assert all((a == b).all() for a, b in zip(first, other, strict=True))
    loose = gpu.both_passes(q, k, v, arriving(q, v), **options)
    np.testing.assert_allclose(loose[5], first[5], atol=1e-3, rtol=1e-4)


def test_cpu_bias_gradient_does_not_depend_on_the_threads(monkeypatch):
    q, k, v = inputs("float32", 600, 500)
    options = {"bias": randn((600, 500), "float32"), "sinks": randn((2,), "float32")}
    out, lse = anyattn.attention(q, k, v, return_lse=True, **options)
    found = []
    for threads in ("1", "5"):
        monkeypatch.setenv("ANYATTN_NUM_THREADS", threads)
        found.append(anyattn.attention_backward(q, q, k, v, out, lse, **options))
    assert all((a == b).all() for a, b in zip(*found, strict=True))


@hypothesis.given(st.data())
def test_any_combination(kernels, data):
    draw = data.draw
    queries, keys = draw(st.integers(1, 300)), draw(st.integers(1, 400))
    kv_heads, group = draw(st.integers(1, 2)), draw(st.integers(1, 2))
    dtype, dim = draw(st.sampled_from(kernels.dtypes)), draw(st.sampled_from([16, 64, 128, 136]))
    options = {"causal": draw(st.booleans()), "deterministic": draw(st.booleans())}
    for option in each_option(dtype, (2,), kv_heads * group, queries, keys).values():
        options |= option if draw(st.booleans()) else {}
    for name in sorted(options.keys() & {"bias", "mask"}):
        options[name] = options[name][
            tuple(slice(draw(st.sampled_from([None, 1]))) for _ in range(4))
        ]
    if draw(st.booleans()):
        options["window"] = draw(st.integers(0, 300)), draw(st.integers(0, 100))
    if draw(st.booleans()):
        for name, most in {"q_lengths": queries, "kv_lengths": keys, "kv_starts": keys}.items():
            options[name] = [draw(st.integers(0, most)) for _ in range(2)]
    masks = {n: x for n, x in options.items() if n in inspect.signature(formula.visible).parameters}
    seen = formula.visible((2,), queries, keys, **masks)[0] & options.get("mask", True)
    counts = np.broadcast_to(seen, (2, kv_heads * group, queries, keys)).sum(-1)
    few_have_a_choice = (counts + ("sinks" in options) > 1).sum() < 20
    given = inputs(dtype, queries, keys, kv_heads * group, kv_heads, dim)
    slacks = reference.slack_for_few_keys(*given, None, few_have_a_choice * (counts > 0).sum())
    kernels.check_both(*given, slacks=slacks, **options)

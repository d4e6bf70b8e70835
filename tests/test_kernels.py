"""Every kernel, on the sizes and values where tiling and online softmax go wrong."""

import anyattn
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import reference
from backends import Backend, arriving, inputs, offsets_of, randn

HEAD_SIZES = [(1, 1), (16, 32), (59, 59), (64, 64), (72, 80), (96, 88), (111, 128), (128, 8),
              (24, 136), (160, 160), (192, 128), (192, 192), (200, 250), (256, 256),
              (264, 40), (8, 300), (512, 512)]  # fmt: skip


@pytest.mark.parametrize(("dim", "value_dim"), HEAD_SIZES)
def test_head_sizes(kernels, dim, value_dim):
    for dtype, options in zip(
        kernels.dtypes, [{"causal": True}, {"window": (150, 40)}] * 2, strict=False
    ):
        kernels.check_both(*inputs(dtype, 277, 401, 2, 1, dim, value_dim, batch=()), **options)


@pytest.mark.parametrize("dim", [32, 64, 96, 128, 256])
@pytest.mark.parametrize("queries", [100, 190, 250])
def test_more_tiles_than_workers(kernels, dim, queries):
    """Each of a GPU's tile heights, with blocks that go from tile to tile."""
    batch = 70 if kernels.on_gpu else 2
    q, k, v = inputs(kernels.dtype, queries, 200, heads=4, kv_heads=2, dim=dim, batch=(batch,))
    offsets = np.random.default_rng(0).integers(-queries - 10, 210, batch)
    some = slice(None, None, 23 if kernels.on_gpu else 1)
    for options in ({}, {"causal": True, "q_offset": offsets}):
        dout = arriving(q, v)
        results = kernels.both_passes(q, k, v, dout, **options)
        assert not any(np.isnan(x).any() for x in results)
        out, lse, *gradients = (x[some] for x in results)
        given = q[some], k[some], v[some]
        sampled = options and options | {"q_offset": offsets[some]}
        reference.assert_matches(out, lse, *given, **sampled)
        reference.assert_gradients_match(gradients, dout[some], *given, **sampled)


@pytest.mark.parametrize("dim", [32, 64, 128, 256])
def test_very_unequal_packed_sequences(kernels, dim):
    random = np.random.default_rng(dim)
    lengths = random.permutation(
        [700, 385, 0, *random.integers(0, 70, 90 if kernels.on_gpu else 9)]
    )
    offsets = {"cu_seqlens_q": offsets_of(lengths), "cu_seqlens_k": offsets_of(lengths)}
    given = inputs(kernels.dtype, lengths.sum(), heads=4, kv_heads=2, dim=dim, batch=())
    kernels.check_both(*given, causal=True, **offsets)


@pytest.mark.parametrize(
    "length", [1, 2, 15, 17, 63, 64, 65, 96, 127, 129, 192, 193, 257, 513, 1100]
)
def test_lengths_around_tile_edges(kernels, length):
    kernels.check_both(*inputs(kernels.dtype, length, batch=()), causal=True)
    kernels.check_both(*inputs(kernels.dtype, 3, length, dim=128, batch=()))


def test_cpu_takes_any_head_size():
    for dim, value_dim in (512, 512), (576, 512), (1030, 3):
        q, k, v = inputs("float32", 40, heads=8, kv_heads=4, dim=dim, value_dim=value_dim)
        Backend().check_both(q, k, v)


def with_scores(scores, dtype, dim=64):
    """Inputs whose unscaled scores are `scores` [Sk], times 1, -1 or 0 by query."""
    q, k, v = (
        np.zeros((n, 1, dim), reference.DTYPES[dtype]) for n in (70, len(scores), len(scores))
    )
    q[:, 0, 0] = np.resize([1, 1, -1, 0, 1], 70)
    k[:, 0, 0] = scores
    return q, k, randn(v.shape, dtype)


KEYS = np.arange(704)
SCORE_PATTERNS = {
    "rising": KEYS / 2,
    "steep": KEYS * 64.0,
    "all very negative": -100 - KEYS % 7,
    "one spike": np.where(KEYS == 5, 3000, KEYS % 3),
    "just under float16's range": np.where(KEYS < 300, 10.25, 0),
    "just over it": np.where(KEYS == 77, 11.25, 0),
    "just within the headroom": np.where(KEYS < 300, 64, 30),
    "just past it": np.where(KEYS == 77, 70, 30),
    "huge ties": np.where(KEYS % 200 == 3, 57344, 1000),
}


@pytest.mark.parametrize("pattern", SCORE_PATTERNS)
@pytest.mark.parametrize("scale", [1, 12345.678])
def test_scores_far_from_the_first_block(kernels, pattern, scale):
    for dtype in kernels.dtypes[:2]:
        q, k, v = with_scores(SCORE_PATTERNS[pattern], dtype)
        out, lse = kernels.attention(q, k, v, scale=scale)
        exact, exact_lse = reference.attention(q, k, v, scale=scale)
        np.testing.assert_allclose(out.astype(float), exact, rtol=1e-2, atol=4e-3)
        np.testing.assert_allclose(lse, exact_lse, rtol=2e-6, atol=2e-5)


@pytest.mark.parametrize("size", [1e10, 1e30, 3e38])
def test_finite_scores_give_finite_results(kernels, size):
    q, k, v = with_scores(np.linspace(-1, 1, 300) * size, "bfloat16")
    dout = arriving(q, v) * q.dtype.type(2**-20)  # so that the true gradients are finite too
    out, lse, *gradients = kernels.both_passes(q, k, v, dout, scale=1, causal=True)
    assert all(np.isfinite(x).all() for x in gradients)
    exact, exact_lse = reference.attention(q, k, v, scale=1, causal=True)
    np.testing.assert_allclose(out.astype(float), exact, rtol=1e-2, atol=4e-3)
    np.testing.assert_allclose(lse, exact_lse, rtol=2e-6)


@pytest.mark.parametrize("scale", [1e-300, 1e-30, -1e-30, 1e25, -1e25])
def test_extreme_scales(kernels, scale):
    q, k, v = with_scores(np.arange(200) % 50, kernels.dtype)
    kernels.check(q, k, v, scale=scale, causal=True)


@pytest.mark.parametrize(
    "options",
    [
        {"q_offset": 2**63 - 1, "causal": True},
        {"q_offset": -(2**63), "window": (2**63 - 1, None)},
        {"q_offset": 2**62, "window": (2**62 - 3, 2**63 - 1)},
        {"q_offset": np.array([2**40, -(2**40)]), "window": (5, 2**40 + 9)},
    ],
    ids=str,
)
def test_extreme_offsets_do_not_overflow(kernels, options):
    kernels.check_both(*inputs(kernels.dtype, 40, 50), **options)


def test_nan_reaches_only_its_own_row(kernels):
    q, k, v = inputs(kernels.dtype, 100, 300)
    exact, _ = reference.attention(q, k, v)
    q[1, 37, 0, 5] = exact[1, 37, 0] = np.nan
    np.testing.assert_allclose(kernels.attention(q, k, v)[0].astype(float), exact, atol=1e-2)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_passes_through(kernels, dtype):
    v = np.arange(2**16, dtype=np.uint16).view(reference.DTYPES[dtype]).reshape(-1, 1, 1, 64)
    if kernels.has_matrix_units:  # which may flush bfloat16's subnormals
        v = np.where(np.abs(v.astype(np.float32)) < 2e-38, 0, v).astype(v.dtype)
    q = randn(v.shape, dtype)
    out, _ = kernels.attention(q, q, v, scale=0)
    np.testing.assert_array_equal(out.astype(np.float32), v.astype(np.float32))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_results_round_to_nearest_even(kernels, dtype):
    bits = np.arange(0x0100, 0x7B00, dtype=np.uint16).reshape(-1, 1, 1, 64)
    v = np.concatenate([bits, bits + 1], axis=1).view(reference.DTYPES[dtype])
    out, _ = kernels.attention(randn(bits.shape, dtype), randn(v.shape, dtype), v, scale=0)
    np.testing.assert_array_equal(out.view(np.uint16), bits + bits % 2)


@pytest.mark.parametrize(
    ("dim", "kv_heads"), [(32, 4), (59, 4), (64, 1), (96, 4), (111, 4), (128, 2), (256, 4)]
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_repeats_are_bit_identical(kernels, dim, kv_heads, deterministic):
    on_hardware = kernels.on_gpu and not kernels.is_emulated
    queries, keys, repeats = (300, 1200, 1000) if on_hardware else (30, 30, 3)
    given = [
        kernels.put(x) for x in inputs(kernels.dtype, queries, keys, 4, kv_heads, dim, batch=(60,))
    ]
    options = {"causal": True, "deterministic": deterministic}

    def both_passes():
        results = anyattn.attention(*given, return_lse=True, **options)
        return *anyattn.attention_backward(given[0], *given, *results, **options)[:3], *results

    (first_dq, *first), differences = both_passes(), 0
    slack = 0 if deterministic else abs(first_dq) / 64 + 1e-4  # for the order of its sum
    for _ in range(repeats):
        dq, *others = both_passes()
        differences += (~(abs(dq - first_dq) <= slack)).sum()
        differences += sum((a != b).any() for a, b in zip(first, others, strict=True))
    assert int(differences) == 0


@st.composite
def laid_out(draw, array):
    """The same values amid NaN, in any order of axes, with gaps, offsets and reversals."""
    if draw(st.booleans()):
        return array
    order = draw(st.permutations(range(array.ndim - 1)))
    order.insert(draw(st.sampled_from([len(order), len(order), 0])), array.ndim - 1)
    padding = [
        draw(st.sampled_from([0, 0, 1, 8] if a == array.ndim - 1 else [0, 1])) for a in order
    ]
    shape = [array.shape[axis] + extra for axis, extra in zip(order, padding, strict=True)]
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    memory = np.full(offset + np.prod(shape), np.nan, array.dtype)[offset:].reshape(shape)
    view = memory[tuple(slice(array.shape[axis]) for axis in order)].transpose(np.argsort(order))
    view = np.flip(view, draw(st.sampled_from([(), (), 0, -1])))
    view[...] = array
    return view


@hypothesis.given(st.data())
def test_any_shape_layout_and_options(kernels, data):
    draw = data.draw
    length, size = (
        st.integers(1, 20) | st.integers(1, 420),
        st.integers(1, 256) | st.sampled_from([32, 64, 128, 300, 512]),
    )
    batch = tuple(draw(st.lists(st.integers(1, 2), max_size=3)))
    kv_heads = draw(st.integers(1, 2))
    given = inputs(
        draw(st.sampled_from(kernels.dtypes)),
        draw(length),
        draw(length | st.integers(520, 1300) if kernels.on_gpu else length),
        kv_heads * draw(st.integers(1, 3)),
        kv_heads,
        draw(size),
        draw(size),
        batch,
    )
    q, k, v = given
    side = st.none() | st.integers(0, 300)

    def each_sequence(low, high):
        seeds = st.integers(0, 99)
        return st.none() | seeds.map(
            lambda s: np.random.default_rng(s).integers(low, high + 1, batch)
        )

    kv_lengths = draw(each_sequence(0, k.shape[-3]))
    q_lengths = draw(each_sequence(0, q.shape[-3]))
    scale = draw(st.sampled_from([None, None, 0.1, 0, -0.07]))
    kernels.check_both(
        *(draw(laid_out(x)) for x in (*given, arriving(q, v))),
        slacks=reference.slack_for_few_keys(*given, scale),
        causal=draw(st.booleans()),
        window=draw(st.none() | st.tuples(side, side)),
        q_offset=draw(st.integers(-300, 300) | each_sequence(-300, 300)),
        q_lengths=q.shape[-3] if q_lengths is None and kv_lengths is not None else q_lengths,
        kv_lengths=kv_lengths,
        kv_starts=draw(each_sequence(0, k.shape[-3] // 2)),
        scale=scale,
    )


@st.composite
def aliased(draw, array):
    """Some of the values, through strides that are zero or that overlap."""
    own = np.array(array.strides)
    choices = [[x, x, 0, *own[axis + 1 :], x // 16 * 8] for axis, x in enumerate(own[:-1])]
    strides = [draw(st.sampled_from(x)) for x in choices]
    return np.ndarray(array.shape, array.dtype, array.view(np.uint8), 0, [*strides, own[-1]])


@hypothesis.given(st.data())
def test_strides_that_are_zero_or_overlap(kernels, data):
    """Repeated rows' errors add up, which the accuracy rule does not allow for in gradients."""
    draw, length, size = data.draw, st.integers(1, 200), st.sampled_from([8, 59, 64, 128])
    sizes = draw(length), draw(length), 4, draw(st.sampled_from([1, 2, 4])), draw(size), draw(size)
    q, k, v = inputs(draw(st.sampled_from(kernels.dtypes)), *sizes)
    views = [draw(aliased(x)) for x in (q, k, v, arriving(q, v))]
    options = {"causal": draw(st.booleans())}
    out, lse, *gradients = kernels.both_passes(*views, deterministic=True, **options)
    reference.assert_matches(out, lse, *views[:3], **options)
    dense = kernels.both_passes(*(x.copy() for x in views), deterministic=True, **options)
    for found, wanted in zip(gradients, dense[2:], strict=True):
        np.testing.assert_allclose(found.astype(float), wanted.astype(float), rtol=1e-2, atol=1e-3)

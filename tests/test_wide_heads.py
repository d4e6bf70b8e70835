"""Heads over 256, MLA among them, and the five-product backward pass at 256."""

import anyattn
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import reference
from backends import arriving, coin, inputs, offsets_of, paged
from cases import each_option, every_option
from float8 import FLOAT8, assert_matches

SIZES = [(576, 512), (512, 512), (320, 256), (264, 264), (384, 128), (64, 512), (520, 40)]
OPTIONS = list(each_option("bfloat16", (1,), 1, 1, 1))


def assert_runs_on(gpu, name, *given, **options):
    if gpu.family == "hopper":
        given = [x if x is None else gpu.put(x) for x in given]
        assert anyattn.explain(*given, **gpu.put_options(options)).kernel.startswith(name)


def serve(gpu, queries, keys, heads, sizes=SIZES[0], mla=True, page_size=64, cache=None, **more):
    """Checks a varlen call on a paged cache, and that its bits repeat."""
    keys, (dim, value_dim) = np.array(keys, np.int32), sizes
    dtype, unused = more.pop("dtype", "bfloat16"), more.pop("unused", 0)
    q = inputs(dtype, sum(queries), heads=heads, dim=dim, batch=())[0]
    _, k, v = inputs(dtype, 1, max(*keys, 1), 1, 1, dim, value_dim, batch=(len(keys),))
    k, v = (x.astype(cache or x.dtype) for x in (k, k[..., :value_dim] if mla else v))
    pages, table = paged([k, v], keys, page_size)
    options = {"causal": True, "cu_seqlens_q": offsets_of(queries), "kv_lengths": keys} | more
    layout = {"page_table": np.pad(table, [(0, 0), (0, unused)], constant_values=-1)}
    if mla:
        pages[1], layout["v_dim"] = None, value_dim
    name = "hopper_forward_latent" if mla else "hopper_forward_wide"
    assert_runs_on(gpu, name, q, *pages, **layout, **options)
    out, lse = gpu.attention(q, *pages, **layout, **options)
    assert_matches(out, lse, q, k, v, **options)
    assert out.tobytes() == gpu.attention(q, *pages, **layout, **options)[0].tobytes()


@pytest.mark.parametrize("heads", [8, 20, 64, 96, 128])
@pytest.mark.parametrize("mla", [True, False])
def test_decoding_with_any_number_of_heads(torch_cuda, heads, mla):
    serve(torch_cuda, [1] * 5, [1100, 64, 0, 300, 1], heads, mla=mla, max_seqlen_q=1)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("heads", [3, 24], ids=["one CTA", "a pair"])
@pytest.mark.parametrize("mla", [True, False])
def test_a_mixed_batch_at_any_head_size(gpu, sizes, heads, mla):
    mla &= sizes[0] >= sizes[1]
    serve(gpu, [1, 22, 0, 3], [900, 200, 9, 330], heads, sizes, mla, dtype="float16")


@pytest.mark.parametrize("page_size", [1, 5, 16, 48, 256])
@pytest.mark.parametrize("cache", [None, FLOAT8], ids=["16 bits", "float8"])
@pytest.mark.parametrize("mla", [True, False])
def test_any_page_size_and_a_float8_cache(torch_cuda, page_size, cache, mla):
    descales = {"k_descale": 0.7, "v_descale": 1.3} if cache and not mla else {}
    serve(torch_cuda, [9, 1], [700, 1300], 16, SIZES[0], mla, page_size, cache, **descales)


@pytest.mark.parametrize("heads", [2, 33], ids=["one CTA", "a pair"])
def test_more_works_than_workers(torch_cuda, heads):
    keys = np.random.default_rng(0).integers(0, 140, 280)
    serve(torch_cuda, [2] * 280, keys, heads, (320, 256))


@hypothesis.given(st.data())
def test_any_mix(gpu, data):
    draw = data.draw
    queries = [*draw(st.lists(st.sampled_from([0, 1, 1, 4, 33]), min_size=1, max_size=3)), 2]
    keys = [draw(st.sampled_from([0, 63, 129, 700])) for _ in queries]
    choices = {
        "window": st.tuples(st.integers(0, 400), st.just(0)), "softcap": st.just(2.0),
        "num_splits": st.integers(1, 9), "max_seqlen_q": st.integers(0, 40),
        "sinks": st.just(np.arange(12, dtype=np.float32)), "unused": st.just(10**4),
    }  # fmt: skip
    options = {name: draw(x) for name, x in choices.items() if draw(st.booleans())}
    each = SIZES[:3], [True, False], [1, 32, 64], [None, FLOAT8]
    serve(gpu, queries, keys, 12, *(draw(st.sampled_from(x)) for x in each), **options)


@pytest.mark.parametrize("mla", [True, False])
def test_peaked_scores_rescale_both_halves(gpu, mla):
    q, k, v = inputs("bfloat16", 70, 700, 2, 1, 512, batch=(1,))
    q[..., 0], k[..., 0] = 16, np.linspace(200, -200, 700)[:, None]
    v = k if mla else v
    out, lse = gpu.attention(q, k, None, v_dim=512) if mla else gpu.attention(q, k, v)
    reference.assert_matches(out, lse, q, k, v)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_both_passes_at_any_head_size(gpu, sizes, causal):
    given = inputs("bfloat16", 150, 201, 4, 2, *sizes)
    assert_runs_on(gpu, "hopper_backward_wide", *given, backward=True)
    gpu.check_both(*given, causal=causal)


@pytest.mark.parametrize("dim", [512, 576])
@pytest.mark.parametrize("name", [*OPTIONS, "all"])
def test_each_option_in_both_passes(torch_cuda, dim, name):
    sizes = "float16", (2,), 2, 140, 200
    options = every_option(*sizes) if name == "all" else each_option(*sizes)[name]
    torch_cuda.check_both(*inputs("float16", 140, 200, 2, 1, dim, 512), **options)


def test_a_mask_that_hides_whole_blocks(gpu):
    mask = coin((5, 7), 0.4).repeat(64, 0).repeat(64, 1)
    gpu.check_both(*inputs("bfloat16", 320, 448, 2, 1, 512, batch=(1,)), mask=mask)


@pytest.mark.parametrize("dim", [512, 576])
def test_padding_may_be_nan(gpu, dim):
    q, k, v = inputs("bfloat16", 200, 300, 2, 1, dim, 512)
    options = {"q_lengths": np.array([130, 7]), "kv_lengths": np.array([300, 100])}
    options |= {"kv_starts": np.array([45, 0]), "causal": True}
    wanted = gpu.check_both(q, k, v, **options)
    q[0, 130:] = q[1, 7:] = k[0, :45] = k[1, 100:] = v[0, :45] = v[1, 100:] = np.nan
    for found, want in zip(
        gpu.both_passes(q, k, v, arriving(q, v), **options), wanted, strict=True
    ):
        np.testing.assert_array_equal(found, want)


def test_packed_sequences_with_more_tiles_than_pairs(torch_cuda):
    offsets = offsets_of([*np.random.default_rng(0).integers(0, 40, 80), 300])
    given = inputs("bfloat16", offsets[-1], heads=2, kv_heads=1, dim=320, batch=())
    torch_cuda.check_both(*given, cu_seqlens_q=offsets, cu_seqlens_k=offsets, causal=True)


@pytest.mark.parametrize(("dim", "value_dim"), [(256, 256), (192, 192), (200, 136), (120, 256)])
@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (1, 2100, {}),
        (200, 2050, {"kv_lengths": np.array([2050, 70]), "q_lengths": np.array([130, 200])}),
        (304, 2304, {"causal": True}),
    ],
    ids=["one query", "lengths", "causal"],
)
def test_five_products_in_pairs(torch_cuda, dim, value_dim, queries, keys, options):
    given = inputs("bfloat16", queries, keys, 6, 2, dim, value_dim)
    assert_runs_on(torch_cuda, "hopper_backward_wide_atomic", *given, backward=True, **options)
    torch_cuda.check_both(*given, **options)


@pytest.mark.parametrize(("dim", "value_dim"), [(250, 256), (101, 512), (571, 507)])
def test_nan_after_a_row_that_ends_within_a_vector(torch_cuda, dim, value_dim):
    def amid_nan(x):
        room = np.full((*x.shape[:-1], 576), np.nan, x.dtype)
        room[..., : x.shape[-1]] = x
        return room[..., : x.shape[-1]]

    torch_cuda.check_both(*map(amid_nan, inputs("bfloat16", 70, 300, 2, 1, dim, value_dim)))


@pytest.mark.parametrize("dim", [256, 576])
def test_fixed_splits_give_the_same_bits_in_a_large_batch(torch_cuda, dim):
    q, k, _ = inputs("bfloat16", 1, 600, 128, 1, dim, batch=(32,))
    alone, among = (
        torch_cuda.attention(q[:n], k[:n], None, v_dim=min(dim, 512), num_splits=4) for n in (1, 32)
    )
    np.testing.assert_equal(alone, tuple(x[:1] for x in among))

"""Few queries, whose keys a GPU splits."""

from functools import partial

import anyattn
import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import reference
from backends import inputs, offsets_of, paged, randn
from cases import slopes


def check(backend, q, k, v, **options):
    if backend.on_gpu:
        plan = anyattn.explain(*map(backend.put, (q, k, v)), **backend.put_options(options))
        assert any(x in plan.kernel for x in ("decoding", "split_kv", "forward_wide"))
    return backend.check(q, k, v, **options)


@pytest.mark.parametrize(
    ("dim", "value_dim"),
    [(24, 64), (59, 59), (128, 128), (192, 128), (256, 250), (300, 77), (576, 512)],
)
@pytest.mark.parametrize(
    ("queries", "heads", "kv_heads"), [(1, 8, 2), (3, 7, 1), (16, 10, 2), (1, 3, 3)]
)
def test_head_sizes_and_groups(gpu, dim, value_dim, queries, heads, kv_heads):
    for dtype, keys in (("bfloat16", 1500), ("float16", 77)):
        check(gpu, *inputs(dtype, queries, keys, heads, kv_heads, dim, value_dim), causal=True)


@hypothesis.given(st.data())
def test_any_lengths_and_options(gpu, data):
    draw, heads = data.draw, 6
    batch, queries = draw(st.integers(1, 5)), draw(st.integers(1, 16))
    keys = draw(st.sampled_from([40, 700, 3000]))
    q, k, v = inputs(
        "bfloat16", queries, keys, heads, draw(st.sampled_from([1, 2, 6])), batch=(batch,)
    )

    def each(most):
        return st.lists(st.integers(0, most), min_size=batch, max_size=batch).map(np.array)

    choices = {
        "kv_lengths": each(keys), "kv_starts": each(keys // 2), "q_lengths": each(queries),
        "q_offset": each(keys), "causal": st.booleans(), "chunk": st.integers(1, 900),
        "window": st.tuples(st.integers(0, 900), st.integers(0, 9)), "softcap": st.just(2.0),
        "alibi_slopes": st.just(slopes(heads) / 16), "sinks": st.just(randn((heads,), "float32")),
        "scale": st.sampled_from([0, -0.1]), "num_splits": st.integers(1, 200),
    }  # fmt: skip
    options = {name: draw(x) for name, x in choices.items() if draw(st.booleans())}
    for row in range(batch):
        for name, padding in (("kv_lengths", lambda n: slice(n, None)), ("kv_starts", slice)):
            if name in options:
                k[row, padding(options[name][row])] = v[row, padding(options[name][row])] = np.nan
    # With no group to pack and no keys to split, a dense kernel does as well.
    may_be_dense = k.shape[-2] == heads and (keys == 40 or options.get("num_splits") == 1)
    (gpu.check if may_be_dense else partial(check, gpu))(q, k, v, **options)


@pytest.mark.parametrize("num_splits", [None, 1, 5])
def test_packed_queries_with_gaps(backend, num_splits):
    counts, lengths = [1, 40, 0, 3, 1], np.array([2000, 900, 5, 3, 0], np.int32)
    _, k, v = inputs(backend.dtype, 1, 2000, 4, 2, batch=(5,))
    q, sinks = inputs(backend.dtype, 50, heads=4, batch=())[0], randn((4,), "float32")
    options = {"cu_seqlens_q": offsets_of(counts) + 2, "kv_lengths": lengths, "sinks": sinks}
    check(backend, q, k, v, causal=True, num_splits=num_splits, **options)


def test_one_long_sequence_among_many_short(gpu):
    lengths = np.random.default_rng(0).integers(0, 90, 1100)
    lengths[700] = 30_000
    q = inputs("float16", 1100, heads=4, batch=())[0]
    _, k, v = inputs("float16", 1, lengths.sum(), 4, 1, batch=())
    check(gpu, q, k, v, cu_seqlens_q=np.arange(1101), cu_seqlens_k=offsets_of(lengths))


@pytest.mark.parametrize("num_splits", [1, 7])
@pytest.mark.parametrize("layout", ["whole", "padded", "packed"])
@pytest.mark.parametrize("window", [None, (700, 0)])
def test_fixed_splits_make_a_sequence_independent_of_the_batch(gpu, num_splits, layout, window):
    q, k, v = inputs("bfloat16", 30, 2500, 8, 2, 128, batch=(12,))
    lengths = np.array([2049, *np.random.default_rng(0).integers(1000, 2500, 11)])

    def first_result(*others):
        counts = [8, *others]
        n, options = len(counts), {"causal": True, "window": window, "num_splits": num_splits}
        queries = q[:n, : max(counts) if layout == "padded" else 8]
        if layout == "padded":
            options["q_lengths"] = counts
        if layout == "packed":
            queries = np.concatenate([x[:count] for x, count in zip(q, counts, strict=False)])
            options["cu_seqlens_q"] = offsets_of(counts)
        out, _ = gpu.attention(queries, k[:n], v[:n], kv_lengths=lengths[:n], **options)
        return out.reshape(-1, 8, 128)[:8].tobytes()

    assert first_result() == first_result(*[1] * 11) == first_result(30, 30)


@pytest.mark.parametrize("num_splits", [1, 3])
def test_huge_scores_that_tie_share_their_weight_evenly(gpu, num_splits):
    q, k, v = inputs("bfloat16", 1, 200, dim=128)
    q[...], k[...] = 2.0**14, -(2.0**14)
    out, _ = gpu.attention(q, k, v, num_splits=num_splits)
    reference.assert_matches(out, None, np.zeros_like(q), k, v)


def test_one_graph_appends_and_decodes_as_the_lengths_grow(torch_cuda):
    torch, put = torch_cuda.torch, torch_cuda.put
    q, k, v = inputs("bfloat16", 1, 4000, 8, 2, 128, batch=(3,))
    pages, table = paged([k, v], [4000] * 3, 16)
    caches, table, lengths = [*map(put, pages)], put(table), put(np.zeros(3, np.int32))
    new = [put(randn((3, 1, 2, 128), "bfloat16", seed)) for seed in (7, 8)]
    query, graph = put(q), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        anyattn.append_kv(*caches, *new, starts=lengths, page_table=table)
        out = anyattn.attention(query, *caches, page_table=table, kv_lengths=lengths + 1)
    for now in np.array([[0, 5, 70], [3000, 6, 900], [3999, 3999, 3999]]):
        lengths.copy_(put(now))
        graph.replay()
        for array, token in zip((k, v), new, strict=True):
            array[np.arange(3), now] = torch_cuda.get(token)[:, 0]
        reference.assert_matches(torch_cuda.get(out), None, q, k, v, kv_lengths=now + 1)


@pytest.mark.parametrize(
    ("queries", "heads", "dim", "value_dim"), [(1, 16, 576, 512), (3, 20, 320, 256)]
)
def test_latent_attention(gpu, queries, heads, dim, value_dim):
    q, k, _ = inputs("bfloat16", queries, 1000, heads, 1, dim, batch=(3,))
    keys, options = gpu.put(k), {"causal": True, "kv_lengths": [1000, 17, 400]}
    given = gpu.put(q), keys, keys[..., :value_dim]
    assert "latent" in anyattn.explain(*given, **options).kernel
    results = map(gpu.get, anyattn.attention(*given, return_lse=True, **options))
    reference.assert_matches(*results, q, k, k[..., :value_dim], **options)


def test_garbage_offsets_stay_within_the_tensors(gpu):
    q, k, v = inputs("bfloat16", 12, 900, 4, 2, batch=(40,))
    offsets = np.resize([0, 480, -7, 2**31 - 1], 41)
    for num_splits in (None, 9):
        out, _ = gpu.attention(
            q.reshape(-1, 4, 64), k, v, cu_seqlens_q=offsets, num_splits=num_splits
        )
        assert out.shape == (480, 4, 64)
    gpu.check(q[:2], k[:2], v[:2])


@pytest.mark.parametrize("num_splits", [0, -1])
def test_another_librarys_automatic_is_refused(num_splits):
    with pytest.raises(ValueError, match="To let the planner choose, write None"):
        anyattn.attention(*inputs("float32", 1), num_splits=num_splits)


def test_calls_that_overlap_see_what_the_one_before_wrote(torch_cuda):
    """Each call's q is the last one's out, and they reuse one workspace's memory."""
    q, k, v = map(torch_cuda.put, inputs("bfloat16", 1, 3000, 8, 2, 128, batch=(3,)))
    lengths = torch_cuda.put(np.int32([[3000, 70, 900], [5, 3000, 2000]]))

    def chain(pause):
        out = q
        for step in range(24):
            out = anyattn.attention(out, k, v, scale=9, kv_lengths=[None, *lengths][step % 3])
            pause()
        return out

    torch_cuda.check_overlapping(chain)

"""The backward pass in five products, which adds dq up in memory, and splits of the key side."""

import anyattn
import numpy as np
import pytest
import reference
from backends import arriving, inputs, offsets_of, randn


def check_fused(gpu, q, k, v, dout=None, **options):
    plan = anyattn.explain(*gpu.put_all(q, k, v), backward=True, **gpu.put_options(options))
    if gpu.family == "hopper":
        assert ("ordered" if options.get("deterministic") else "atomic") in plan.kernel
    return gpu.check_both(q, k, v, dout, **options)


LONG_CALLS = {
    "plain": ({}, {}),
    "one query": ({"queries": 1}, {}),
    "few queries, many tiles": ({"queries": 61, "heads": 4, "kv_heads": 2, "batch": (12,)}, {}),
    "causal, grouped": ({"queries": 777, "heads": 4, "kv_heads": 2}, {"causal": True}),
    "one key head": ({"heads": 9, "kv_heads": 1, "batch": ()}, {"causal": True}),
    "long, grouped": (
        {"queries": 140, "keys": 3300, "heads": 16, "kv_heads": 2, "batch": ()},
        {"causal": True},
    ),
    "window": ({"queries": 1601, "batch": ()}, {"window": (950, 101), "q_offset": 7}),
    "lengths": (
        {},
        {"q_lengths": [203, 0], "kv_lengths": [650, 1100], "causal": True, "q_offset": 455},
    ),
    "no key for some": ({}, {"q_offset": -96, "causal": True}),
    "many tiles": ({"queries": 130, "batch": (10,)}, {}),
}


@pytest.mark.parametrize(
    ("dim", "value_dim"), [(24, 32), (59, 59), (64, 64), (72, 72), (96, 88), (111, 128), (40, 128)]
)
@pytest.mark.parametrize("name", LONG_CALLS)
def test_dq_added_up_in_memory(gpu, name, dim, value_dim):
    sizes, options = LONG_CALLS[name]
    sizes = {"queries": 333, "keys": 1500, "dim": dim, "value_dim": value_dim} | sizes
    q, k, v = inputs(gpu.dtypes[dim % 16 == 0], **sizes)
    if "q_lengths" in options:
        q[0, 203:] = q[1] = k[0, 650:] = v[0, 650:] = np.nan
    plan = anyattn.explain(*map(gpu.put, (q, k, v)), backward=True, **options)
    assert "atomic" in plan.kernel or (
        plan.copies and q.shape[-2] > k.shape[-2]
    )  # no room for sums
    gpu.check_both(q, k, v, **options)
    gpu.check_both(q, k, v, deterministic=True, **options)


@pytest.mark.parametrize("deterministic", [False, True])
def test_dq_added_up_for_shared_and_packed_keys(gpu, deterministic):
    q, k, v = inputs("bfloat16", 70, 1300, batch=(3,))
    gpu.check_both(q, k[:1], v[:1], causal=True, deterministic=deterministic)
    gpu.check_both(q, k[0], v[0], cu_seqlens_k=[10, 700, 700, 1290], deterministic=deterministic)


KINDS = [
    *((dim, {}) for dim in (32, 64, 80, 128, 256)),
    *((dim, {"deterministic": True}) for dim in (32, 64, 80, 128)),
    *((dim, {"softcap": 3.0}) for dim in (64, 128)),
    *((dim, {"chunk": 1300}) for dim in (64, 128)),
]
each_kind = pytest.mark.parametrize(("dim", "options"), KINDS, ids=str)


@each_kind
def test_nan_before_the_first_query_and_key_that_count(gpu, dim, options):
    q, k, v = inputs("bfloat16", 300, 1400, 4, 2, dim, batch=(3,))
    dout, starts, offsets = arriving(q, v), np.int32([0, 75, 203]), np.int32([-21, 1100, 66])
    for row, (start, offset) in enumerate(zip(starts, offsets, strict=True)):
        k[row, :start] = v[row, :start] = np.nan
        q[row, : max(start - offset, 0)] = dout[row, : max(start - offset, 0)] = np.nan
    options = options | {"kv_starts": starts, "q_offset": offsets}
    check_fused(gpu, q, k, v, dout, causal=True, **options)


@each_kind
def test_packed_sequences_amid_nan(gpu, dim, options):
    """The second has more queries than keys, and the last has NaN that must stay its own."""
    at_q, at_k = offsets_of([75, 150, 0, 1, 333]) + 5, offsets_of([2900, 131, 40, 7, 2500])
    q, k, v = inputs("bfloat16", 600, 5600, 4, 2, dim, batch=())
    dout = arriving(q, v)
    for x in (q, dout):
        x[:5] = x[80:99] = x[564:] = np.nan
    options = options | {"cu_seqlens_q": at_q, "cu_seqlens_k": at_k, "causal": True}
    clean = check_fused(gpu, q, k, v, dout, **options)[2]
    k[2900:3031] = np.nan
    dq = gpu.both_passes(q, k, v, dout, **options)[2]
    for others in (slice(80), slice(230, None)):
        np.testing.assert_allclose(*(x[others].astype(float) for x in (dq, clean)), atol=2e-2)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("mask_heads", [1, 6])
def test_grouped_heads_under_a_mask_with_gaps(gpu, dim, mask_heads):
    rng = np.random.default_rng(0)
    blocks = rng.choice([0, 0.5, 1], (2, mask_heads, 6, 10)).repeat(128, 2).repeat(128, 3)
    mask = (rng.random(blocks.shape) < blocks)[..., :700, :1200]
    check_fused(gpu, *inputs("bfloat16", 700, 1200, 6, 2, dim, batch=(2,)), mask=mask)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize(
    "shown", [(0, 1100), (0, 640), (130, 1001), (256, 1100), (77, 78)], ids=str
)
def test_a_mask_that_is_only_padding(gpu, dim, shown):
    mask = np.zeros((1, 1, 1, 1100), bool)
    mask[..., slice(*shown)] = True
    check_fused(gpu, *inputs("bfloat16", 300, 1100, 4, 2, dim, batch=(1,)), mask=mask)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(2, 4, 333, 1100), (2, 1, 1, 1100), (1, 4, 333, 1100)], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"causal": True}, {"mask": np.arange(1100) % 512 < 200}, {"softcap": 3.0}],
    ids=lambda options: "".join(options),
)
def test_a_bias_that_needs_no_gradient(torch_cuda, shape, dtype, options):
    given, bias = inputs("bfloat16", 333, 1100, 4, 2, 48, batch=(2,)), randn(shape, dtype)
    dout = arriving(given[0], given[2])
    leaves = [x.requires_grad_() for x in torch_cuda.put_all(*given)]
    out = anyattn.attention(*leaves, bias=torch_cuda.put(bias), **torch_cuda.put_options(options))
    out.backward(torch_cuda.put(dout))
    for leaf, exact in zip(
        leaves, reference.gradients(dout, *given, bias=bias, **options), strict=False
    ):
        error = np.linalg.norm(torch_cuda.get(leaf.grad).astype(float) - exact)
        assert error < 0.01 * np.linalg.norm(exact)


@pytest.mark.parametrize("dim", [64, 128])
def test_documents(gpu, dim):
    starts = np.repeat(offsets_of([700, 3, 1300]), [700, 3, 1300, 197])
    given = inputs("bfloat16", 2200, None, 2, 1, dim, batch=())
    check_fused(gpu, *given, causal=True, key_range=(starts, None))


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("ended", [False, True])
def test_ranges_that_cover_a_tile_of_keys_in_several_runs(gpu, dim, ended):
    starts = np.repeat([0, 500, 130, 0, 900], [200, 64, 300, 129, 307])
    ends = np.repeat([1100, 1000, 1100, 640], [300, 260, 400, 40]) if ended else None
    given = inputs("bfloat16", 1000, 1100, 4, 2, dim, batch=())
    check_fused(gpu, *given, key_range=(starts, ends))


def test_no_addition_overtakes_the_first_tiles_store(torch_cuda):
    """Where the store was announced with no release, about one run in three lost some of dq."""
    torch = torch_cuda.torch
    q, k, v, dout = torch.randn(4, 4, 4096, 16, 128, dtype=torch.bfloat16, device="cuda")
    results = anyattn.attention(q, k, v, return_lse=True)
    first = anyattn.attention_backward(dout, q, k, v, *results).q
    for _ in range(40):
        again = anyattn.attention_backward(dout, q, k, v, *results).q
        torch.testing.assert_close(again, first, rtol=1 / 64, atol=1e-4)


@pytest.mark.parametrize("dim", [32, 64, 96, 128])
@pytest.mark.parametrize("window", [None, (None, 0), (1100, 0), (1000, None)], ids=str)
def test_ordered_sums_over_many_waves_of_tiles(torch_cuda, dim, window):
    torch = torch_cuda.torch
    q, k, v = torch_cuda.put_all(*inputs("bfloat16", 4133, None, 8, 4, dim, batch=(3,)))
    results = anyattn.attention(q, k, v, return_lse=True, window=window)
    usual, first, *others = (
        anyattn.attention_backward(q, q, k, v, *results, window=window, deterministic=run > 0)[:3]
        for run in range(20)
    )
    torch.testing.assert_close(first, usual, rtol=1 / 64, atol=1e-3)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"deterministic": True},
        {"causal": True, "q_offset": -900},
        {"softcap": 3.0, "q_lengths": [4000]},
    ],
    ids=str,
)
@pytest.mark.parametrize(("keys", "kv_heads", "dim"), [(77, 2, 64), (600, 1, 64), (130, 2, 256)])
def test_few_keys_under_many_queries(gpu, keys, kv_heads, dim, options):
    """Each tile of keys is split along the queries."""
    q, k, v = inputs("bfloat16", 4300, keys, 2, kv_heads, dim, batch=(1,))
    plan = anyattn.explain(*gpu.put_all(q, k, v), backward=True, **options)
    assert plan.workspace_bytes > 16 * q[..., 0].size + 4 * (k.size + v.size)
    gpu.check_both(q, k, v, **options)


@pytest.mark.parametrize("keys", [512, 2048])
def test_a_float32_out_keeps_dq_accurate_where_tokens_are_alike(kernels, keys):
    q, k, v = (
        x[:, :1] + x.dtype.type(0.5) * x[:, 1:]
        for x in inputs("bfloat16", keys + 1, heads=4, batch=(1,))
    )
    dout, given = arriving(q, v), kernels.put_all(q, k, v)
    results = anyattn.attention(*given, causal=True, return_lse=True, out_dtype="float32")
    dq = kernels.get(anyattn.attention_backward(kernels.put(dout), *given, *results, causal=True).q)
    exact, plain = (
        reference.gradients(dout, q, k, v, causal=True, working=x)[0] for x in (float, q.dtype)
    )
    assert np.linalg.norm(dq.astype(float) - exact) < 2 * np.linalg.norm(plain - exact)

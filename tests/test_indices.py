"""`indices` and `block_size`: each block of queries sees the blocks of keys that its list names."""

import functools
import time

import anyattn
import float8
import numpy as np
import pytest
import reference
from anyattn._check.formula import listed
from backends import Backend, arriving, coin, inputs, key_lists, offsets_of, paged, randn, selecting
from cases import each_option, every_option

BLOCK_SIZES = [(1, 1), (1, 4), (1, 128), (64, 64), (128, 128), (7, 3), (1000, 1000)]


def unnamed(k, indices, block_size, queries):
    """Returns booleans [*batch, Sk, Hk], for lists that each key head has, or that all share."""
    return ~listed(indices, block_size, k.shape[-2], queries, k.shape[-3]).any(-2).swapaxes(-1, -2)


@pytest.mark.parametrize("lists", [1, 2, 6])
@pytest.mark.parametrize("block_size", BLOCK_SIZES, ids=str)
def test_both_passes(kernels, block_size, lists):
    q, k, v = inputs(kernels.dtype, 140, 300, 6, 2, 32)
    kernels.check_both(q, k, v, causal=True, **selecting(q, k, block_size, lists))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "v_dim", "block_size", "lists"),
    [
        (64, 1, 576, 512, (1, 1), 1),
        (24, 2, 256, None, (1, 4), 1),
        (32, 2, 128, None, (1, 128), 2),
        (2, 2, 128, None, (64, 64), 2),
    ],
    ids=["deepseek", "qwen", "minimax", "video"],
)
@pytest.mark.parametrize("decodes", [False, True])
def test_the_models_forms(kernels, heads, kv_heads, dim, v_dim, block_size, lists, decodes):
    queries = 1 if decodes else 10 + 2 * block_size[0]
    q, k, v = inputs(kernels.dtype, queries, 600, heads, kv_heads, dim, batch=(1,))
    options = selecting(q, k, block_size, lists) | {"v_dim": v_dim}
    (kernels.check if decodes else kernels.check_both)(q, k, None if v_dim else v, **options)


def test_the_result_is_that_of_the_mask_that_the_lists_spell_out(backend):
    q, k, v = inputs("float32", 5, 10, 2, 1, 8, batch=())
    indices = np.int32([[[3, -1, 0], [1, 4, -7]], [[-1, -1, 9], [2, 1, 0]], [[1, 1 << 30, 2]] * 2])
    rows = [["1110000001", "0001110000"], ["0000000000", "1111111110"], ["0001111110"] * 2]
    mask = np.array([[list(map(int, x)) for x in row] for row in rows], bool)
    mask = mask.repeat(2, 0)[:5].swapaxes(0, 1)
    found = backend.check_both(q, k, v, indices=indices, block_size=(2, 3))
    for result, wanted in zip(found, backend.check_both(q, k, v, mask=mask), strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-5)


def test_every_type(backend):
    for dtype in backend.dtypes:
        q, k, v = inputs(dtype, 30, 50, 4, 2, 24, 40)
        backend.check_both(q, k, v, **selecting(q, k, (1, 2), 2))


@pytest.mark.parametrize(
    ("block_size", "lists"), [((1, 1), 1), ((1, 4), 4), ((24, 16), 2)], ids=str
)
@pytest.mark.parametrize("name", [*each_option("float32", (), 1, 1, 1), "all"])
def test_each_option_applies_on_top(kernels, name, block_size, lists):
    sizes = kernels.dtype, (2,), 4, 70, 250
    options = every_option(*sizes) if name == "all" else each_option(*sizes)[name]
    q, k, v = inputs(kernels.dtype, 70, 250, 4, 2, 32)
    options |= selecting(q, k, block_size, lists, 0.6)
    if kernels.on_gpu and "dropout" in options:
        with pytest.raises(anyattn.UnsupportedError, match="dropout"):
            kernels.attention(q, k, v, **options)
        del options["dropout"], options["seed"]
    kernels.check_both(q, k, v, **options)


@pytest.mark.parametrize("shape", [(1, 1, 300, 500), (2, 2, 1, 500), (1, 2, 300, 1)], ids=str)
def test_a_broadcast_bias(kernels, shape):
    q, k, v = inputs(kernels.dtype, 300, 500, dim=16)
    bias = randn(shape, "float32")
    kernels.check_both(q, k, v, bias=bias, **selecting(q, k, (5, 8), 2))


@pytest.mark.parametrize("block_size", [(1, 1), (16, 8)], ids=str)
def test_blocks_count_from_the_first_row_whatever_the_padding(kernels, block_size):
    q, k, v = inputs(kernels.dtype, 50, 120, 4, 2, 32)
    q[1, 33:] = k[0, :11] = v[0, :11] = k[1, 77:] = v[1, 77:] = np.nan
    kernels.check_both(
        q, k, v, q_lengths=[50, 33], kv_lengths=[120, 77], kv_starts=[11, 0], q_offset=[60, 45],
        window=(40, 3), **selecting(q, k, block_size, 2, 0.7),
    )  # fmt: skip


@pytest.mark.parametrize("block_size", [(1, 1), (1, 4), (16, 32)], ids=str)
def test_keys_that_no_list_names_are_padding(kernels, block_size):
    q, k, v = inputs(kernels.dtype, 20, 400, 4, 2, 32)
    options = selecting(q, k, block_size, 2, 0.02)
    padding = unnamed(k, **options, queries=20)
    assert padding.mean() > 0.3
    k[padding] = v[padding] = np.nan
    *_, dk, dv = kernels.check_both(q, k, v, **options)
    assert not dk[padding].any()
    assert not dv[padding].any()


@pytest.mark.parametrize("entries", [0, 3])
def test_empty_lists(backend, entries):
    q, k, v = (np.full_like(x, np.nan) for x in inputs(backend.dtype, 9, 20))
    indices = np.full((2, 9, 1, entries), -1, np.int32)
    out, lse, *gradients = backend.both_passes(q, k, v, arriving(q, v), indices=indices)
    assert (lse == -np.inf).all()
    assert not any(x.any() for x in (out, *gradients))


def test_entries_of_64_bits_do_not_wrap_round(viewing_backend):
    q, k, v = inputs(viewing_backend.dtype, 2, 20, batch=())
    indices = np.int64([[[2**32 + 1, 3, -(2**63), 2**63 - 1]], [[2**62, 0, 2**30, 4]]])
    viewing_backend.check_both(q, k, v, indices=indices, block_size=(1, 4))


def test_blocks_of_any_size(backend):
    q, k, v = inputs(backend.dtype, 9, 20, batch=())
    found = backend.attention(q, k, v, indices=np.int32([[[1, 0]]]), block_size=(2**62, 2**40))
    reference.assert_matches(*found, q, k, v)


def test_lists_of_any_strides_that_broadcast(viewing_backend):
    q, k, v = inputs(viewing_backend.dtype, 20, 60, 4, 2, 16, batch=(2, 3, 2))
    lists = np.ascontiguousarray(key_lists((3, 1, 20, 2, 15), 60).T).T
    viewing_backend.check_both(q, k[:, :1], v[:, :1], indices=lists)


@pytest.mark.parametrize("lists", [1, 2, 4])
@pytest.mark.parametrize("packed", ["q", "k", "qk"])
def test_packed_sequences(kernels, packed, lists):
    q, k, v = inputs(kernels.dtype, 40, 90, 4, 2, 32, batch=(3,))
    options = {"causal": True, "sinks": randn((4,), "float32")}
    if "q" in packed:
        q, options["cu_seqlens_q"] = q[0], offsets_of([9, 0, 28])
    if "k" in packed:
        k, v, options["cu_seqlens_k"] = k[0], v[0], offsets_of([21, 5, 61])
    kernels.check_both(q, k, v, **options, **selecting(q, k, (1, 2), lists))


@pytest.mark.parametrize("page_size", [1, 3, 16, 64])
@pytest.mark.parametrize("block_size", [(1, 1), (1, 16)], ids=str)
def test_a_paged_cache_needs_only_the_pages_that_are_named(kernels, page_size, block_size):
    q, k, v = inputs(kernels.dtype, 2, 960, 8, 1, 64)
    lengths, options = np.int32([960, 500]), selecting(q, k, block_size, share=0.002)
    caches, table = paged([k, v], lengths, page_size)
    table[unnamed(k, **options, queries=2).reshape(2, -1, page_size).all(-1)] = -1
    assert (table[0] == -1).any()
    options |= {"kv_lengths": lengths, "causal": True}
    found = kernels.attention(q, *caches, page_table=table, **options)
    reference.assert_matches(*found, q, k, v, **options)


def test_a_float8_cache(kernels):
    q, k, v = float8.narrowed("bfloat16", 5, 200, 8, 2)
    float8.check(kernels, q, k, v, **float8.descales_for(q, k), **selecting(q, k, (1, 4)))


def test_a_latent_float8_cache(kernels):
    q, k, _ = float8.narrowed("bfloat16", 2, 90, 8, 1, 576)
    options = selecting(q, k)
    out, lse = kernels.attention(q, k, None, v_dim=512, **options)
    wide = k.astype(q.dtype)
    reference.assert_matches(out, lse, q, wide, wide[..., :512], **options)


def test_a_draft_mask(kernels):
    q, k, v = inputs(kernels.dtype, 6, 100, 4, 1)
    kernels.check(q, k, v, draft_mask=coin((2, 6, 30), 0.5), **selecting(q, k, share=0.7))


def test_batch_invariance(backend):
    q, k, v = inputs(backend.dtype, 40, 700, 4, 1)
    indices = selecting(q, k)["indices"]
    whole = backend.attention(q, k, v, indices=indices, batch_invariant=True)
    alone = backend.attention(
        q[1:, 7:8], k[1:], v[1:], indices=indices[1:, 7:8], batch_invariant=True
    )
    np.testing.assert_equal(alone, (whole[0][1:, 7:8], whole[1][1:, :, 7:8]))


def test_batch_invariance_where_a_block_is_longer_than_the_keys(backend):
    q, k, v = inputs(backend.dtype, 3, 500, 4, 1, batch=(1,))
    options = {"indices": np.int32([[[3, 0]]] * 3), "block_size": (1, 128), "batch_invariant": True}
    in_a_cache = backend.attention(q, k, v, kv_lengths=100, **options)
    np.testing.assert_equal(backend.attention(q, k[:, :100], v[:, :100], **options), in_a_cache)


def test_deterministic(backend):
    q, k, v = inputs(backend.dtype, 300, 200, 8, 1)
    options = selecting(q, k) | {"deterministic": True}
    np.testing.assert_equal(*(backend.both_passes(q, k, v, q, **options) for _ in range(2)))


@pytest.mark.parametrize(("block_size", "lists"), [((1, 1), 1), ((48, 16), 3)], ids=str)
def test_a_cpus_bits_depend_on_neither_its_threads_nor_a_lists_order(
    monkeypatch, block_size, lists
):
    q, k, v = inputs("float32", 400, 1500, 3, 1, batch=())
    options, results = selecting(q, k, block_size, lists, 0.2), []
    for threads in "1", "3", "24":
        monkeypatch.setenv("ANYATTN_NUM_THREADS", threads)
        results.append(Backend().both_passes(q, k, v, q, **options))
        options["indices"] = np.roll(options["indices"], 5, -1)
    np.testing.assert_equal(results[1:], results[:-1])
    reference.assert_gradients_match(results[-1][2:], q, q, k, v, **options)


def test_a_cpus_time_does_not_grow_with_the_scores():
    """These are 2^36 scores, which as a dense call would take minutes."""
    tokens = 2**18
    q = randn((tokens, 1, 8), "float32")
    indices = (np.arange(tokens)[:, None, None] + [0, 7919, 104729]) % tokens
    start = time.process_time()
    out, lse = anyattn.attention(q, q, q, indices=indices, return_lse=True)
    anyattn.attention_backward(q, q, q, q, out, lse, indices=indices)
    assert time.process_time() - start < 30
    reference.assert_matches(out[-1:], None, q[-1:], *[q[indices[-1, 0]]] * 2)


def test_bad_arguments(backend):
    q, k, v = backend.put_all(*inputs(backend.dtype, 10, 20, 4, 2))

    def refused(error, text, shape=(2, 10, 1, 3), dtype=np.int32, **options):
        indices = None if shape is None else backend.put(np.zeros(shape, dtype))
        with pytest.raises(error, match=text):
            anyattn.attention(q, k, v, indices=indices, **options)

    refused(TypeError, "indices is float32; it must be int32 or int64", dtype=np.float32)
    for shape in (2, 10, 3), (10, 3), (2, 1, 1, 3), (3, 10, 1, 3), (2, 10, 3, 3), (1, 2, 10, 1, 3):
        refused(ValueError, r"first axes must be \(2, 10\).* 1, 2 or 4 lists", shape)
    refused(ValueError, r"first axes must be \(2, 3\)", block_size=(4, 1))
    refused(ValueError, r"block_size is \(1, 0\); both .* positive", block_size=(1, 0))
    refused(TypeError, "block_size is 64; it must be a pair", block_size=64)
    refused(ValueError, "there are no indices", None, block_size=(1, 2))
    q, offsets = q[0], backend.put(offsets_of([5, 5]))
    refused(ValueError, "the first must be 1", (5, 1, 3), block_size=(2, 1), cu_seqlens_q=offsets)
    refused(ValueError, r"must be \(10,\), which with cu_seqlens_q", cu_seqlens_q=offsets)


def test_bad_values(viewing_backend, monkeypatch):
    monkeypatch.setenv("ANYATTN_CHECK", "1")
    q, k, v = inputs(viewing_backend.dtype, 2, 16)
    indices = np.int32([[[[-1, -1, 20, 20]], [[1, 2, 3, 4]]], [[[1, 9, 0, 2]], [[9, 3, -1, 9]]]])
    with pytest.raises(ValueError, match="has 9 twice in list 0 of sequence 1's query block 1"):
        viewing_backend.attention(q, k, v, indices=indices)
    for padding in {"q_lengths": [2, 1]}, {"kv_lengths": [16, 9]}:
        viewing_backend.check(q, k, v, indices=indices, **padding)
    paging = {"page_table": np.int32([[0], [-1]]), "kv_lengths": np.int32([16, 9])}
    with pytest.raises(ValueError, match="page_table has -1, for sequence 1's page 0"):
        viewing_backend.attention(q, k, v, indices=indices, **paging)


def by_lists(q, k, v, indices):
    return anyattn.attention(q, k, v, indices=indices, block_size=(1, 2))


def small_call():
    """Returns q, k, v, the lists for `by_lists`, and out and the gradients for a dout of q."""
    q, k, v = inputs("float32", 9, 12, 4, 2, 16)
    options = selecting(q, k, (1, 2), 2)
    out, _, *gradients = Backend().check_both(q, k, v, q, **options)
    return (q, k, v, options["indices"]), (out, *gradients)


@pytest.mark.parametrize("way", ["eager", "compile", "export", "vmap", "jagged"])
def test_pytorch(torch_backend, way):
    torch, (given, wanted) = torch_backend.torch, small_call()
    given, function = torch_backend.put_all(*given), by_lists
    leaves = [x.requires_grad_() for x in given[:3]]
    if way == "compile":
        function = torch.compile(by_lists, fullgraph=True, backend="aot_eager", dynamic=True)
    elif way == "export":
        layer = type("Layer", (torch.nn.Module,), {"forward": lambda _, *x: by_lists(*x)})
        function = torch.export.export(layer(), tuple(given)).module()
    elif way == "vmap":
        function = torch.vmap(by_lists)
    elif way == "jagged":

        def function(*arrays):
            nested = (torch.nested.as_nested_tensor(x, layout=torch.jagged) for x in arrays)
            return by_lists(*nested).values().unflatten(0, (2, 9))

    out = function(*given)
    for found, x in zip((out, *torch.autograd.grad(out, leaves, given[0])), wanted, strict=True):
        np.testing.assert_allclose(torch_backend.get(found), x, atol=2e-5)


def test_the_flop_counter_counts_what_a_list_can_name():
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    q, k = (torch.empty(2, n, 4, 16, device="meta") for n in (9, 100))
    with FlopCounterMode(display=False) as counter:
        by_lists(q, k, k, q.new_empty(2, 9, 1, 5, dtype=torch.int32))
    assert counter.get_total_flops() == 2 * (2 * 9 * 4 * 10) * 32


@pytest.mark.parametrize("mapped", [False, True])
def test_jax(jax_backend, mapped):
    jax, (given, wanted) = jax_backend.jax, small_call()

    @jax.jit
    def step(q, k, v, indices):
        attend = jax.vmap(by_lists) if mapped else by_lists
        out, pull = jax.vjp(functools.partial(attend, indices=indices), q, k, v)
        return out, *pull(q)

    for found, x in zip(step(*jax_backend.put_all(*given)), wanted, strict=True):
        np.testing.assert_allclose(found, x, atol=2e-5)

"""FlashAttention's interfaces, against the float64 reference."""

import inspect

import anyattn
import numpy as np
import pytest
import reference
import torch
from anyattn.compat import flash_attn as fa2
from anyattn.compat import flash_attn_interface as fa3
from anyattn.compat.flash_attn import bert_padding
from anyattn.compat.flash_attn.layers.rotary import apply_rotary_emb
from backends import arriving, inputs, offsets_of, paged, randn

SLOPES = np.array([0.3, 0.1, 0.02, 0.5], np.float32)
TAIL_2 = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False"
)
TAIL_3 = (
    "softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None, "
    "window_size=(-1, -1), attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, "
    "deterministic=False, sm_margin=0, return_attn_probs=False"
)
PACKING = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    fa2.flash_attn_func: f"q, k, v, {TAIL_2}",
    fa2.flash_attn_kvpacked_func: f"q, kv, {TAIL_2}",
    fa2.flash_attn_qkvpacked_func: f"qkv, {TAIL_2}",
    fa2.flash_attn_varlen_func: f"q, k, v, {PACKING}, {TAIL_2}, block_table=None",
    fa2.flash_attn_varlen_kvpacked_func: f"q, kv, {PACKING}, {TAIL_2}",
    fa2.flash_attn_varlen_qkvpacked_func: f"qkv, cu_seqlens, max_seqlen, {TAIL_2}",
    fa2.flash_attn_with_kvcache: (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, "
        "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False"
    ),
    fa3.flash_attn_func: f"q, k, v, {TAIL_3}",
    fa3.flash_attn_varlen_func: f"q, k, v, {PACKING}, seqused_q=None, seqused_k=None, {TAIL_3}",
    fa3.flash_attn_combine: "out_partial, lse_partial, out=None, out_dtype=None",
}


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda f: f"{f.__module__}.{f.__name__}")
def test_names_order_and_defaults(function):
    parameters = inspect.signature(function).parameters.values()
    spelled = ", ".join(str(x.replace(annotation=x.empty)) for x in parameters)
    assert spelled == SIGNATURES[function]


def check(backend, function, q, k, v, **options):
    """`function` takes q, k and v, and returns out and lse first."""
    leaves = [backend.put(x).requires_grad_() for x in (q, k, v)]
    out, lse, *_ = function(*leaves)
    dout = arriving(q, v)
    gradients = torch.autograd.grad(out, leaves, backend.put(dout))
    lse = backend.get(lse)
    reference.assert_matches(
        backend.get(out), np.where(lse == np.inf, -np.inf, lse), q, k, v, **options
    )
    reference.assert_gradients_match([backend.get(x) for x in gradients], dout, q, k, v, **options)
    return lse


@pytest.mark.parametrize("packing", ["none", "kv", "qkv"])
@pytest.mark.parametrize("varlen", [False, True])
def test_every_argument_of_version_2_by_position(torch_backend, packing, varlen):
    q, k, v = inputs(
        torch_backend.dtype, 70, heads=4, kv_heads=4 if packing == "qkv" else 2, dim=59
    )
    options = {"scale": 0.2, "causal": True, "window": (20, 0), "softcap": 9.0}
    tail = [0.0, 0.2, True, torch.tensor([20, 5]), 9.0, torch_backend.put(SLOPES), True, True]
    if varlen:
        q, k, v, offsets = q[0], k[0], v[0], offsets_of([30, 0, 40])
        options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
        sides = 1 if packing == "qkv" else 2
        tail = [*[torch_backend.put(offsets)] * sides, *[torch.tensor(40)] * sides, *tail]
    name = f"flash_attn{'_varlen' * varlen}{f'_{packing}packed' * (packing != 'none')}_func"

    def attend(q, k, v):
        given = {"none": [q, k, v], "kv": [q, torch.stack([k, v], -3)]}.get(packing)
        results = getattr(fa2, name)(*given or [torch.stack([q, k, v], -3)], *tail)
        assert results[2].numel() == 0
        return results

    check(torch_backend, attend, q, k, v, alibi_slopes=SLOPES, **options)


@pytest.mark.parametrize(("module", "empty"), [(fa2, np.inf), (fa3, -np.inf)])
def test_lse_of_a_row_that_sees_nothing(torch_backend, module, empty):
    def attend(*given):
        return module.flash_attn_func(*given, window_size=(-1, 2), return_attn_probs=True)

    lse = check(torch_backend, attend, *inputs(torch_backend.dtype, 9, 4), window=(None, 2))
    assert (lse[..., :3] == empty).all()
    assert np.isfinite(lse[..., 3:]).all()


@pytest.mark.parametrize("varlen", [False, True])
def test_the_signed_weights_give_the_result(torch_backend, varlen):
    q, k, v = map(torch_backend.put, inputs(torch_backend.dtype, 50, 140, batch=(2,)))
    if varlen:
        offsets = [torch_backend.put(offsets_of([n, n])) for n in (50, 140)]
        out, _, signed = fa2.flash_attn_varlen_func(
            *(x.flatten(0, 1) for x in (q, k, v)), *offsets, 50, 140, 0.25, None, True,
            return_attn_probs=True,
        )  # fmt: skip
    else:
        out, _, signed = fa2.flash_attn_func(q, k, v, 0.25, None, True, return_attn_probs=True)
    assert (signed.shape, signed.dtype) == ((2, 2, 128, 256), q.dtype)
    signed = signed[..., :50, :140].float()
    assert (signed.abs().amax(-1) == 1).all()
    assert float((signed < 0).sum() / (signed != 0).sum()) == pytest.approx(0.25, abs=0.02)
    weights = signed.clamp(0) / signed.abs().sum(-1, keepdim=True) / 0.75
    wanted = torch.einsum("bhqk,bkhd->bqhd", weights, v.float())
    tolerance = 2e-2 if torch_backend.on_gpu else 1e-5
    torch.testing.assert_close(out.view(wanted.shape).float(), wanted, atol=tolerance, rtol=0)


def test_packed_queries_over_pages(torch_backend):
    q, k, v = inputs(torch_backend.dtype, 40, 100)
    offsets, lengths = offsets_of([7, 33]), np.array([100, 61])
    caches, table = paged((k, v), lengths, 16)
    given = map(torch_backend.put, (q[0], *caches, offsets, offsets_of(lengths)))
    out = fa2.flash_attn_varlen_func(
        *given, 33, 100, causal=True, block_table=torch_backend.put(table)
    )
    reference.assert_matches(
        torch_backend.get(out), None, q[0], k, v, causal=True, cu_seqlens_q=offsets,
        kv_lengths=lengths,
    )  # fmt: skip


@pytest.mark.parametrize("packed", [False, True])
def test_used_lengths_and_chunks(torch_backend, packed):
    q, k, v = inputs(torch_backend.dtype, 40)
    used, offsets, options = np.array([33, 12], np.int32), None, {"q_lengths": 40}
    if packed:
        q, k, v = (x.reshape(80, 2, 64) for x in (q, k, v))
        offsets = torch_backend.put(offsets_of([40, 40]))
        options = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), offsets_of([40, 40]))

    def attend(*given):
        return fa3.flash_attn_varlen_func(
            *given, offsets, offsets, 40, 40, None, torch_backend.put(used), 0.1, True,
            attention_chunk=16, num_splits=3, pack_gqa=True, sm_margin=8, return_attn_probs=True,
        )  # fmt: skip

    check(
        torch_backend, attend, q, k, v, scale=0.1, causal=True, chunk=16, kv_lengths=used, **options
    )


@pytest.mark.parametrize("grouped", [False, True])
def test_version_3s_packed_heads(torch_backend, grouped):
    def attend(*given):
        qkv = torch.cat(given, 2) if grouped else torch.stack(given, 2)
        heads = 4 if grouped else None
        return fa3.flash_attn_qkvpacked_func(
            qkv, 0.3, True, num_heads_q=heads, return_attn_probs=True
        )

    given = inputs(torch_backend.dtype, 30, heads=4, kv_heads=2 if grouped else 4)
    check(torch_backend, attend, *given, scale=0.3, causal=True)


@pytest.mark.parametrize("adjacent", [False, True])
def test_qv(torch_backend, adjacent, monkeypatch):
    q, k, _ = inputs(torch_backend.dtype, 2, 90, heads=8, kv_heads=1, dim=576)
    query, cache = torch_backend.put(q), torch_backend.put(k)
    v, rest = (x if adjacent else x.clone() for x in cache.split([512, 64], -1))
    joined, cat = [], torch.cat
    monkeypatch.setattr(torch, "cat", lambda *x: joined.append(x) or cat(*x))
    out = fa3.flash_attn_with_kvcache(query[..., 512:], rest, v, qv=query[..., :512], causal=True)
    assert len(joined) == (1 if adjacent else 2)
    reference.assert_matches(torch_backend.get(out), None, q, k, k[..., :512], causal=True)


@pytest.mark.parametrize(
    "with_a_head", [lambda x: x.unsqueeze(-2), lambda x: x.view(-1, 16, 1, x.shape[-1])]
)
def test_qv_reads_a_servers_latent_cache_in_place(torch_backend, with_a_head, monkeypatch):
    q, k, _ = inputs(torch_backend.dtype, 1, 90, heads=8, kv_heads=1, dim=576)
    lengths = np.int32([90, 33])
    (pages,), table = paged([k], lengths, 16)
    query, cache, table, used = torch_backend.put_all(q, pages[:, :, 0], table, lengths)
    calls, launch = [], anyattn._core.launch
    monkeypatch.setattr(anyattn._core, "launch", lambda *x: calls.append(x[1]) or launch(*x))
    out = fa3.flash_attn_with_kvcache(
        query[..., 512:], with_a_head(cache[..., 512:]), with_a_head(cache[..., :512]),
        qv=query[..., :512], page_table=table, cache_seqlens=used,
    )  # fmt: skip
    assert [(x["k"].data_ptr(), "v" in x) for x in calls] == [(cache.data_ptr(), False)]
    reference.assert_matches(torch_backend.get(out), None, q, k, k[..., :512], kv_lengths=lengths)


def test_float8_with_descales(torch_backend):
    q, k, v = (torch_backend.put(x).to(torch.float8_e4m3fn) for x in inputs("float32", 40))
    descales = torch_backend.put(abs(randn((3, 2, 2), "float32")) + 0.5)
    out = fa3.flash_attn_func(q.requires_grad_(), k, v, None, True, None, *descales)
    real = (x.float() * s[:, None, :, None] for x, s in zip((q, k, v), descales, strict=True))
    wanted, _ = reference.attention(*map(torch_backend.get, real), causal=True)
    assert out.dtype == torch.bfloat16
    assert np.linalg.norm(torch_backend.get(out.float()) - wanted) < 0.01 * np.linalg.norm(wanted)


def turned(x, positions, cos, sin, interleaved):
    """x is [..., heads, dim] and positions [...]."""
    pairs = np.arange(cos.shape[1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    result, (c, s) = x.astype(np.float64), (y[positions][..., None, :] for y in (cos, sin))
    a, b = result[..., first], result[..., second]
    result[..., first], result[..., second] = a * c - b * s, a * s + b * c
    return result.astype(x.dtype)


ANGLES = randn((80, 16), "float32").astype(np.float64)
COS, SIN = (f(ANGLES).astype(np.float32) for f in (np.cos, np.sin))


@pytest.mark.parametrize("page_size", [None, 8])
@pytest.mark.parametrize("rows", [None, np.array([3, 0], np.int32)], ids=["all rows", "some"])
@pytest.mark.parametrize(
    ("module", "given"),
    [
        (fa2, {"causal": True}),
        (fa2, {"rotary_interleaved": False}),
        (fa2, {"window_size": (9, 1), "num_splits": 2}),
        (fa2, {"window_size": (64, -1)}),
        (fa3, {"attention_chunk": 8, "rotary_seqlens": np.array([70, 2], np.int32)}),
        (fa3, {"causal": True, "cu_seqlens_q": offsets_of([3, 3]), "max_seqlen_q": 3}),
        (fa3, {"cu_seqlens_q": offsets_of([3, 3]), "cu_seqlens_k_new": offsets_of([5, 5])}),
    ],
    ids=lambda x: " ".join(x) if isinstance(x, dict) else x.__name__[15:],
)
def test_rotate_append_and_attend(torch_backend, module, given, rows, page_size):
    q, k, v = inputs(torch_backend.dtype, 3, 5, heads=4, kv_heads=2)
    whole = [randn((4, 64, 2, 64), torch_backend.dtype, seed) for seed in (7, 8)]
    lengths, padding = np.array([59, 20], np.int32), np.array([0, 6], np.int32)
    caches, table = paged(whole, [64] * 4, page_size) if page_size else (whole, None)
    caches = [torch_backend.put(x) for x in caches]
    arguments = {"q": q, "k": k, "v": v, "rotary_cos": COS, "rotary_sin": SIN, **given}
    for offsets, names in (("cu_seqlens_q", "q"), ("cu_seqlens_k_new", "kv")):
        arguments |= {n: np.concatenate(arguments[n]) for n in names if offsets in given}
    arguments |= {"cache_seqlens": lengths, "cache_leftpad": padding, "cache_batch_idx": rows}
    if page_size:
        arguments["block_table" if module is fa2 else "page_table"] = table[
            : 2 if rows is None else 4
        ]
    out, _, *rest = module.flash_attn_with_kvcache(
        k_cache=caches[0], v_cache=caches[1], return_softmax_lse=True,
        **torch_backend.put_options(arguments),
    )  # fmt: skip
    assert [x.numel() for x in rest] == [0, 0] * (module is fa3)

    window = {(9, 1): (9, 1)}.get(given.get("window_size"))
    masks = {"causal": "causal" in given, "window": window, "chunk": given.get("attention_chunk")}
    first = given.get("rotary_seqlens", lengths)[:, None]
    angles = COS, SIN, given.get("rotary_interleaved", True)
    q = turned(q, first + np.arange(3) * any(masks.values()), *angles)
    mine = np.arange(2) if rows is None else rows
    new = mine[:, None], lengths[:, None] + np.arange(5)
    whole[0][new], whole[1][new] = turned(k, first + np.arange(5), *angles), v
    for cache, wanted in zip(map(torch_backend.get, caches), whole, strict=True):
        found = cache[table].reshape(wanted.shape) if page_size else cache
        np.testing.assert_allclose(found.astype(float), wanted.astype(float), atol=1e-6, rtol=2**-7)
    reference.assert_matches(
        torch_backend.get(out).reshape(q.shape), None, q, whole[0][mine], whole[1][mine],
        kv_lengths=lengths + 5, kv_starts=padding, **masks,
    )  # fmt: skip


def test_prefill_that_fills_the_cache(torch_backend):
    q, k, v = inputs(torch_backend.dtype, 20)
    given = [torch_backend.put(x) for x in (q, 0 * k, 0 * v, k, v)]
    out = fa2.flash_attn_with_kvcache(
        given[0].requires_grad_(), *given[1:], cache_seqlens=0, causal=True
    )
    assert not out.requires_grad
    reference.assert_matches(torch_backend.get(out), None, q, k, v, causal=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["k"], "k is given without v"),
        (["k", "v"], "k is given without cache_seqlens"),
        (["rotary_cos", "rotary_sin"], "rotary_cos is given without k"),
    ],
)
def test_an_argument_that_would_go_unused_is_refused(arguments, message):
    x = torch.zeros(1, 2, 1, 8)
    with pytest.raises(ValueError, match=message):
        fa3.flash_attn_with_kvcache(x, x, x, **dict.fromkeys(arguments, x))


def test_the_two_caches_may_be_one_buffer_a_page_apart():
    pages = torch.randn(7, 4, 2, 8)
    q, k, v = torch.randn(3, 2, 1, 2, 8)
    where = {"cache_seqlens": torch.tensor([5, 2]), "block_table": torch.tensor([[4, 0], [2, 2]])}
    k_cache, v_cache = pages[:-1].clone(), pages[1:].clone()
    wanted = fa2.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, **where)
    assert torch.equal(fa2.flash_attn_with_kvcache(q, pages[:-1], pages[1:], k, v, **where), wanted)
    assert torch.equal(pages[:-1:2], k_cache[::2])
    assert torch.equal(pages[1::2], v_cache[::2])


@pytest.mark.parametrize("splits", [0, 1, 3])
def test_num_splits_is_passed_on_for_any_number_of_queries(kernels_run, splits):
    x, offsets = torch.zeros(1, 40, 2, 8), torch.tensor([0, 40])
    fa2.flash_attn_with_kvcache(x, x, x, num_splits=splits)
    fa3.flash_attn_with_kvcache(x, x, x, num_splits=splits)
    fa3.flash_attn_func(x, x, x, num_splits=splits)
    fa3.flash_attn_varlen_func(x[0], x[0], x[0], offsets, offsets, 40, 40, num_splits=splits)
    assert ["num_splits" in names for names in kernels_run] == [splits > 0] * 4


@pytest.mark.parametrize("cached", [False, True])
def test_one_split_makes_a_row_independent_of_its_neighbour(torch_cuda, cached):
    given = inputs("bfloat16", 41, 19802, heads=7, kv_heads=1, dim=128)
    q, k, v = map(torch_cuda.put, given)

    def decoded(prefill):
        rows, offsets = q[0, : 1 + prefill], torch_cuda.put(offsets_of([1, prefill]))
        lengths = torch_cuda.put(np.array([19802, prefill], np.int32))
        if cached:
            return fa3.flash_attn_with_kvcache(
                rows, k, v, cache_seqlens=lengths, cu_seqlens_q=offsets, max_seqlen_q=prefill,
                causal=True, num_splits=1,
            )[0]  # fmt: skip
        return fa3.flash_attn_varlen_func(
            rows, k, v, offsets, None, prefill, None, seqused_k=lengths, causal=True, num_splits=1
        )[0]

    assert torch.equal(decoded(9), decoded(40))


@pytest.mark.parametrize(
    ("module", "form"),
    [
        (fa2, "paged"),
        (fa2, "read"),
        (fa2, "dense"),
        (fa3, "paged"),
        (fa3, "dense"),
        (fa3, "packed"),
    ],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_a_sequence_that_overflows_its_cache_shows(torch_backend, module, form):
    """Each cache holds 256 tokens. The first sequence fills its own, and the second has 257."""
    q, k, v = map(torch_backend.put, inputs(torch_backend.dtype, 1))
    caches = [torch_backend.put(x) for x in inputs(torch_backend.dtype, 256)[1:]]
    lengths = torch_backend.put(np.array([255, 256], np.int32))
    given = {"cache_seqlens": lengths + 1} if form == "read" else {"k": k, "v": v}
    if form != "dense":
        table = torch_backend.put(np.array([[1], [0]], np.int32))
        given["block_table" if module is fa2 else "page_table"] = table
    if form == "packed":
        q, given["cu_seqlens_q"] = q[:, 0], torch_backend.put(offsets_of([1, 1]))

    def step():
        return module.flash_attn_with_kvcache(q, *caches, **{"cache_seqlens": lengths} | given)

    if not torch_backend.on_gpu:
        with pytest.raises(ValueError, match="kv_lengths has 257, for sequence 1"):
            step()
        return
    eager, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # in which any wait for the device would fail
        captured = step()
    graph.replay()
    for out in eager, captured:
        assert out[0].isfinite().all()
        assert out[1].isnan().all()


def test_scheduler_metadata_can_be_passed_back(torch_backend):
    q, k, v = map(torch_backend.put, inputs(torch_backend.dtype, 1, 30))
    lengths = torch_backend.put(np.array([30, 4], np.int32))
    metadata = fa3.get_scheduler_metadata(2, 1, 30, 2, 2, 64, lengths)
    out = fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, scheduler_metadata=metadata)
    assert metadata.dtype == torch.int32
    assert torch.equal(out, anyattn.attention(q, k, v, kv_lengths=lengths))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_combine(torch_backend, dtype):
    outs, lses = (torch_backend.put(randn((5, 2, 7, 3, *x), "float32")) for x in ([64], []))
    lses[1:3, 0] = -torch.inf
    out, lse = fa3.flash_attn_combine(outs, lses, out_dtype=dtype)
    torch.testing.assert_close(lse, lses.logsumexp(0))
    torch.testing.assert_close(out, (lses.softmax(0)[..., None] * outs).sum(0).to(dtype))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("packed", [False, True])
def test_rotary_embedding(torch_backend, packed, interleaved, inplace):
    x, arriving = (randn((2, 9, 3, 40), "float32", seed) for seed in (1, 2))
    starts = np.array([50, 3], np.int32)
    leaf = torch_backend.put(x).requires_grad_()
    given = (leaf.flatten(0, 1) if packed else leaf) * 1
    rest = [torch_backend.put(y) for y in (COS, SIN, starts, offsets_of([9, 9]))]
    out = apply_rotary_emb(
        given, *rest[:2], interleaved, inplace, rest[2], rest[3] if packed else None
    )
    assert (out is given) == inplace
    out.backward(torch_backend.put(arriving).view(out.shape))
    positions = starts[:, None] + np.arange(9)
    for found, source, sin in ((out.view(x.shape), x, SIN), (leaf.grad, arriving, -SIN)):
        wanted = turned(source, positions, COS, sin, interleaved)
        np.testing.assert_allclose(torch_backend.get(found), wanted, atol=1e-6)


def test_padding_helpers():
    x = torch.arange(8.0).view(2, 4, 1).requires_grad_()
    mask, unused = torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]]), torch.tensor([[0, 0, 1, 0], [0] * 4])
    rows, indices, offsets, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert rows[:, 0].tolist() == indices.tolist() == [0, 1, 2, 5, 6, 7]
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 3, 6], 3, [2, 3])
    assert offsets.dtype == used.dtype == torch.int32
    padded = bert_padding.pad_input(rows, indices, 2, 4)
    assert torch.equal(padded, x * (mask + unused)[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0][..., 0], (mask + unused).float())

    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)
    some, whole = bert_padding.index_first_axis_residual(x, torch.tensor([1]))
    assert torch.autograd.grad(some.sum() + whole.sum(), x)[0][:, 0, 0].tolist() == [1, 2]
    assert bert_padding.rearrange(x, "b s d -> s b d").shape == (4, 2, 1)


def test_compiles_whole(torch_backend):
    def step(q, k, v, k_cache, v_cache, cos, sin, lengths):
        out = fa2.flash_attn_func(apply_rotary_emb(q, cos, sin), k, v, causal=True)
        return fa3.flash_attn_with_kvcache(out, k_cache, v_cache, k, v, None, cos, sin, lengths)

    arrays = *inputs(torch_backend.dtype, 5), *inputs(torch_backend.dtype, 20)[1:], COS, SIN
    eager, compiled = (
        f(*map(torch_backend.put, (*arrays, np.array([3, 9], np.int32))))
        for f in (step, torch.compile(step, fullgraph=True, backend="aot_eager"))
    )
    assert torch.equal(eager, compiled)

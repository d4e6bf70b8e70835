"""`append_kv`, against a loop over the tokens."""

import anyattn
import ml_dtypes
import numpy as np
import pytest
from backends import Backend, inputs, offsets_of, randn

FLOAT8 = ml_dtypes.float8_e4m3fn


def append(backend, k_cache, v_cache, k, v, **options):
    given = [None if x is None else backend.put(x.copy()) for x in (k_cache, v_cache)]
    results = anyattn.append_kv(
        *given,
        backend.put(k),
        None if v is None else backend.put(v),
        **backend.put_options(options),
    )
    assert all(a is b for a, b in zip(given, results, strict=True)) or not backend.has_views
    return [None if x is None else backend.get(x) for x in results]


def check(backend, caches, k, v, places, **options):
    """`places` maps the index of each token that is written to that of its place."""
    for got, cache, new in zip(
        append(backend, *caches, k, v, **options), caches, (k, v), strict=True
    ):
        wanted = cache.copy()
        for token, place in places.items():
            wanted[place] = new[token]
        np.testing.assert_array_equal(got.astype(float), wanted.astype(float))


def new_and_caches(dtype, tokens, shape, dim=64, value_dim=40, batch=(3,)):
    _, k, v = inputs(dtype, 1, tokens, 2, 2, dim, value_dim, batch)
    return [randn((*shape, 2, x), dtype, 9) for x in (dim, value_dim)], k, v


@pytest.mark.parametrize("dim", [64, 59])
def test_contiguous_caches_drop_what_does_not_fit(backend, dim):
    starts = np.array([0, 17, 2**31 - 3], np.int32)
    places = {(b, i): (b, s + i) for b, s in enumerate([0, 17]) for i in range(5) if s + i < 20}
    for dtype in backend.dtypes:
        check(backend, *new_and_caches(dtype, 5, (3, 20), dim), places, starts=starts)


@pytest.mark.parametrize("batch", [(), (2, 3, 2), (0,)], ids=str)
def test_any_batch_rank(backend, batch):
    starts = np.array([4, 1], np.int32).reshape(2, 1, 1) if len(batch) == 3 else 4
    each = np.broadcast_to(starts, batch)
    places = {(*b, i): (*b, each[b] + i) for b in np.ndindex(*batch) for i in range(2)}
    given = new_and_caches(backend.dtype, 2, (*batch, 7), batch=batch)
    check(backend, *given, places, starts=starts)


@pytest.mark.parametrize("page_size", [1, 16, 24])
def test_ragged_tokens_into_pages(backend, page_size):
    counts, starts = [30, 0, 1, 9], [5, 3, 47, 44]
    offsets = offsets_of(counts) + 2  # with tokens before the first and after the last
    table = (
        np.random.default_rng(0).permutation(4 * 48 // page_size).astype(np.int32).reshape(4, -1)
    )
    places = {
        offsets[b] + i: (table[b, (s + i) // page_size], (s + i) % page_size)
        for b, s in enumerate(starts)
        for i in range(counts[b])
        if s + i < 48
    }
    given = new_and_caches(backend.dtype, 45, (table.size, page_size), batch=())
    check(backend, *given, places, starts=starts, page_table=table, cu_seqlens=offsets)


def test_slots(backend):
    slots = np.array([[7, -1], [119, 120], [-50, 0]], np.int32)
    places = {(0, 0): (0, 7), (1, 0): (4, 23), (2, 1): (0, 0)}
    check(backend, *new_and_caches(backend.dtype, 2, (5, 24)), places, slots=slots)


def test_keys_alone_into_another_type(backend):
    (cache, _), k, _ = new_and_caches("float32", 4, (3, 4))
    got, none = append(backend, cache.astype(np.float16), None, k, None, starts=0)
    assert none is None
    np.testing.assert_array_equal(got, k.astype(np.float16))


def test_views_of_one_fused_cache(viewing_backend):
    _, k, v = new_and_caches(viewing_backend.dtype, 3, (3, 8), 32, 32)
    fused = viewing_backend.put(np.zeros((3, 2, 8, 32, 2), k.dtype))
    views = [fused[..., i].swapaxes(1, 2) for i in range(2)]
    anyattn.append_kv(*views, viewing_backend.put(k), viewing_backend.put(v), starts=5)
    wanted = np.zeros((3, 8, 2, 32, 2))
    wanted[:, 5:] = np.stack([k, v], -1)
    np.testing.assert_array_equal(viewing_backend.get(fused).astype(float), wanted.swapaxes(1, 2))


@pytest.mark.parametrize("pairs", [32, 13])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("by_slots", [False, True])
def test_rotary(backend, pairs, interleaved, by_slots):
    caches, k, v = new_and_caches(backend.dtype, 4, (3, 20))
    starts = np.array([0, 16, 7], np.int32)
    positions = starts[:, None] + np.arange(4, dtype=np.int32)
    angles = randn((20, pairs), "float32")
    slots = 20 * np.arange(3, dtype=np.int32)[:, None] + positions if by_slots else None
    options = {"rotary": (np.cos(angles), np.sin(angles)), "rotary_interleaved": interleaved}
    got = append(backend, *caches, k, v, starts=starts, slots=slots, **options)
    k_got, v_got = (x[np.arange(3)[:, None], positions].astype(float) for x in got)

    wanted = k.astype(float)
    real, imaginary = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = (wanted[..., real] + 1j * wanted[..., imaginary]) * np.exp(
        1j * angles[positions, None]
    )
    wanted[..., real], wanted[..., imaginary] = turned.real, turned.imag
    np.testing.assert_allclose(k_got, wanted, rtol=float(ml_dtypes.finfo(k.dtype).eps), atol=1e-6)
    np.testing.assert_array_equal(v_got, v.astype(float))


def test_float8_rounds_to_nearest_and_saturates(backend):
    k = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(2, -1, 2, 64)
    descales = np.array([[1, 0.3], [64, 2**-12]], np.float32)
    cache = np.zeros(k.shape, FLOAT8)
    got = append(backend, cache, cache, k, k, starts=0, k_descale=descales, v_descale=0.5)
    for stored, descale in zip(got, (descales[:, None, :, None], 0.5), strict=True):
        with np.errstate(invalid="ignore"):
            wanted = np.clip(k.astype(np.float32) / descale, -448, 448).astype(FLOAT8)
        np.testing.assert_array_equal(stored.astype(np.float32), wanted.astype(np.float32))


@pytest.mark.parametrize(
    ("change", "text", "written"),
    [
        ({"page_table": [[0, 1], [2, 4]]}, "page_table has 4, for sequence 1's page 1", 3),
        ({"page_table": [[0, 1], [2, -1]]}, "page_table has -1", 3),
        ({"starts": [3, -1]}, "starts has -1, for sequence 1", 2),
        ({"cu_seqlens": [0, 2, -(2**63)]}, r"cu_seqlens\[2\]", 2),
    ],
)
def test_bad_values_are_named_or_dropped(torch_backend, change, text, written, monkeypatch):
    options = {"starts": 3, "page_table": [[0, 1], [2, 3]], "cu_seqlens": [0, 2, 4]} | change
    k = torch_backend.put(np.ones((4, 1, 8), np.float32))
    memory = k.new_zeros((6, 4, 1, 8))
    if torch_backend.on_gpu:
        anyattn.append_kv(memory[1:5], None, k, None, **options)
        assert memory.sum() == memory[1:5].sum() == 8 * written
        memory.zero_()
        monkeypatch.setenv("ANYATTN_CHECK", "1")
    with pytest.raises(ValueError, match=text):
        anyattn.append_kv(memory[1:5], None, k, None, **options)
    assert memory.sum() == 0


ANGLES = np.zeros((5, 4), np.float32)


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"starts": None}, ValueError, "neither starts nor slots"),
        ({"starts": [1, 2]}, ValueError, r"starts has shape \(2,\)"),
        ({"starts": 1.5}, TypeError, "starts is 1.5"),
        ({"v": None}, ValueError, "only one of v and v_cache"),
        ({"v": np.zeros((3, 2, 2, 8))}, ValueError, r"v_cache has shape .* must be \(3, 9, 2, 8\)"),
        ({"k": np.zeros((3, 2, 2, 64), int)}, TypeError, "k is int64"),
        ({"k_cache": np.broadcast_to(0.0, (3, 9, 2, 64))}, ValueError, "k_cache is read-only"),
        ({"slots": np.zeros((3, 2), int)}, ValueError, "only the rotary positions"),
        ({"slots": [1, 2], "starts": None}, ValueError, r"must be \(3, 2\), a slot for each"),
        ({"cu_seqlens": [0, 2]}, ValueError, "total tokens"),
        ({"k_descale": 2.0}, ValueError, "only float8 has a descale"),
        (
            {"k_cache": np.zeros((3, 9, 2, 64), ml_dtypes.float8_e4m3fn), "k_descale": 1e-50},
            ValueError,
            "within float32's range",
        ),
        ({"rotary": ANGLES}, TypeError, r"a pair \(cos, sin\)"),
        ({"rotary": (np.zeros((9, 64)),) * 2}, ValueError, "at most 32 pairs"),
        (
            {"rotary": (ANGLES, ANGLES), "starts": 4},
            ValueError,
            "position 5, but rotary has only 5",
        ),
    ],
)
def test_errors(change, error, text):
    (k_cache, v_cache), k, v = new_and_caches("float32", 2, (3, 9))
    with pytest.raises(error, match=text):
        anyattn.append_kv(
            **{"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "starts": 0} | change
        )


def test_the_new_tokens_may_not_lie_in_the_cache():
    cache = randn((1, 9, 2, 8), "float32")
    with pytest.raises(ValueError, match="k_cache overlaps k"):
        anyattn.append_kv(cache, None, cache[:, :3], None, starts=1)


def test_many_tokens_on_several_threads():
    caches, k, v = new_and_caches("float32", 3000, (3, 3000))
    for got, wanted in zip(append(Backend(), *caches, k, v, starts=0), (k, v), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_torch_compiles_a_decoding_step(torch_backend):
    torch = torch_backend.torch

    def step(k_cache, v_cache, q, k, v, lengths):
        anyattn.append_kv(k_cache, v_cache, k, v, starts=lengths)
        return anyattn.attention(q, k_cache, v_cache, kv_lengths=lengths + 1)

    def results(function):
        caches, k, v = new_and_caches(torch_backend.dtype, 1, (3, 20))
        given = [torch_backend.put(x) for x in (*caches, k, k, v, np.array([0, 7, 19]))]
        return function(*given), given[:2]

    torch.testing.assert_close(
        results(torch.compile(step, fullgraph=True)), results(step), rtol=0, atol=0
    )
    k = torch.zeros(1, 1, 8, requires_grad=True)
    with pytest.raises(ValueError, match="no gradient, and k needs one"):
        anyattn.append_kv(torch.zeros(4, 1, 8), None, k, None, starts=0)


def test_jax_writes_in_place_only_into_a_donated_cache(jax_backend):
    (before, _), k, _ = new_and_caches("float32", 2, (3, 9))
    cache, k = jax_backend.put(before) + 0, jax_backend.put(k)

    def step(cache, k):
        return anyattn.append_kv(cache, None, k, None, starts=7)[0]

    wanted = np.concatenate([before[:, :7], k], 1)
    np.testing.assert_array_equal(step(cache, k), wanted)
    np.testing.assert_array_equal(jax_backend.jax.vmap(step)(cache, k), wanted)
    np.testing.assert_array_equal(np.array(cache + 0), before)
    address = cache.unsafe_buffer_pointer()
    after = jax_backend.jax.jit(step, donate_argnums=0)(cache, k)
    assert after.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(after, wanted)


def test_jax_scans_over_the_layers_caches(jax_backend):
    (before, _), k, _ = new_and_caches("float32", 2, (3, 9))

    def layer(_, given):
        cache, k = given
        return None, anyattn.append_kv(cache, cache, k, k, starts=7)

    _, caches = jax_backend.jax.lax.scan(layer, None, (jax_backend.put(before), jax_backend.put(k)))
    for cache in caches:
        np.testing.assert_array_equal(cache, np.concatenate([before[:, :7], k], 1))


def test_pytorch_maps(torch_backend):
    (before, _), k, _ = new_and_caches("float32", 2, (3, 9))
    cache = torch_backend.put(before)
    torch_backend.torch.vmap(lambda cache, k: anyattn.append_kv(cache, None, k, None, starts=7)[0])(
        cache, torch_backend.put(k)
    )
    np.testing.assert_array_equal(torch_backend.get(cache), np.concatenate([before[:, :7], k], 1))

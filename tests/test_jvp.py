"""Forward mode, against central differences of the formula in float64."""

import anyattn
import numpy as np
import pytest
import reference
from anyattn._check import accuracy
from backends import coin, inputs, key_lists, offsets_of, paged, randn
from cases import each_option, every_option

STEP = 1e-5


def tangents_of(*arrays):
    return [
        None if x is None else randn(x.shape, x.dtype.name, 7 + i) for i, x in enumerate(arrays)
    ]


def differences(primals, tangents, **options):
    def at(step):
        moved = (
            x if t is None else x.astype(float) + step * t.astype(float)
            for x, t in zip(primals, tangents, strict=True)
        )
        return [np.nan_to_num(x, neginf=0) for x in reference.attention(*moved, **options)]

    return [(a - b) / (2 * STEP) for a, b in zip(at(STEP), at(-STEP), strict=True)]


def assert_close(found, wanted, dtype):
    step, error = max(accuracy.EPSILON[dtype], 3e-6), abs(found.astype(float) - wanted)
    assert found.shape == wanted.shape
    assert error.max(initial=0) <= 4 * step * abs(wanted).max(initial=0)
    assert np.linalg.norm(error) <= 1.5 * step * np.linalg.norm(wanted)


def check(backend, q, k, v, tangents=None, **options):
    tangents = tangents or tangents_of(q, k, v)
    (out, lse), found = anyattn.attention_jvp(
        *backend.put_all(q, k, v),
        tangents=backend.put_all(*tangents),
        return_lse=True,
        **backend.put_options(options),
    )
    assert [x.dtype for x in found] == [out.dtype, lse.dtype]
    options.pop("out_dtype", None)
    reference.assert_matches(backend.get(out), backend.get(lse), q, k, v, **options)
    for got, wanted in zip(found, differences((q, k, v), tangents, **options), strict=True):
        assert_close(backend.get(got), wanted, q.dtype.name)


def test_every_framework_and_type(backend):
    for dtype in backend.dtypes:
        check(backend, *inputs(dtype, 150, 333, 6, 2, value_dim=40), causal=True)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("name", [*each_option("float32", (), 1, 1, 1), "all"])
def test_with_each_option(kernels, name, dim):
    sizes = kernels.dtype, (2,), 4, 200, 300
    options = every_option(*sizes) if name == "all" else each_option(*sizes)[name]
    check(kernels, *inputs(kernels.dtype, 200, 300, 4, 2, dim), **options)


@pytest.mark.parametrize(
    ("dim", "value_dim"), [(1, 1), (27, 64), (80, 72), (128, 128), (192, 128), (576, 512)]
)
def test_head_sizes_with_nan_in_the_padding(card, dim, value_dim):
    for dtype in card.dtypes:
        q, k, v = inputs(dtype, 277, 301, 2, 1, dim, value_dim)
        tq, tk, tv = tangents = tangents_of(q, k, v)
        for x in (q, tq):
            x[1, 61:] = np.nan
        for x in (k, v, tk, tv):
            x[1, 199:] = x[1, :70] = x[0, :3] = np.nan
        lengths = {"q_lengths": [277, 61], "kv_lengths": [301, 199], "kv_starts": [3, 70]}
        check(card, q, k, v, tangents, causal=True, **lengths)


@pytest.mark.parametrize(
    "options",
    [
        {"window": (20, 7)},
        {"causal": True, "q_offset": np.int32([-70, 90])},
        {"scale": -0.2},
        {"out_dtype": "float32"},
        {"mask": coin((2, 1, 130, 260), 0.02)},
        {"mask": np.arange(260) // 64 % 3 == 0},
    ],
    ids=lambda x: next(iter(x)),
)
def test_other_options(kernels, options):
    check(kernels, *inputs(kernels.dtype, 130, 260), **options)


def test_packed_sequences(kernels):
    offsets = {
        "cu_seqlens_q": offsets_of([9, 0, 228, 5]) + 2,
        "cu_seqlens_k": offsets_of([21, 5, 361, 0]),
    }
    check(kernels, *inputs(kernels.dtype, 250, 390, 4, 2, batch=()), causal=True, **offsets)


def test_more_tiles_than_workers(gpu):
    check(gpu, *inputs("bfloat16", 140, 200, 10, 5, batch=(2 if gpu.is_emulated else 20,)))


@pytest.mark.parametrize("given", ["q", "k", "v", "qv", ""])
def test_a_tangent_of_none_is_zeros(kernels, given):
    primals = inputs(kernels.dtype, 70, 140)
    every = zip("qkv", tangents_of(*primals), strict=True)
    check(kernels, *primals, [x if name in given else None for name, x in every])


def test_latent_and_broadcast_keys(kernels):
    q, k, v = inputs(kernels.dtype, 70, 140, 4, 1, 96)
    check(kernels, q, k, None, v_dim=64, causal=True)
    check(kernels, q, k[:1], v[:1])


def test_any_layout(viewing_backend):
    primals = inputs(viewing_backend.dtype, 70, 90, dim=24)
    check(viewing_backend, *primals, [x.T.copy().T for x in tangents_of(*primals)])


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"keys": 0}, {"batch": (2, 0)}], ids=str)
def test_empty_axes(backend, sizes):
    check(backend, *inputs(backend.dtype, **{"queries": 5, "keys": 7} | sizes))


def test_what_it_lacks_is_refused_by_name():
    q, k, v = inputs("float32", 4, 16)
    caches, table = paged([k, v], [16, 16], 8)
    for name, given, options in (
        ("indices", (k, v), {"indices": key_lists((2, 4, 1, 3), 16)}),
        ("draft_mask", (k, v), {"draft_mask": coin((4, 4))}),
        ("page_table", caches, {"page_table": table, "kv_lengths": 16}),
    ):
        with pytest.raises(anyattn.UnsupportedError, match=f"with {name} has no forward mode"):
            anyattn.attention_jvp(q, *given, tangents=(q, None, None), **options)


@pytest.mark.parametrize(
    ("tangents", "options", "error", "message"),
    [
        (lambda q, k: (k, None, None), {}, ValueError, "tq has shape"),
        (lambda q, k: (q, k.astype(np.float16), None), {}, TypeError, "tk is float16"),
        (lambda q, k: (q, k), {}, TypeError, "tangents must be"),
        (lambda q, k: (q, k, k), {"v_dim": 8}, ValueError, "with v_dim it is the start of tk"),
        (lambda q, k: (q, k, k), {"dropout": 0.1}, ValueError, "dropout needs a seed"),
    ],
)
def test_bad_arguments(tangents, options, error, message):
    q, k, v = inputs("float32", 4, 16)
    with pytest.raises(error, match=message):
        anyattn.attention_jvp(
            q, k, None if "v_dim" in options else v, tangents=tangents(q, k), **options
        )

"""A GPU's backward pass with `indices`, alone: out and lse come from the CPU."""

import anyattn
import numpy as np
import pytest
import reference
from anyattn._check.formula import listed
from backends import Backend, arriving, coin, inputs, offsets_of, randn, selecting
from cases import each_option

OPTIONS = ["bias", "mask", "key_range", "softcap", "alibi", "sinks", "chunk"]


def gradients(gpu, dout, q, k, v, **options):
    out, lse = Backend().attention(q, k, v, **options)
    given = gpu.put_all(dout, q, k, v, out, lse)
    found = anyattn.attention_backward(*given, **gpu.put_options(options))
    return [gpu.get(x) for x in found if x is not None]


def check(gpu, q, k, v, **options):
    dout = arriving(q, v, options.get("v_dim"))
    found = gradients(gpu, dout, q, k, v, **options)
    reference.assert_gradients_match(found, dout, q, k, v, **options)
    return found


@pytest.mark.parametrize("lists", [1, 2, 6])
@pytest.mark.parametrize(
    "block_size", [(1, 1), (1, 4), (1, 128), (64, 64), (7, 3), (5, 100), (1000, 1000)], ids=str
)
@pytest.mark.parametrize("dim", [32, 136])
def test_block_sizes(gpu, dim, block_size, lists):
    q, k, v = inputs("bfloat16", 70, 150, 6, 2, dim, batch=(1,))
    check(gpu, q, k, v, causal=True, **selecting(q, k, block_size, lists, share=0.5))


@pytest.mark.parametrize(
    ("dtype", "dim", "value_dim"),
    [
        ("float16", 128, 72),
        ("float16", 256, 256),
        ("bfloat16", 59, 21),
        ("bfloat16", 320, 264),
        ("float32", 40, 136),
    ],
)
def test_types_and_head_sizes(gpu, dtype, dim, value_dim):
    q, k, v = inputs(dtype, 20, 90, 4, 2, dim, value_dim)
    check(gpu, q, k, v, **selecting(q, k, (3, 2), 2, share=0.5))


@pytest.mark.parametrize(("dim", "v_dim"), [(96, 64), (192, 128), (576, 512)])
def test_values_in_keys(gpu, dim, v_dim):
    q, k, _ = inputs("bfloat16", 9, 80, 16, 1, dim, batch=(1,))
    check(gpu, q, k, None, v_dim=v_dim, **selecting(q, k, (1, 1), share=0.5))


@pytest.mark.parametrize(
    ("dim", "block_size", "lists"), [(32, (1, 1), 1), (32, (40, 16), 2), (136, (1, 4), 4)], ids=str
)
@pytest.mark.parametrize("name", [*OPTIONS, "all", "mask of keys"])
def test_each_option(gpu, name, dim, block_size, lists):
    each = each_option("bfloat16", (2,), 4, 45, 100)
    each["all"] = {key: x for option in OPTIONS for key, x in each[option].items()}
    each["mask of keys"] = {"mask": coin((2, 1, 1, 100))}
    q, k, v = inputs("bfloat16", 45, 100, 4, 2, dim)
    check(gpu, q, k, v, **each[name], **selecting(q, k, block_size, lists, 0.7))


@pytest.mark.parametrize("shape", [(1, 1, 30, 50), (2, 2, 1, 50), (1, 2, 30, 1)], ids=str)
def test_a_broadcast_bias(gpu, shape):
    q, k, v = inputs("bfloat16", 30, 50, dim=16)
    check(gpu, q, k, v, bias=randn(shape, "float32"), **selecting(q, k, (5, 8), 2, share=0.5))


@pytest.mark.parametrize(("dim", "block_size"), [(32, (1, 1)), (136, (16, 8))], ids=str)
def test_padding(gpu, dim, block_size):
    q, k, v = inputs("bfloat16", 50, 120, 4, 2, dim)
    q[1, 33:] = k[0, :11] = v[0, :11] = k[1, 77:] = v[1, 77:] = np.nan
    check(
        gpu, q, k, v, q_lengths=[50, 33], kv_lengths=[120, 77], kv_starts=[11, 0],
        q_offset=[60, 45], window=(40, 3), alibi_slopes=[0.1, 0.2, 0.3, 0.4],
        **selecting(q, k, block_size, 2, 0.7),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("heads", "dim", "block_size"),
    [(4, 32, (1, 1)), (4, 136, (1, 4)), (4, 32, (16, 64)), (32, 32, (1, 64))],
    ids=str,
)
def test_keys_that_no_list_names(gpu, heads, dim, block_size):
    queries = 2 + block_size[0]
    q, k, v = inputs("bfloat16", queries, 700, heads, 2, dim)
    options = selecting(q, k, block_size, 2, 0.02)
    padding = ~listed(options["indices"], block_size, 2, queries, 700).any(-2).swapaxes(-1, -2)
    k[padding] = v[padding] = np.nan
    _, dk, dv = check(gpu, q, k, v, **options)
    assert not dk[padding].any()
    assert not dv[padding].any()


@pytest.mark.parametrize(
    ("queries", "keys", "entries"), [(9, 20, 0), (9, 20, 3), (0, 20, 3), (9, 0, 3)]
)
@pytest.mark.parametrize("block_size", [(1, 1), (64, 64)], ids=str)
def test_nothing_is_seen(gpu, block_size, queries, keys, entries):
    q, k, v = (np.full_like(x, np.nan) for x in inputs("bfloat16", queries, keys))
    indices = np.full((2, -(-queries // block_size[0]), 1, entries), -1, np.int64)
    found = gradients(gpu, q, q, k, v, indices=indices, block_size=block_size)
    assert not any(x.any() for x in found)


@pytest.mark.parametrize(("heads", "key_block"), [(4, 2), (32, 64)])
@pytest.mark.parametrize("packed", ["q", "k", "qk"])
def test_packed_sequences(gpu, packed, heads, key_block):
    q, k, v = inputs("bfloat16", 20, 250, heads, 2, 32, batch=(3,))
    options = {"causal": True, "sinks": randn((heads,), "float32")}
    if "q" in packed:
        q, options["cu_seqlens_q"] = q[0], 2 + offsets_of([5, 0, 11])
    if "k" in packed:
        k, v, options["cu_seqlens_k"] = k[0], v[0], 3 + offsets_of([71, 5, 161])
    check(gpu, q, k, v, **options, **selecting(q, k, (1, key_block), 2, share=0.5))


@pytest.mark.parametrize("block_size", [(1, 4), (16, 64)], ids=str)
@pytest.mark.parametrize("shared", ["k", "kv"])
def test_broadcast_keys(gpu, shared, block_size):
    q, k, v = inputs("bfloat16", 20, 140, 4, 2, 32, batch=(2, 3))
    options = selecting(q[0], k, block_size, 4, share=0.5)
    check(gpu, q, k[:, :1], v[:, :1] if "v" in shared else v, **options)


@pytest.mark.parametrize("dim", [128, 256])
def test_segments_of_the_queries_add_up_alike_on_every_run(gpu, dim):
    """q and dout are larger than L2's share, and few entries keep the time short."""
    q, k, v = inputs("bfloat16", 1500 if gpu.is_emulated else 6000, 64, 8, 1, dim, batch=(1,))
    options = selecting(q, k, (1, 4), share=0.1) | {"deterministic": True}
    found = gradients(gpu, q, q, k, v, **options)
    np.testing.assert_equal(gradients(gpu, q, q, k, v, **options), found)
    slacks = reference.slack_for_few_keys(q, k, v)
    reference.assert_gradients_match(found, q, q, k, v, slacks, **options)


# On Hopper the rest take the fused kernel.


@pytest.mark.parametrize(
    ("queries", "heads", "lists", "block_size"),
    [
        (300, 2, 2, (128, 128)),
        (300, 2, 1, (64, 64)),
        (150, 4, 4, (48, 192)),
        (100, 4, 2, (16, 64)),
        (21, 32, 2, (1, 128)),
        (10, 64, 1, (3, 64)),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["plain", "causal", "window", "lengths", "mask"])
def test_whole_fragments(gpu, name, queries, heads, lists, block_size):
    options = {
        "plain": {},
        "causal": {"causal": True},
        "window": {"window": (170, 20), "sinks": randn((heads,), "float32")},
        "lengths": {"q_lengths": [queries - 3, 5], "kv_lengths": [259, 330]},
        "mask": {"mask": coin((2, 1, 1, 330)) | (np.arange(330) < 150)},
    }[name]
    dtype, dim = ("float16", 72) if name == "window" else ("bfloat16", 128)
    q, k, v = inputs(dtype, queries, 330, heads, 2, dim)
    if name == "lengths":
        q[0, -3:] = q[1, 5:] = k[0, 259:] = v[0, 259:] = np.nan
    check(gpu, q, k, v, **options, **selecting(q, k, block_size, lists, 0.4))


def test_more_tiles_than_multiprocessors(gpu):
    if gpu.is_emulated:
        pytest.skip("for a persistent grid")
    q, k, v = inputs("bfloat16", 256, 1280, 20, 20, 16)
    check(gpu, q, k, v, **selecting(q, k, (64, 64), 20, 0.2))


def test_segments_of_heads(gpu):
    if gpu.is_emulated:
        pytest.skip("for Hopper's L2")
    q, k, v = inputs("bfloat16", 1200, 256, 16, 1, 128, batch=(1,))
    check(gpu, q, k, v, **selecting(q, k, (1, 128), share=0.5))


@pytest.mark.parametrize(
    ("block_size", "options", "blind"),
    [((128, 64), {"causal": True}, slice(0, 64)), ((128, 64), {"window": (0, 9)}, slice(0, 55))],
    ids=["causal", "window"],
)
def test_a_query_that_its_list_leaves_no_key_may_have_nan_in_dout(gpu, block_size, options, blind):
    q, k, v = inputs("bfloat16", 128, heads=1, batch=())
    options |= {"indices": np.int32([[[1]]]), "block_size": block_size}
    dout = arriving(q, v)
    wanted = gradients(gpu, dout, q, k, v, **options)
    dout[blind] = np.nan
    np.testing.assert_equal(gradients(gpu, dout, q, k, v, **options), wanted)

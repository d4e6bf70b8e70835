"""Sharded JAX arrays, on four CPU devices."""

import functools
import re

import anyattn
import numpy as np
import pytest
import reference
from anyattn._check.formula import largest_scores
from backends import arriving, coin, inputs, key_lists

jax = pytest.importorskip("jax")
P, AxisType = jax.sharding.PartitionSpec, jax.sharding.AxisType
BATCH, HEADS, BOTH, WHOLE = P(("x", "y")), P(None, None, ("x", "y")), P("x", None, "y"), P()
LENGTHS = np.array([40, 7, 0, 33], np.int32)


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, kind), devices=jax.devices("cpu"))


def place(mesh, arrays, specs):
    pairs = zip(arrays, specs, strict=True)
    return [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in pairs]


def both_passes(attend, q, k, v, dout, lengths):
    out, pull = jax.vjp(lambda *x: attend(*x, lengths), q, k, v)
    return out, *pull(dout)


def padded(q, k, v, lengths):
    return anyattn.attention(q, k, v, causal=True, kv_lengths=lengths)


def check(results, q, k, v, **options):
    out, *gradients = map(np.asarray, results)
    options = options or {"causal": True, "kv_lengths": LENGTHS}
    reference.assert_matches(out, None, q, k, v, **options)
    reference.assert_gradients_match(gradients, arriving(q, v), q, k, v, **options)


def collectives(function, *given):
    text = function.lower(*given).compile().as_text()
    return set(re.findall(r"all-gather|all-reduce|all-to-all|collective-permute", text))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(
    ("q_spec", "kv_spec", "kv_batch", "kv_heads", "expected"),
    [
        (BATCH, BATCH, 4, 8, set()),
        (HEADS, HEADS, 4, 8, set()),
        (HEADS, HEADS, 4, 4, set()),
        (BOTH, BOTH, 4, 2, set()),
        (BATCH, WHOLE, 1, 8, {"all-reduce"}),  # to sum the shared keys' gradients
        (BOTH, P("x"), 4, 1, {"all-reduce"}),
        (HEADS, WHOLE, 4, 2, {"all-reduce"}),
    ],
    ids=str,
)
def test_batch_and_heads_are_not_gathered(kind, q_spec, kv_spec, kv_batch, kv_heads, expected):
    q, k, v = inputs("float32", 24, 40, 8, kv_heads, 16, batch=(4,))
    k, v = k[:kv_batch], v[:kv_batch]
    specs = q_spec, kv_spec, kv_spec, q_spec, WHOLE
    given = place(mesh_of(kind), (q, k, v, arriving(q, v), LENGTHS), specs)
    step = jax.jit(functools.partial(both_passes, padded))
    results = step(*given)
    check(results, q, k, v)
    assert collectives(step, *given) == expected
    for result, like in zip(results, (given[0], *given[:3]), strict=True):
        assert result.sharding.is_equivalent_to(like.sharding, 4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("spec", [P(None, "x", None, "y"), HEADS], ids=str)
def test_other_shardings_are_right_too(kind, spec):
    q, k, v = inputs("float32", 24, 40, 12, 3, 16, batch=(4,))
    kv_spec = WHOLE if spec == HEADS else spec
    mesh = mesh_of(kind)
    given = place(mesh, (q, k, v, LENGTHS), (spec, kv_spec, kv_spec, WHOLE))
    with jax.set_mesh(mesh):
        out, pull = jax.vjp(lambda *x: padded(*x, given[3]), *given[:3])
        check((out, *pull(jax.device_put(arriving(q, v), out.sharding))), q, k, v)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("spec", [BOTH, HEADS, P(("y", "x"))], ids=str)
def test_arrays_that_are_first_sharded_inside_jit(kind, spec):
    q, k, v = inputs("float32", 24, 40, 8, 4, 16, batch=(4,))
    shard = jax.lax.with_sharding_constraint if kind == AxisType.Auto else jax.sharding.reshard
    step = jax.jit(lambda *arrays: both_passes(padded, *shard(arrays, spec), LENGTHS))
    with jax.set_mesh(mesh_of(kind)):
        check(step(q, k, v, arriving(q, v)), q, k, v)
        assert not collectives(step, q, k, v, arriving(q, v))


def test_packed_heads_are_not_gathered():
    q, k, v = inputs("float32", 40, None, 8, 4, 16, batch=())
    offsets = np.array([0, 9, 40], np.int32)
    step = jax.jit(
        functools.partial(
            both_passes,
            lambda q, k, v, x: anyattn.attention(q, k, v, cu_seqlens_q=x, cu_seqlens_k=x),
        )
    )
    given = place(
        mesh_of(), (q, k, v, arriving(q, v), offsets), [P(None, ("x", "y"))] * 4 + [WHOLE]
    )
    check(step(*given), q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    assert not collectives(step, *given)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_vmap_axis_is_not_gathered(kind):
    q, k, v = inputs("float32", 24, 40, 2, 2, 16, batch=(4,))
    given = place(mesh_of(kind), (q, k, v, arriving(q, v), LENGTHS), [BATCH] * 5)
    step = jax.jit(functools.partial(both_passes, jax.vmap(padded)))
    check(step(*given), q, k, v)
    assert not collectives(step, *given)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(("kv_spec", "kv_heads"), [(BOTH, 2), (P("x"), 1)], ids=str)
def test_shard_map(kind, check_vma, kv_spec, kv_heads):
    q, k, v = inputs("float32", 24, 40, 8, kv_heads, 16, batch=(4,))
    mesh, specs = mesh_of(kind), (BOTH, kv_spec, kv_spec, P("x"))
    mapped = jax.shard_map(padded, mesh=mesh, in_specs=specs, out_specs=BOTH, check_vma=check_vma)
    given = place(mesh, (q, k, v, arriving(q, v), LENGTHS), (*specs[:3], BOTH, specs[3]))
    check(jax.jit(functools.partial(both_passes, mapped))(*given), q, k, v)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_shard_map_over_some_axes(kind):
    q, k, v = inputs("float32", 24, 40, 8, 2, 16, batch=(4,))
    mesh = mesh_of(kind)
    mapped = jax.shard_map(padded, mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    given = place(mesh, (q, k, v, arriving(q, v), LENGTHS), [BOTH] * 4 + [P("x")])
    check(jax.jit(functools.partial(both_passes, mapped))(*given), q, k, v)


@pytest.mark.parametrize("spec", [BATCH, HEADS, BOTH], ids=str)
def test_drafts_have_the_same_bits_however_they_are_sharded(spec):
    q, k, v = inputs("float32", 5, 200, 8, 4, batch=(4,))
    drafts = coin((4, 5, 8))

    @jax.jit
    def attend(q, k, v, drafts):
        return anyattn.attention(q, k, v, draft_mask=drafts, batch_invariant=True)

    given = place(mesh_of(), (q, k, v, drafts), (spec, spec, spec, P(spec[0])))
    assert not collectives(attend, *given)
    whole = anyattn.attention(q, k, v, draft_mask=drafts, batch_invariant=True)
    np.testing.assert_array_equal(attend(*given), whole)


@pytest.mark.parametrize(("k_spec", "kv_heads"), [(BOTH, 2), (P("x"), 1)], ids=str)
def test_v_dim(k_spec, kv_heads):
    q, k, _ = inputs("float32", 24, 40, 8, kv_heads, 16, batch=(4,))
    dout = arriving(q, None, 8)

    @jax.jit
    def step(q, k, dout):
        out, pull = jax.vjp(lambda *x: anyattn.attention(*x, None, v_dim=8), q, k)
        return out, *pull(dout)

    given = place(mesh_of(), (q, k, dout), (BOTH, k_spec, BOTH))
    out, *gradients = map(np.asarray, step(*given))
    reference.assert_matches(out, None, q, k, None, v_dim=8)
    reference.assert_gradients_match(gradients, dout, q, k, None, v_dim=8)
    assert "all-gather" not in collectives(step, *given)


@pytest.mark.parametrize("lists", [1, 2, 8])
@pytest.mark.parametrize(("q_spec", "kv_spec"), [(BOTH, BOTH), (HEADS, WHOLE)], ids=str)
def test_indices_and_return_max(q_spec, kv_spec, lists):
    q, k, v = inputs("float32", 24, 40, 8, 2, 16, batch=(4,))
    options = {"indices": key_lists((4, 6, lists, 9), 20), "block_size": (4, 2)}

    @jax.jit
    def step(q, k, v, dout):
        attend = functools.partial(anyattn.attention, return_max=True, **options)
        out, pull, top = jax.vjp(attend, q, k, v, has_aux=True)
        return top, out, *pull(dout)

    given = place(mesh_of(), (q, k, v, arriving(q, v)), (q_spec, kv_spec, kv_spec, q_spec))
    top, *results = step(*given)
    check(results, q, k, v, **options)
    np.testing.assert_allclose(top, largest_scores(q, k, v, **options), atol=1e-5)
    assert "all-gather" not in collectives(step, *given)

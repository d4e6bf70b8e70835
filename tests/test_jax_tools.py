"""JAX's remat policies, `jax.export` and `roofline`, and NumPy options beside its arrays."""

import functools

import anyattn
import numpy as np
import pytest
from backends import coin, inputs, randn

jax = pytest.importorskip("jax")
jnp = jax.numpy

from jax import export  # noqa: E402
from jax.experimental import roofline  # noqa: E402
from jax.extend.backend import backends  # noqa: E402

SAVE = jax.checkpoint_policies.save_only_these_names("anyattn")
ALLOWED = [export.DisabledSafetyCheck.custom_call("anyattn")]


def assert_equal(found, wanted):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), found, wanted)


def ring(q, k, v):
    mesh, whole = jax.sharding.Mesh(jax.devices("cpu")[:1], "x"), jax.sharding.PartitionSpec()
    attend = functools.partial(anyattn.distributed.ring_attention, group="x", layout="contiguous")
    mapped = jax.shard_map(attend, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
    return mapped(q, k, v)


@pytest.mark.parametrize(
    "attend",
    [
        anyattn.attention,
        jax.vmap(anyattn.attention),
        functools.partial(anyattn.triangle_attention, bias=None),
        ring,
    ],
    ids=["plain", "vmap", "triangle", "ring"],
)
def test_a_remat_policy_saves_the_result(attend):
    def step(policy):
        def loss(q, k, v):
            layer = jax.checkpoint(lambda x, _: (jnp.sin(attend(x, k, v)), None), policy=policy)
            return jax.lax.scan(layer, q, length=3)[0].sum()

        return jax.jit(jax.grad(loss, (0, 1, 2)))

    given = jax.device_put(inputs("float32", 8), jax.devices("cpu")[0])
    saving, usual = (step(policy).lower(*given).compile() for policy in (SAVE, None))
    assert [x.as_text().count('target="anyattn') for x in (saving, usual)] == [2, 3]
    assert_equal(saving(*given), usual(*given))


def saved(function, *shapes, platforms=None):
    exported = export.export(jax.jit(function), platforms=platforms, disabled_checks=ALLOWED)
    return exported(*shapes)


def symbolic(*specs):
    scope = export.SymbolicScope()
    return [
        jax.ShapeDtypeStruct(export.symbolic_shape(shape, scope=scope), dtype)
        for shape, dtype in specs
    ]


@pytest.mark.slow
def test_a_training_step_is_exported_with_symbolic_sizes(jax_backend):
    def loss(q, k, v, bias, segments):
        documents = anyattn.key_range_from_segment_ids(segments)
        offset = jnp.asarray(k.shape[1] // 2)
        attend = functools.partial(anyattn.attention, bias=bias, causal=True, q_offset=offset)
        return jnp.sin(jax.vmap(attend)(q, k, v, key_range=documents)).sum()

    step = jax.jit(jax.grad(loss, range(4)))
    floats = ("b, s, 4, 16", "b, s, 2, 16", "b, s, 2, 8", "4, s, s")
    shapes = symbolic(*((x, "f") for x in floats), ("b, s", "i"))
    program = saved(step, *shapes, platforms=["cuda" if jax_backend.on_gpu else "cpu"])
    close = functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=1e-5, strict=True)
    for batch, tokens in (1, 5), (3, 20):
        given = inputs("float32", tokens, None, 4, 2, 16, 8, (batch,))
        given += randn((4, tokens, tokens), "float32"), coin((batch, tokens)).astype("i")
        given = [*map(jax_backend.put, given)]
        jax.tree.map(close, program.call(*given), step(*given))


def test_a_decoding_step_is_exported_with_symbolic_sizes():
    def step(q, cache, lengths):
        cache, _ = anyattn.append_kv(cache, None, q, None, starts=lengths)
        old = anyattn.attention(q, cache, cache, kv_lengths=lengths, return_lse=True)
        new = anyattn.attention(q, q, q, return_lse=True)
        return cache, *anyattn.merge(*zip(old, new, strict=True), out_dtype="float32")

    shapes = symbolic(("b, 1, h, 64", "float16"), ("b, s, h, 64", "float16"), ("b", "i"))
    program = saved(step, *shapes, platforms=["cpu"])
    given = *inputs("float16", 1, 12)[:2], np.int32([3, 11])
    given = jax.device_put(given, jax.devices("cpu")[0])
    assert_equal(program.call(*given), jax.jit(step)(*given))


def test_symbolic_sizes_are_checked_when_the_program_runs():
    shapes = symbolic(("s, 2, 8", "f"), ("s, 2, 8", "f"), ("t, 2, 8", "f"))
    program = saved(anyattn.attention, *shapes, platforms=["cpu"])
    q = jax.device_put(np.zeros((5, 2, 8), "f"), jax.devices("cpu")[0])
    with pytest.raises(jax.errors.JaxRuntimeError, match="k has 5 tokens but v has 4"):
        program.call(q, q, q[1:]).block_until_ready()
    with pytest.raises(ValueError, match="k has 2 axes"):
        saved(lambda q, k, v: anyattn.attention(q, k[0], v), *shapes)
    with pytest.raises(TypeError, match="out_dtype is float16"):
        saved(functools.partial(anyattn.attention, out_dtype="float16"), *shapes)


@pytest.mark.parametrize("platform", ["cuda", "rocm"])
def test_export_for_a_gpu_that_the_host_lacks(platform):
    if platform in backends():
        pytest.skip(f"this host has {platform}")
    step = jax.jit(jax.grad(lambda *x: anyattn.attention(*x, causal=True).sum()))
    given = jax.device_put(inputs("float32", 8), jax.devices("cpu")[0])
    assert saved(step, *given, platforms=[platform]).mlir_module().count("call @anyattn(") == 2
    assert_equal(saved(step, *given, platforms=[platform, "cpu"]).call(*given), step(*given))
    with pytest.raises(ValueError, match="k has 8 tokens but v has 7"):
        saved(step, *given[:2], given[2][:, 1:], platforms=[platform])


def test_roofline_counts_both_passes():
    q, k, v = map(jnp.asarray, inputs("float32", 5, 7, 4, 2, 16, 8))

    def cost(function, *given):
        return roofline.roofline(function)(*given)[1]

    scores = 2 * 4 * 5 * 7
    forward = cost(anyattn.attention, q, k, v)
    assert forward.flops == forward.unfused_flops == 2 * scores * (16 + 8)
    assert forward.hbm_bytes == sum(x.nbytes for x in (q, k, v, q[..., :8]))
    assert cost(jax.vmap(anyattn.attention), q, k, v).flops == forward.flops
    assert cost(jax.vmap(anyattn.attention, (None, 0, 0)), q[0], k, v).flops == forward.flops
    both = cost(jax.grad(lambda *x: anyattn.attention(*x).sum(), (0, 1, 2)), q, k, v)
    assert both.flops == forward.flops + 2 * scores * (3 * 16 + 2 * 8)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_numpy_options(jax_backend, wrap):
    options = {"mask": coin((9, 9)), "bias": np.eye(9), "alibi_slopes": np.array([0.5, 0.25])}
    options |= {"kv_starts": np.array([0, 2]), "dropout": 0.5, "seed": np.uint32([1, 2**31])}
    on_device = {n: jnp.asarray(x) if isinstance(x, np.ndarray) else x for n, x in options.items()}

    def step(options, q, k, v):
        k, _ = anyattn.append_kv(k, None, q[:, :1], None, starts=options["kv_starts"])
        return anyattn.attention(q, k, v, **options)

    given = [*map(jax_backend.put, inputs(jax_backend.dtype, 9))]
    assert_equal(*(wrap(functools.partial(step, x))(*given) for x in (options, on_device)))


def test_numpy_options_that_are_refused():
    q = jnp.zeros((2, 9, 2, 8))
    with pytest.raises(ValueError, match=r"q_offset is .*must fit in int32"):
        anyattn.attention(q, q, q, causal=True, q_offset=np.array([0, 2**32]))
    with pytest.raises(ValueError, match="mask has shape"):
        anyattn.explain(q, q, q, mask=coin((8, 8)))
    with pytest.raises(TypeError, match="k_cache is a NumPy array"):
        anyattn.append_kv(np.asarray(q), None, q, None, starts=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "dim"), [(1, 128), (300, 64), (0, 64), (1, 512)])
def test_a_captured_call_gives_what_an_exported_one_does(queries, dim):
    """With the workspace of a split call, of a backward pass, and where k is v."""
    if "cuda" not in backends():
        pytest.skip("JAX has no CUDA device")

    @jax.jit
    def layers(q, k):
        def loss(q):
            for _ in range(3):
                q = jnp.tanh(anyattn.attention(q, k, k, deterministic=True))
            return q.sum()

        return jax.value_and_grad(loss)(q)

    shapes = (1, queries, 4, dim), (1, 4096, 1, dim)
    given = [jnp.asarray(randn(shape, "bfloat16")) for shape in shapes]
    assert ("@anyattn_captured(" in layers.lower(*given).as_text()) == (queries > 0 and dim < 512)
    exported = export.export(layers, disabled_checks=ALLOWED)(*given)
    for factor in (1, 2, 3):  # the first call is not yet a replay
        moved = [x * factor for x in given]
        assert_equal(layers(*moved), exported.call(*moved))

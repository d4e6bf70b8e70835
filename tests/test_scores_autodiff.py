"""The options that change scores, under PyTorch's and JAX's transformations."""

import functools

import anyattn
import numpy as np
import pytest
import reference
from backends import arriving, inputs, randn

torch = pytest.importorskip("torch")
jax = pytest.importorskip("jax")
same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)
NAMES = ("q", "k", "v", "bias", "sinks")


def five(dtype, batch=(2,)):
    return [
        *inputs(dtype, 40, 48, 4, 2, batch=batch),
        randn((4, 40, 48), "float32"),
        randn((4,), "float32"),
    ]


def attend(q, k, v, bias, sinks, **options):
    return anyattn.attention(
        q, k, v, bias=bias, sinks=sinks, softcap=4.0, deterministic=True, **options
    )


def expected(backend, given, **options):
    """Returns out and the five gradients."""
    q, k, v, bias, sinks = given
    out, _, *gradients = backend.check_both(
        q, k, v, bias=bias, sinks=sinks, softcap=4.0, deterministic=True, **options
    )
    return out, gradients


def assert_alike(found, wanted):
    for a, b in zip(found, wanted, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(
            a.astype(float), b.astype(float), atol=1e-5, rtol=1e-5 if a.itemsize > 2 else 1e-2
        )


SUBSETS = [(0, 1, 2, 3, 4), (3,), (4,), (0, 1, 2), (2, 3)]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("wanted", SUBSETS, ids=str)
def test_torch_computes_only_what_is_asked_for(torch_backend, wanted, compiled, kernels_run):
    given = five(torch_backend.dtype)
    _, gradients = expected(torch_backend, given, dropout=0.2, seed=3)
    leaves = [torch_backend.put(x).requires_grad_(i in wanted) for i, x in enumerate(given)]
    torch.compiler.reset()
    function = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    out = function(*leaves, dropout=0.2, seed=3)
    out.backward(torch_backend.put(arriving(given[0], given[2])))
    assert [n for n in NAMES if f"d{n}" in kernels_run[-1]] == [NAMES[i] for i in wanted]
    assert_alike(
        [torch_backend.get(leaves[i].grad) for i in wanted], [gradients[i] for i in wanted]
    )


@pytest.mark.parametrize("wanted", SUBSETS, ids=str)
def test_jax_computes_only_what_is_asked_for(jax_backend, wanted):
    given = five(jax_backend.dtype)
    _, gradients = expected(jax_backend, given, dropout=0.2, seed=3)
    dout = jax_backend.put(arriving(given[0], given[2]))

    def loss(*x):
        return (attend(*x, dropout=0.2, seed=jax.random.key(3)) * dout).astype("float32").sum()

    placed = [jax_backend.put(x) for x in given]
    function = jax.jit(jax.grad(loss, wanted))
    text = function.lower(*placed).as_text()
    assert [n for n in NAMES if f"d{n}_result" in text] == [NAMES[i] for i in wanted]
    for run in (function, jax.grad(jax.checkpoint(loss), wanted)):
        assert_alike(map(np.asarray, run(*placed)), [gradients[i] for i in wanted])


def test_gradcheck():
    given = [*inputs("float64", 5, 7, 2, 1, 4), randn((2, 1, 7), "float64"), randn((2,), "float64")]
    options = {
        "causal": True,
        "q_offset": -1,
        "alibi_slopes": [0.5, 0.1],
        "dropout": 0.3,
        "seed": 1,
    }
    function = functools.partial(attend, return_lse=True, **options)
    assert torch.autograd.gradcheck(function, [torch.tensor(x, requires_grad=True) for x in given])


def test_slopes_have_no_gradient():
    q = randn((4, 2, 8), "float32")
    with pytest.raises(anyattn.UnsupportedError, match=r"alibi_slopes has no gradient\. Detach"):
        anyattn.attention(*[torch.tensor(q)] * 3, alibi_slopes=torch.ones(2, requires_grad=True))
    with pytest.raises(anyattn.UnsupportedError, match="stop_gradient"):
        jax.grad(lambda x: anyattn.attention(*[jax.numpy.asarray(q)] * 3, alibi_slopes=x).sum())(
            jax.numpy.ones(2)
        )


@pytest.mark.parametrize(
    "axes", [(0, 0, 0, None, None), (None, None, None, 0, 0), (0, None, None, 0, None)], ids=str
)
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_vmap_equals_a_loop(framework, axes):
    """Each entry has its own gradients, and with one seed the same mask."""
    put, vmap, grad = {
        "torch": (torch.tensor, torch.vmap, torch.func.grad),
        "jax": (jax.numpy.asarray, jax.vmap, jax.grad),
    }[framework]
    given = [
        put(x if a is None else np.stack([x, -x, 2 * x]))
        for x, a in zip(five("float32"), axes, strict=True)
    ]
    options = {
        "mask": put(randn((40, 48), "float32") > -1),
        "key_range": (3, None),
        "dropout": 0.3,
        "seed": -5,
    }
    each = grad(lambda *x: (attend(*x, **options) ** 2).sum(), (0, 1, 2, 3, 4))
    mapped = vmap(each, axes)(*given)
    for i in range(3):
        alone = each(*(x if a is None else x[i] for x, a in zip(given, axes, strict=True)))
        assert_alike([np.asarray(x[i]) for x in mapped], map(np.asarray, alone))


def test_each_jax_key_has_its_own_mask(jax_backend):
    given = [jax_backend.put(x) for x in inputs(jax_backend.dtype, 30)]
    jitted = jax.jit(lambda given, seed: anyattn.attention(*given, dropout=0.5, seed=seed))
    function = functools.partial(jitted, given)  # as arguments, they choose the device
    keys = jax.random.split(jax.random.key(0), 3)
    mapped = jax.vmap(function)(keys)
    assert all((mapped[i] == function(keys[i])).all() for i in range(3))
    assert (mapped[0] != mapped[1]).any()
    for seed in (jax.random.PRNGKey(7), jax.random.key(7), 7):  # the last is traced
        assert (function(seed) == anyattn.attention(*given, dropout=0.5, seed=7)).all()
    assert (
        function(jax.random.key(1, impl="rbg")) != function(jax.random.key(2, impl="rbg"))
    ).any()
    with pytest.raises(ValueError, match="there is no seed"):
        anyattn.attention(*given, dropout=0.5)


def test_torch_draws_from_its_generator(torch_backend):
    given = [torch_backend.put(x) for x in inputs(torch_backend.dtype, 30)]
    dropped = functools.partial(anyattn.attention, dropout=0.5)
    for function in (dropped, torch.compile(dropped, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(0)
        anyattn.explain(*given, dropout=0.5)  # draws nothing
        first, second = function(*given), function(*given)
        torch.manual_seed(0)
        same(function(*given), first)
        assert (first != second).any()
    twice = [torch.stack([x, x]) for x in given]
    for randomness in ("same", "different"):
        a, b = torch.vmap(dropped, randomness=randomness)(*twice)
        assert (a == b).all() == (randomness == "same")


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_mask(torch_backend, reentrant):
    from torch.utils.checkpoint import checkpoint

    def gradients(wrap):
        leaves = [torch_backend.put(x).requires_grad_() for x in five(torch_backend.dtype)]
        torch.manual_seed(0)
        wrap(functools.partial(attend, dropout=0.5), *leaves).square().sum().backward()
        return [x.grad for x in leaves]

    same(
        gradients(functools.partial(checkpoint, use_reentrant=reentrant)),
        gradients(lambda f, *x: f(*x)),
    )


def test_a_graph_draws_a_new_mask_on_each_replay(torch_cuda):
    """With v all ones, sum(dv) equals sum(out) only if both passes have the same mask."""
    q, k, v = (torch_cuda.put(x) for x in inputs("float16", 200, 8))
    v = torch.ones_like(v).requires_grad_()
    graph, seen = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        out = anyattn.attention(q, k, v, dropout=0.1)
        (dv,) = torch.autograd.grad(out, v, torch.ones_like(out))
    for _ in range(3):
        graph.replay()
        torch.testing.assert_close(dv.float().sum(1), out.float().sum(1), atol=0.1, rtol=0)
        assert all((out != earlier).any() for earlier in seen)
        seen.append(out.detach().clone())


P = jax.sharding.PartitionSpec


@pytest.mark.parametrize(
    "kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str
)
@pytest.mark.parametrize(
    "spec", [P(("x", "y")), P("x", None, None, "y"), P(None, "x", None, "y")], ids=str
)
def test_sharded_arrays_drop_what_whole_ones_do(kind, spec):
    mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, kind), devices=jax.devices("cpu"))
    *given, bias, sinks = five("float32", (4, 2))
    options = {
        "mask": randn((4, 1, 1, 1, 48), "float32") > -1,
        "dropout": 0.3,
        "seed": 5,
        "dropout_offset": (1, 2, 3, 4),
    }
    dout = arriving(given[0], given[2])

    def both_passes(dout, mask, *arrays):
        out, pull = jax.vjp(functools.partial(attend, **options | {"mask": mask}), *arrays)
        return out, *pull(dout)

    placed = [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x in (dout, *given)]
    mask, *shared = (
        jax.device_put(x, jax.NamedSharding(mesh, P())) for x in (options["mask"], bias, sinks)
    )
    out, *gradients = map(np.asarray, jax.jit(both_passes)(placed[0], mask, *placed[1:], *shared))
    options |= {"bias": bias, "sinks": sinks, "softcap": 4.0}
    reference.assert_matches(out, None, *given, **options)
    reference.assert_gradients_match(gradients, dout, *given, **options)


def test_a_traced_dropout_offset():
    mesh = jax.make_mesh(
        (4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )
    q, k, v = inputs("float32", 40)

    def shard(q, k, v):
        return anyattn.attention(
            q, k, v, dropout=0.3, seed=1, dropout_offset=(0, 0, 10 * jax.lax.axis_index("x"), 0)
        )

    out = jax.shard_map(
        shard, mesh=mesh, in_specs=(P(None, "x"), P(), P()), out_specs=P(None, "x")
    )(*map(jax.numpy.asarray, (q, k, v)))
    reference.assert_matches(np.asarray(out), None, q, k, v, dropout=0.3, seed=1)

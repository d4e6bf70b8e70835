"""Four gloo ranks, and four JAX devices, give what one device does."""

import functools
import os
import pickle
import subprocess
import sys

import anyattn
import jax
import numpy as np
import pytest
import ranks
import torch
from anyattn import distributed
from anyattn.distributed import _ring
from backends import inputs, key_lists
from jax.sharding import Mesh, PartitionSpec
from ranks import CASES, RANKS, Case


def assert_same(case, found):
    for name, wanted in case.run_torch().items():
        ours = case.reordered(name, np.asarray(found[name]), distributed.from_zigzag)
        np.testing.assert_allclose(ours, wanted, atol=3e-5, rtol=1e-5, err_msg=name, strict=True)


def test_gloo(tmp_path, subtests):
    environment = os.environ | {"ANYATTN_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
    commands = [[sys.executable, ranks.__file__, str(rank), tmp_path] for rank in range(RANKS)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    assert [process.wait() for process in processes] == [0] * RANKS
    results = [pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(RANKS)]

    def joined(case, name, parts):
        if name in case.axes:
            return np.concatenate(parts, case.axes[name])
        if case.function != "triangle":  # like any parameter's gradient
            return sum(parts)
        assert all((part == parts[0]).all() for part in parts)
        return parts[0]

    for name in CASES:
        with subtests.test(name):
            case, found = Case(name), [x[name] for x in results]
            assert_same(case, {n: joined(case, n, [x[n] for x in found]) for n in found[0]})
    for name in ("ring_attention", "all_to_all_attention"):
        with subtests.test(f"memory of {name}"):
            among_two, among_four = np.max([x[name] for x in results], 0)
            assert among_four < 0.65 * among_two


def mesh_of(size):
    return Mesh(np.array(jax.devices("cpu")[:size]), "x")


@pytest.mark.parametrize("name", CASES)
def test_shard_map(name):
    case = Case(name)

    def spec(name):
        return (
            PartitionSpec(*[None] * case.axes[name], "x") if name in case.axes else PartitionSpec()
        )

    arrays = {n: case.reordered(n, x) for n, x in case.arrays.items()}
    attend = jax.shard_map(
        lambda given: case.attend(jax.numpy.asarray, "x", **given), mesh=mesh_of(RANKS),
        in_specs=({n: spec(n) for n in arrays},), out_specs=(spec("out"), spec("lse")),
    )  # fmt: skip

    def loss(leaves):
        out, lse = attend(arrays | leaves)
        total = (out * case.reordered("out", case.dout)).sum() + jax.numpy.cos(lse.clip(-9)).sum()
        return total, {"out": out, "lse": lse}

    gradients, results = jax.jit(jax.grad(loss, has_aux=True))({n: arrays[n] for n in case.wanted})
    assert_same(case, gradients | results)


@pytest.mark.parametrize("lists", [1, 2, 8])
def test_all_to_all_takes_v_dim_and_indices(lists):
    q, k, _ = inputs("float32", 16, heads=8, kv_heads=2, dim=16)
    options = {"v_dim": 8, "indices": key_lists((2, 16, lists, 6), 16)}
    spec = PartitionSpec(None, "x")
    attend = jax.shard_map(
        lambda q, k: distributed.all_to_all_attention(q, k, None, group="x", **options),
        mesh=mesh_of(RANKS), in_specs=spec, out_specs=spec,
    )  # fmt: skip
    np.testing.assert_allclose(attend(q, k), anyattn.attention(q, k, None, **options), atol=1e-5)


@pytest.mark.parametrize("function", [distributed.ring_attention, distributed.all_to_all_attention])
def test_a_devices_memory_falls(function):
    def temporary_bytes(size):
        spec = PartitionSpec(None, "x")
        attend = jax.shard_map(
            functools.partial(function, group="x"),
            mesh=mesh_of(size),
            in_specs=spec,
            out_specs=spec,
        )
        step = jax.jit(jax.grad(lambda *x: (attend(*x) ** 2).sum(), range(3)))
        given = [jax.ShapeDtypeStruct((1, 4096, 8, 64), "float32")] * 3
        return step.lower(*given).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(4) < 0.7 * temporary_bytes(2)


@pytest.mark.parametrize(("layout", "pairs"), [("zigzag", [9] * 4), ("contiguous", [1, 2, 3, 4])])
def test_zigzag_balances_a_causal_mask(layout, pairs):
    def count(rank):
        place = type("Place", (), {"rank": rank, "size": RANKS})
        ring, arrays = (
            _ring._Ring(place, layout, {"causal": True}),
            dict.fromkeys("qk", np.ones((8, 1, 1))),
        )
        return sum(len(list(ring._pairs(step, arrays, step == 0))) for step in range(RANKS))

    assert [count(rank) for rank in range(RANKS)] == pairs


@pytest.mark.parametrize("function", [distributed.ring_attention, distributed.all_to_all_attention])
def test_dropout_with_the_batch_sharded_too(function):
    def attend(key, *given):
        offset = jax.lax.axis_index("batch"), 3, 0, 0
        return function(*given, group="x", dropout=0.5, seed=key, dropout_offset=offset)

    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("batch", "x"))
    spec, key, given = PartitionSpec("batch", "x"), jax.random.key(1), ranks.inputs("float32", 16)
    sharded = jax.shard_map(
        attend, mesh=mesh, in_specs=(PartitionSpec(), *[spec] * 3), out_specs=spec
    )
    wanted = anyattn.attention(*given, dropout=0.5, seed=1, dropout_offset=(0, 3, 0, 0))
    np.testing.assert_allclose(jax.jit(sharded)(key, *given), wanted, atol=1e-5)


def test_zigzag_keeps_an_explicit_sharding():
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), "x", axis_types=(jax.sharding.AxisType.Explicit,))
    tokens = jax.device_put(np.arange(8), jax.sharding.NamedSharding(mesh, PartitionSpec("x")))
    zigzag = distributed.to_zigzag(tokens, 2, 0)
    assert zigzag.sharding == tokens.sharding
    assert zigzag.tolist() == [0, 1, 6, 7, 2, 3, 4, 5]


def test_zigzag_order():
    assert distributed.to_zigzag(np.arange(8), 2, 0).tolist() == [0, 1, 6, 7, 2, 3, 4, 5]
    with pytest.raises(ValueError, match="multiple of 4"):
        distributed.to_zigzag(np.zeros((1, 6)), 2)


@pytest.fixture
def one_rank(torch_backend, tmp_path):
    backend = "nccl" if torch_backend.on_gpu else "gloo"
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", world_size=1, rank=0)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


def test_one_rank(torch_backend, one_rank):
    for name in ("ring, zigzag, scores", "heads, scores", "triangle, whole bias"):
        case = Case(name)
        found = case.run_torch(one_rank, device=torch_backend.device)
        case.layout = None  # with one rank, zigzag is the order itself
        assert_same(case, found)


def test_a_ring_under_autocast(torch_backend, one_rank):
    given = [torch_backend.put(x).requires_grad_() for x in ranks.inputs("float32", 64)]
    results = []
    for function in (
        functools.partial(distributed.ring_attention, layout="zigzag"),
        anyattn.attention,
    ):
        with torch.autocast(torch_backend.device, torch.bfloat16):
            out = function(*given, causal=True)
        results.append([out, *torch.autograd.grad(out.cos().sum(), given)])
    torch.testing.assert_close(*results, atol=0.03, rtol=0.03)


def test_refusals(torch_backend, one_rank):
    x = torch.zeros(1, 3, 2, 8, device=torch_backend.device)
    with pytest.raises(ValueError, match='Say "zigzag" if'):
        distributed.ring_attention(x, x, x, causal=True)
    with pytest.raises(ValueError, match="must be even"):
        distributed.ring_attention(x, x, x, layout="zigzag")
    with pytest.raises(anyattn.UnsupportedError, match="kv_lengths is not supported in a ring"):
        distributed.ring_attention(x, x, x, kv_lengths=2)
    drafts = torch.ones(3, 3, dtype=torch.bool, device=x.device)
    for name, value in ("batch_invariant", True), ("draft_mask", drafts):
        with pytest.raises(anyattn.UnsupportedError, match=f"{name} is not supported in a ring"):
            distributed.ring_attention(x, x, x, **{name: value})
    assert not distributed.ring_attention(x, x, x, batch_invariant=False).any()
    with pytest.raises(TypeError, match="Did you mean causal=True"):
        distributed.all_to_all_attention(x, x, x, is_causal=True)
    with pytest.raises(ValueError, match="must name a mesh axis"):
        distributed.ring_attention(*[jax.numpy.zeros(x.shape)] * 3, group="x")
    with pytest.raises(anyattn.UnsupportedError, match="must be PyTorch's or JAX's"):
        distributed.ring_attention(
            *[pytest.importorskip("array_api_strict").zeros((1, 3, 2, 8))] * 3
        )


def test_all_to_all_passes_on_drafts_and_invariance(torch_backend, one_rank):
    given = [torch_backend.put(x) for x in ranks.inputs("float32", 64)]
    options = {"batch_invariant": True, "draft_mask": torch_backend.put(np.arange(9) % 2 == 0)}
    found = distributed.all_to_all_attention(*given, **options)
    assert torch.equal(found, anyattn.attention(*given, **options))


def test_a_ring_of_float8_gives_bfloat16(torch_backend, one_rank):
    given = [torch_backend.put(x).to(torch.float8_e4m3fn) for x in ranks.inputs("float32", 64)]
    torch.testing.assert_close(distributed.ring_attention(*given), anyattn.attention(*given))


def test_a_ring_refuses_the_slopes_gradient(one_rank):
    q, slopes = np.ones((1, 4, 2, 8), np.float32), np.ones(2, np.float32)
    spec = PartitionSpec(None, "x")
    attend = jax.shard_map(
        lambda q, x: distributed.ring_attention(q, q, q, group="x", alibi_slopes=x),
        mesh=Mesh(np.array(jax.devices("cpu")[:2]), "x"),
        in_specs=(spec, PartitionSpec()),
        out_specs=spec,
    )
    with pytest.raises(anyattn.UnsupportedError, match="alibi_slopes"):
        jax.jit(jax.grad(lambda x: attend(q, x).sum()))(slopes)
    learned = torch.tensor(slopes, requires_grad=True)
    with pytest.raises(anyattn.UnsupportedError, match="alibi_slopes"):
        distributed.ring_attention(*[torch.tensor(q)] * 3, alibi_slopes=learned)

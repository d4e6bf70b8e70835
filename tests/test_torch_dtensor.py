"""DTensors on four gloo ranks give what one device does. Run as a script, this file is a rank."""

import datetime
import os
import pickle
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path

import anyattn
import pytest
import torch
import torch.distributed as dist
from backends import coin, inputs, key_lists, randn
from torch.testing import assert_close

RANKS = 4
BATCH, TOKENS, HEADS, WHOLE = 0, 1, 2, None
SCORES = {"bias": randn((1, 8, 6, 10), "float32"), "sinks": randn((8,), "float32")}
MASKS = {"mask": coin((4, 1, 6, 10)), "kv_lengths": [10, 3, 0, 7], "causal": True}
DROPOUT = {"dropout": 0.3, "seed": 5, "dropout_offset": (1, 2, 3, 4)}
LISTS = {n: {"indices": key_lists((4, 6, n, 5), 10)} for n in (2, 8)}
# The axis that each of the mesh's two shards in q, in k and v, and in out; the key heads; options.
CASES = {
    "batch": ((BATCH, BATCH), (BATCH, BATCH), (BATCH, BATCH), 8, MASKS | SCORES),
    "heads": ((HEADS, HEADS), (HEADS, HEADS), (HEADS, HEADS), 4, MASKS | SCORES),
    "both": ((BATCH, HEADS), (BATCH, HEADS), (BATCH, HEADS), 2, MASKS | SCORES),
    "dropout": ((HEADS, BATCH), (HEADS, BATCH), (HEADS, BATCH), 2, DROPOUT),
    "dropout by heads": ((HEADS, HEADS), (HEADS, HEADS), (HEADS, HEADS), 8, DROPOUT),
    "shared key heads": ((HEADS, HEADS), (WHOLE, WHOLE), (HEADS, HEADS), 2, SCORES),
    "lists": ((BATCH, HEADS), (BATCH, HEADS), (BATCH, HEADS), 2, LISTS[8]),
    "shared lists": ((HEADS, HEADS), (WHOLE, WHOLE), (HEADS, HEADS), 2, LISTS[2]),
    "only k is sharded": ((WHOLE, WHOLE), (WHOLE, HEADS), (WHOLE, HEADS), 2, {}),
    "tokens are gathered": ((TOKENS, HEADS), (TOKENS, HEADS), (WHOLE, HEADS), 2, {"causal": True}),
}


def placements(axes):
    from torch.distributed.tensor import Replicate, Shard

    return tuple(Replicate() if axis is None else Shard(axis) for axis in axes)


def sharded(mesh, x, axes):
    from torch.distributed.tensor import distribute_tensor

    placed = distribute_tensor(x.detach(), mesh, placements(axes), src_data_rank=None)
    return placed.requires_grad_(x.requires_grad)


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


def operands(kv_heads):
    given = inputs("float32", 6, 10, 8, kv_heads, 16, batch=(4,))
    return [torch.tensor(x, requires_grad=True) for x in given]


def check_case(mesh, name, wrap=lambda function: function):
    from torch.distributed.tensor.debug import CommDebugMode

    q_axes, kv_axes, out_axes, kv_heads, options = CASES[name]
    options = {n: torch.tensor(x) if hasattr(x, "shape") else x for n, x in options.items()}
    learned = [options[n].requires_grad_() for n in SCORES if n in options]

    def attend(q, k, v):
        return anyattn.attention(q, k, v, return_lse=True, **options)

    def both_passes(function, given):
        out, lse = map(whole, function(*given))
        gradients = torch.autograd.grad(
            out.sin().sum() + lse.clamp(-9).cos().sum(), given + learned
        )
        return out, lse, *map(whole, gradients)

    plain = operands(kv_heads)
    given = [sharded(mesh, x, a) for x, a in zip(plain, (q_axes, kv_axes, kv_axes), strict=True)]
    wanted = both_passes(attend, plain)
    assert_close(both_passes(wrap(attend), given), wanted, atol=2e-5, rtol=1e-5)
    with torch.no_grad(), CommDebugMode() as communication:
        out, lse = attend(*given)
    assert out.placements == placements(out_axes)
    assert (communication.get_total_counts() > 0) == (TOKENS in q_axes)
    with torch.no_grad():
        dlse = -lse.clamp(-9).sin() * (lse > -9)
        by_hand = anyattn.attention_backward(out.cos(), *given, out, lse, dlse=dlse, **options)
    assert_close([whole(x) for x in by_hand if x is not None], wanted[2:], atol=2e-5, rtol=1e-5)


def check_v_dim(mesh):
    for kv_heads, kv_axes in (2, (BATCH, HEADS)), (1, (BATCH, WHOLE)):
        plain = operands(kv_heads)[:2]
        given = [sharded(mesh, x, a) for x, a in zip(plain, ((BATCH, HEADS), kv_axes), strict=True)]
        results = []
        for arrays in given, plain:
            out = whole(anyattn.attention(*arrays, None, v_dim=8))
            results.append([out, *map(whole, torch.autograd.grad(out.sin().sum(), arrays))])
        assert_close(*results, atol=2e-5, rtol=1e-5)


def check_other_forms(mesh):
    check_v_dim(mesh)
    q, k, v = (x.detach() for x in operands(2))
    paged = {"page_table": [[3, 0], [1, 1], [2, 0], [0, 3]], "kv_lengths": [20, 3, 11, 0]}
    float8 = [x.to(torch.float8_e4m3fn) for x in (k, v)]
    varlen = {"cu_seqlens_q": [0, 2, 6], "cu_seqlens_k": [0, 7, 10]}
    for given, q_axes, kv_axes, options in [
        ((q, k, v), (BATCH, HEADS), (WHOLE, HEADS), paged),
        ((q[0], k[0], v[0]), (1, 1), (WHOLE, WHOLE), varlen),
        (
            (q.half(), *float8),
            (HEADS, HEADS),
            (WHOLE, WHOLE),
            {"k_descale": torch.tensor([1, 0.5])},
        ),
        ((q, k[:1], v[:1]), (BATCH, BATCH), (WHOLE, WHOLE), {}),
        ((q[:3], k[:3], v[:3]), (BATCH, HEADS), (BATCH, HEADS), {}),  # an uneven batch
    ]:
        shards = map(partial(sharded, mesh), given, (q_axes, kv_axes, kv_axes))
        found = tuple(map(whole, anyattn.attention(*shards, return_max=True, **options)))
        assert_close(found, anyattn.attention(*given, return_max=True, **options))


def check_replicas_draw_one_seed(mesh):
    torch.manual_seed(dist.get_rank())
    given = [sharded(mesh, x.detach(), (WHOLE, HEADS)) for x in operands(8)]
    out, again = (anyattn.attention(*given, dropout=0.5).to_local() for _ in range(2))
    replicas = [torch.empty_like(out) for _ in range(2)]
    dist.all_gather(replicas, out, mesh.get_group(0))
    assert torch.equal(*replicas)
    assert not torch.equal(out, again)


def check_a_tensor_parallel_layer(mesh):
    from anyattn.compat import scaled_dot_product_attention
    from torch.distributed.tensor import parallel

    class Layer(torch.nn.ModuleDict):
        def forward(self, x, attend):
            q, k, v = (self[n](x).unflatten(-1, (4, 8)).transpose(1, 2) for n in "qkv")
            return self["o"](attend(q, k, v, is_causal=True).transpose(1, 2).flatten(2))

    torch.manual_seed(0)
    layer = Layer({name: torch.nn.Linear(32, 32) for name in "qkvo"})
    x = torch.randn(2, 9, 32, requires_grad=True)
    wanted = layer(x, torch.nn.functional.scaled_dot_product_attention)
    wanted = wanted, torch.autograd.grad(wanted.sin().sum(), x)
    plan = {name: parallel.ColwiseParallel(use_local_output=False) for name in "qkv"}
    parallel.parallelize_module(layer, mesh["y"], plan | {"o": parallel.RowwiseParallel()})
    found = layer(x, scaled_dot_product_attention)
    assert_close((found, torch.autograd.grad(found.sin().sum(), x)), wanted)


def check_refusals(mesh):
    plain = [x.detach() for x in operands(8)]
    q, k, v = (sharded(mesh, x, (BATCH, HEADS)) for x in plain)
    fewer = [sharded(mesh, x[:2], (WHOLE, HEADS)) for x in plain[1:]]  # as many as a shard has
    elsewhere = sharded(mesh["x"], plain[2], (BATCH,))
    for error, message, call in [
        (TypeError, "but k is not", lambda: anyattn.attention(q, plain[1], v)),
        (anyattn.UnsupportedError, "k is a DTensor", lambda: anyattn.attention(plain[0], k, v)),
        (ValueError, "on one mesh", lambda: anyattn.attention(q, k, elsewhere)),
        (ValueError, "out cannot be used", lambda: anyattn.attention(q, k, v, out=q)),
        (ValueError, "head size 16 but k has 3", lambda: anyattn.attention(q, k[..., :3], v)),
        (ValueError, "batch", lambda: anyattn.attention(q, *fewer)),
        (ValueError, "kv_lengths", lambda: anyattn.attention(q, k, v, kv_lengths=[3, 4])),
        (anyattn.UnsupportedError, "to_local", lambda: anyattn.explain(q, k, v)),
        (anyattn.UnsupportedError, "to_local", lambda: anyattn.append_kv(k, v, k, v, starts=0)),
    ]:
        with pytest.raises(error, match=message):
            call()


COMPILE = partial(torch.compile, fullgraph=True, backend="aot_eager")
CHECKS = {
    **{name: partial(check_case, name=name) for name in CASES},
    **{
        f"{name}, compiled": partial(check_case, name=name, wrap=COMPILE)
        for name in ("both", "dropout", "shared key heads")
    },
    "paged, varlen, float8, broadcast and uneven": check_other_forms,
    "replicas draw one seed": check_replicas_draw_one_seed,
    "a tensor-parallel layer": check_a_tensor_parallel_layer,
    "refusals": check_refusals,
}


def main(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=300), RANKS, rank
    )
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("x", "y"))
    failures = {}
    for name, check in CHECKS.items():
        try:
            check(mesh)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    (folder / str(rank)).write_bytes(pickle.dumps(failures))
    dist.destroy_process_group()


@pytest.mark.slow
def test_four_ranks(tmp_path, subtests):
    environment = os.environ | {"ANYATTN_NUM_THREADS": "1"}
    commands = [[sys.executable, __file__, str(rank), tmp_path] for rank in range(RANKS)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    assert [process.wait() for process in processes] == [0] * RANKS
    failures = [pickle.loads((tmp_path / str(rank)).read_bytes()) for rank in range(RANKS)]
    for name in CHECKS:
        with subtests.test(name):
            if found := [x[name] for x in failures if name in x]:
                pytest.fail(found[0], pytrace=False)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))

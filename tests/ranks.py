"""The cases of attention across devices, and a rank that runs them under `torch.distributed`."""

import datetime
import os
import pickle
import sys
from pathlib import Path

import anyattn
import numpy as np
from anyattn import distributed
from backends import arriving, coin, inputs, offsets_of, randn

RANKS, TOKENS, HEADS = 4, 64, 8
SLOPES = np.linspace(0.01, 0.2, HEADS, dtype=np.float32)
DOCUMENTS = np.repeat([0, 5, 41], [5, 36, 23]).astype(np.int32)[None]
SCORES = {"scale": 0.2, "softcap": 4.0, "alibi_slopes": SLOPES, "dropout": 0.2, "seed": 7}
SINKS = {"sinks": randn((HEADS,), "float32")}
RING = {
    "full": {},
    "causal": {"causal": True},
    "window": {"window": (11, 3)},
    "scores": {"causal": True, **SCORES, **SINKS},
    "documents": {"causal": True, "key_range": (DOCUMENTS, 60)},
}
ALL_TO_ALL = {
    "causal": {"causal": True},
    "scores": {"window": (11, 3), **SCORES, **SINKS, "bias": randn((HEADS, 1, TOKENS), "float32")},
    "padding": {"kv_lengths": np.array([64, 9], np.int32), "mask": coin((2, 1, TOKENS, TOKENS))},
    "packed": dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), offsets_of([5, 36, 23])),
}
# The function, the layout, the options, the key heads and the keys.
CASES = {
    **{
        f"ring, {layout}, {name}": ("ring", layout, options, 2, TOKENS)
        for layout in ("contiguous", "zigzag")
        for name, options in RING.items()
    },
    "ring, more keys": ("ring", "zigzag", {"causal": True}, HEADS, 96),
    **{f"heads, {name}": ("heads", None, x, 2, TOKENS) for name, x in ALL_TO_ALL.items()},
    "heads, not grouped": ("heads", None, {}, HEADS, 96),
    "triangle, whole bias": ("triangle", None, {}, 2, 24),
    "triangle, split bias": ("triangle", None, {}, 2, 24),
}


class Case:
    """`arrays` are the whole problem's, in the ranks' order, and `axes` those that they split."""

    def __init__(self, name, dtype="float32"):
        self.function, self.layout, options, kv_heads, keys = CASES[name]
        self.options = {n: x for n, x in options.items() if n not in ("bias", "sinks")}
        self.arrays = {n: options[n] for n in ("bias", "sinks") if n in options}
        if self.function == "triangle":
            q, k, v = (randn((1, 8, 2, keys, 16), dtype, seed) for seed in range(3))
            self.arrays = {
                "bias": randn((1, 1, 2, keys, keys), dtype),
                "mask": coin((1, 8, 1, 1, keys)),
            }
            self.axes = dict.fromkeys(("q", "k", "v", "mask", "out", "lse"), 1)
            self.axes |= {"bias": 3} if "split" in name else {}
        else:
            batch = () if "packed" in name else (2,)
            q, k, v = inputs(dtype, TOKENS, keys, HEADS, kv_heads, 16, 24, batch)
            self.axes = dict.fromkeys(("q", "k", "v", "out"), len(batch)) | {"lse": len(batch) + 1}
        if "key_range" in options:
            self.arrays["starts"], self.axes["starts"] = options["key_range"][0], 1
        self.arrays |= {"q": q, "k": k, "v": v}
        self.wanted = [n for n in ("q", "k", "v", "bias", "sinks") if n in self.arrays]
        self.dout = arriving(q, v)

    def reordered(self, name, array, function=distributed.to_zigzag):
        is_split = self.layout == "zigzag" and name in self.axes
        return function(array, RANKS, self.axes[name]) if is_split else array

    def attend(self, put, group, **arrays):
        """With no group, on one device."""
        options = {n: put(x) if isinstance(x, np.ndarray) else x for n, x in self.options.items()}
        if "starts" in arrays:
            options["key_range"] = arrays.pop("starts"), options["key_range"][1]
        alone = anyattn.triangle_attention if self.function == "triangle" else anyattn.attention
        function = {
            "ring": lambda **x: distributed.ring_attention(**x, layout=self.layout),
            "heads": distributed.all_to_all_attention,
            "triangle": distributed.triangle_attention,
        }[self.function]
        given = arrays | options | {"return_lse": True}
        return alone(**given) if group is None else function(**given, group=group)

    def run_torch(self, group=None, shard=lambda name, x: x, device="cpu"):
        """Returns out, lse and the gradients, by name."""
        import torch

        def put(x):
            return torch.tensor(x, device=device)

        arrays = {n: put(shard(n, x)) for n, x in self.arrays.items()}
        leaves = [arrays[n].requires_grad_() for n in self.wanted]
        out, lse = self.attend(put, group, **arrays)
        loss = (out * put(shard("out", self.dout))).sum() + lse.clamp(-9).cos().sum()
        results = out, lse, *torch.autograd.grad(loss, leaves)
        names = "out", "lse", *self.wanted
        return {n: x.detach().cpu().numpy() for n, x in zip(names, results, strict=True)}


def peak_bytes(function, group):
    """Of a training step on one sequence, whatever the group's size."""
    import torch
    from anyattn._bench.machines import NumpyCpu

    def step():
        given = [torch.ones(1, 1024 // group.size(), 32, 128, requires_grad=True) for _ in "qkv"]
        function(*given, group=group, window=(8, 0)).sum().backward()

    step()
    return NumpyCpu().peak_bytes(step)


def main(rank, folder):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), RANKS, rank
    )
    results = {}
    for name in CASES:
        case = Case(name)

        def shard(name, x, case=case):
            x = case.reordered(name, x)
            return np.split(x, RANKS, case.axes[name])[rank] if name in case.axes else x

        results[name] = case.run_torch(dist.group.WORLD, shard)
    halves, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    for function in (distributed.ring_attention, distributed.all_to_all_attention):
        results[function.__name__] = [peak_bytes(function, x) for x in (halves, dist.group.WORLD)]
    (folder / str(rank)).write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))

"""Every family of GPU kernels stays within its tensors, whatever the lengths, offsets and pages.

A large overrun faults. This file is also compute-sanitizer's workload, which sees the small ones.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

import anyattn
import ml_dtypes
import numpy as np
import pytest
from backends import Backend, coin, inputs, offsets_of
from cases import every_option

FLOAT8 = ml_dtypes.float8_e4m3fn
LIMITS = [20, 600, 2000, 2**31, 2**62]  # of the garbage
BATCH = 8


@pytest.fixture(autouse=True)
def poisoned_allocations():
    """Workspaces are left unwritten here, for initcheck."""


@dataclass
class Call:
    queries: int
    keys: int
    indices: str  # the options that get garbage
    dim: int = 64
    dtypes: tuple = ("bfloat16", "bfloat16")  # of q, and of k and v
    heads: int = 2
    kv_heads: int = 1
    page_size: int = 0
    drafts: int = 0  # the columns of a draft_mask
    options: dict = field(default_factory=dict)

    @property
    def has_gradients(self):
        serves = self.page_size or FLOAT8 in self.dtypes or self.drafts
        return self.queries > 16 and not serves

    def good_indices(self):
        pages = self.keys // max(self.page_size, 1)
        each = {
            "cu_seqlens_q": offsets_of([self.queries] * BATCH),
            "cu_seqlens_k": offsets_of([self.keys] * BATCH),
            "q_lengths": np.maximum(self.queries - 3 * np.arange(BATCH), 0),
            "kv_lengths": self.keys - 9 * np.arange(BATCH),
            "kv_starts": np.arange(BATCH),
            "q_offset": np.arange(BATCH),
            "key_range": np.zeros((2, BATCH, self.queries), int) + np.c_[[5, 70]][..., None],
            "page_table": np.arange(BATCH * pages).reshape(BATCH, pages),
        }
        return {name: each[name] for name in self.indices.split()}

    def arguments(self, backend, limit=None, seed=0):
        sizes = self.queries, self.keys, self.heads, self.kv_heads, self.dim
        q, k, v = inputs("float32", *sizes, batch=(BATCH,))
        q, k, v = q.astype(self.dtypes[0]), k.astype(self.dtypes[1]), v.astype(self.dtypes[1])
        options = self.good_indices()
        if limit:
            draw = np.random.default_rng(seed).integers
            options = {name: draw(-limit // 4, limit, x.shape) for name, x in options.items()}
        if "cu_seqlens_q" in options:
            q = q.reshape(-1, *q.shape[2:])
        if "key_range" in options:
            options["key_range"] = tuple(options["key_range"].reshape(2, *q.shape[:-2]))
        if self.drafts:
            options["draft_mask"] = coin((*q.shape[:-2], self.drafts))
        if "cu_seqlens_k" in options or self.page_size:
            tokens = (-1, self.page_size) if self.page_size else (-1,)
            k, v = (x.reshape(*tokens, *x.shape[2:]) for x in (k, v))
        q, k, v = map(backend.put, (q, k, v))
        v = k[..., :512] if self.dim > 512 else v
        return (q, k, v), backend.put_options(self.options | options)


LENGTHS = "q_lengths kv_lengths"
PADDED = f"{LENGTHS} kv_starts q_offset"
PACKED = f"{PADDED} cu_seqlens_q cu_seqlens_k"
PAGED = f"{PADDED} page_table"
CAUSAL, CAPPED = {"causal": True}, {"softcap": 2.0}
SHARED = {"bias": np.ones((2, 70, 135), np.float32), "mask": np.arange(135) < 100}
NARROW = {"dtypes": ("bfloat16", FLOAT8)}

CALLS = {
    "packed": Call(200, 150, PACKED, options=CAUSAL),
    "packed, wider": Call(150, 200, PACKED, 128, options=CAUSAL),
    "packed, general": Call(70, 150, PACKED, 256, options=CAUSAL | CAPPED),
    "long": Call(70, 1100, LENGTHS, 128),
    "long, ordered": Call(150, 1400, PACKED, options=CAUSAL | {"deterministic": True}),
    "long, packed": Call(150, 1400, PACKED, options=CAUSAL),
    "short": Call(
        30, 30, PACKED, heads=16, kv_heads=16, options={"max_seqlen_q": 30, "max_seqlen_k": 30}
    ),
    "short, fused": Call(50, 60, PADDED, options=CAUSAL),
    "long, general": Call(70, 600, LENGTHS, options=CAPPED),
    "biased": Call(70, 600, PADDED, options={"bias": np.ones((BATCH, 2, 70, 600), np.float32)}),
    "every option": Call(
        70, 136, f"{PADDED} key_range", options=every_option("bfloat16", (BATCH,), 2, 70, 136)
    ),
    "packed ranges": Call(150, 200, f"{PACKED} key_range"),
    "packed ranges, padded keys": Call(70, 200, f"{PADDED} cu_seqlens_q key_range", 128),
    "ranges, packed keys": Call(70, 200, f"{PADDED} cu_seqlens_k key_range"),
    "packed ranges, paged": Call(70, 256, f"{PAGED} cu_seqlens_q key_range", page_size=16),
    "drafts": Call(9, 900, PADDED, 128, drafts=9),
    "drafts, packed": Call(40, 150, PACKED, drafts=170, options=CAUSAL),
    "drafts, paged": Call(5, 896, f"{PAGED} cu_seqlens_q key_range", 128, page_size=16, drafts=33),
    "invariant": Call(
        20, 896, f"{PAGED} cu_seqlens_q", page_size=16, options={"batch_invariant": True}
    ),
    "invariant, in segments": Call(
        2, 9008, f"{PAGED} cu_seqlens_q", page_size=16, options={"batch_invariant": True}
    ),
    "stream-K, hinted": Call(
        4, 896, f"{PAGED} cu_seqlens_q", 128, page_size=16, options={"max_seqlen_q": 4}
    ),
    "copied": Call(70, 135, PADDED, 59, options=CAUSAL),
    "shared bias": Call(70, 135, "", 32, kv_heads=2, options=SHARED),
    "float32": Call(70, 135, PACKED, dtypes=("float32", "float32"), options=CAUSAL),
    "wide": Call(70, 135, PACKED, 512, options=CAUSAL),
    "float8": Call(150, 200, PACKED, 128, (FLOAT8, FLOAT8), options=CAUSAL),
    "large pages": Call(150, 256, f"{LENGTHS} page_table", 128, page_size=128, options=CAUSAL),
    "small pages": Call(150, 240, f"{PAGED} cu_seqlens_q", page_size=24, options=CAUSAL),
    "odd pages": Call(150, 240, f"{PAGED} cu_seqlens_q", page_size=20, options=CAUSAL),
    "decoding": Call(1, 900, PADDED, 128, options=CAUSAL),
    "decoding, packed": Call(12, 900, "cu_seqlens_q", options={"num_splits": 9}),
    "decoding, paged": Call(3, 896, PAGED, 128, page_size=16, options=CAUSAL),
    "decoding, float8": Call(1, 896, PAGED, 128, page_size=16, **NARROW),
    "prefill, float8": Call(150, 240, PAGED, 128, page_size=16, options=CAUSAL, **NARROW),
    "latent": Call(1, 640, PAGED, 576, page_size=64),
    "latent, float8": Call(1, 640, PAGED, 576, page_size=64, **NARROW),
    "latent, in pairs": Call(40, 640, f"{LENGTHS} page_table", 576, page_size=64, options=CAUSAL),
    "wide, float8": Call(1, 640, PAGED, 512, page_size=16, **NARROW),
    "wide, by TMA": Call(70, 135, LENGTHS, 512, options=CAUSAL),
    "long, 256": Call(70, 1100, LENGTHS, 256),
}

# With `indices`: the call, its query heads, and its block size.
LISTED_CALLS = {
    "tokens": (Call(20, 150, f"{PACKED} key_range", options=CAUSAL), 2, (1, 1)),
    "short tiles": (Call(20, 150, PADDED, 256, options=CAUSAL | CAPPED), 2, (3, 5)),
    "wide": (Call(10, 70, PACKED, 512), 2, (1, 100)),
    "blocks of queries": (Call(150, 300, f"{LENGTHS} cu_seqlens_k", 128), 2, (64, 64)),
    "fragments of queries": (Call(70, 300, LENGTHS, options={"mask": coin((300,))}), 2, (16, 192)),
    "fragments of heads": (
        Call(10, 300, f"{LENGTHS} q_offset cu_seqlens_q cu_seqlens_k", options=CAUSAL),
        16,
        (1, 128),
    ),
    "top-k": (
        Call(20, 150, f"{LENGTHS} cu_seqlens_q cu_seqlens_k", 576, options=CAUSAL),
        64,
        (1, 1),
    ),
    "paged": (Call(3, 256, PAGED, 128, page_size=16), 32, (1, 32)),
    "paged, by TMA": (Call(3, 256, f"{LENGTHS} page_table", 128, page_size=64), 32, (1, 64)),
    "paged, float8": (Call(3, 256, PAGED, 128, page_size=16, **NARROW), 4, (1, 4)),
    "paged top-k": (Call(1, 640, PAGED, 576, page_size=64, options={"num_splits": 2}), 16, (1, 40)),
    "paged top-k, float8": (Call(1, 640, PAGED, 576, page_size=64, **NARROW), 16, (1, 1)),
}


def listed_arguments(name, backend, limit=None, seed=0):
    call, heads, block_size = LISTED_CALLS[name]
    (q, k, v), options = call.arguments(Backend(), limit, seed)
    q = q.repeat(heads // q.shape[-2], -2)
    shape = *q.shape[:-3], -(-q.shape[-3] // block_size[0]), 1, 5
    indices = np.random.default_rng(seed).integers(-2, limit or 3, shape)
    indices[..., :2] %= 3  # entries that name keys, and repeat
    options |= {"indices": indices, "block_size": block_size}
    if call.dim > 512:
        v, options["v_dim"] = None, 512
    return backend.put_all(q, k, v), backend.put_options(options)


def test_the_calls_reach_every_family():
    if not {"sm80", "sm90a"} <= set(anyattn.build_info().targets):
        pytest.skip("needs a build for sm80 and sm90a")
    sources = (Path(__file__).parent.parent / "cuda").rglob("*.cu*")
    families = {
        x for s in sources for x in re.findall(r'"((?:hopper|portable)_\w+)"', s.read_text())
    }
    reached = set()
    calls = [(*x.arguments(Backend()), x.has_gradients) for x in CALLS.values()]
    for name, (call, *_) in LISTED_CALLS.items():
        calls.append((*listed_arguments(name, Backend()), not call.page_size))
    for given, options, has_gradients in calls:
        for target in ("sm80", "sm90"):
            for backward in {False, has_gradients}:
                plan = anyattn.explain(*given, target=target, backward=backward, **options)
                reached.add(re.split(r"_b?float[13]", plan.kernel)[0])
    # `explain` plans neither forward mode nor a bias with no gradient. They have tests below.
    assert reached == families - {"hopper_jvp", "portable_jvp", "hopper_backward_atomic_biased"}


@pytest.mark.parametrize("name", CALLS)
def test_attention(gpu, name):
    call = CALLS[name]

    def forward(given, options):
        """initcheck does not see what TMA stores, so out starts as zeros."""
        shape = (*given[0].shape[:-1], given[2].shape[-1])
        out = gpu.put(np.zeros(shape, np.float32 if "float32" in call.dtypes else "bfloat16"))
        return anyattn.attention(*given, out=out, return_lse=True, **options)

    out, lse = forward(*call.arguments(gpu))
    for seed, limit in enumerate([None, *LIMITS]):
        given, options = call.arguments(gpu, limit, seed)
        forward(given, options)
        if call.has_gradients:
            anyattn.attention_backward(out, *given, out, lse, **options)
    assert np.isfinite(gpu.get(out)).all()
    np.testing.assert_array_equal(gpu.get(forward(*call.arguments(gpu))[0]), gpu.get(out))


@pytest.mark.parametrize("name", ["packed", "packed, wider", "packed ranges", "float32", "wide"])
def test_forward_mode(gpu, name):
    for seed, limit in enumerate([*LIMITS, None]):
        given, options = CALLS[name].arguments(gpu, limit, seed)
        _, tangent = anyattn.attention_jvp(*given, tangents=given, **options)
    assert np.isfinite(gpu.get(tangent)).all()


def test_a_bias_that_needs_no_gradient(torch_cuda):
    for seed, limit in enumerate([*LIMITS, None]):
        given, options = CALLS["biased"].arguments(torch_cuda, limit, seed)
        anyattn.attention(*(x.requires_grad_() for x in given), **options).sum().backward()
    assert all(np.isfinite(torch_cuda.get(x.grad)).all() for x in given)


@pytest.mark.parametrize("name", LISTED_CALLS)
def test_lists(gpu, name):
    for seed, limit in enumerate([*LIMITS, None]):
        (q, k, v), options = listed_arguments(name, gpu, limit, seed)
        out = gpu.put(np.zeros((*q.shape[:-1], min(q.shape[-1], 512)), "bfloat16"))
        found = [out]
        _, lse = anyattn.attention(q, k, v, out=out, return_lse=True, **options)
        if "page_table" not in options:
            found += anyattn.attention_backward(out, q, k, v, out, lse, **options)
    assert all(np.isfinite(gpu.get(x)).all() for x in found if x is not None)


@pytest.mark.parametrize("places", ["starts", "starts page_table", "starts slots"])
def test_append_and_merge(gpu, places):
    memory = gpu.put(np.zeros((2, BATCH + 2, 16, 2, 64), np.float16))
    k, angles = gpu.put(np.ones((40, 2, 64), np.float16)), gpu.put(np.ones((30, 8), np.float32))
    shapes = {"starts": BATCH, "page_table": (BATCH, 2), "slots": 40, "cu_seqlens": BATCH + 1}
    for seed, limit in enumerate([8, 12, *LIMITS]):
        draw = np.random.default_rng(seed).integers
        options = {x: draw(-limit // 4, limit, shapes[x]) for x in [*places.split(), "cu_seqlens"]}
        caches = memory[0, 1:-1], memory[1, 1:-1]
        anyattn.append_kv(*caches, k, k, rotary=(angles, angles), **gpu.put_options(options))
    after = gpu.get(memory)
    assert after[:, 1:-1].any()
    assert not after[:, [0, -1]].any()

    out, _ = anyattn.merge(memory, gpu.put(np.zeros((2, BATCH + 2, 2, 16), np.float32)))
    np.testing.assert_array_equal(gpu.get(out), after.mean(0))

"""Sizes at which 32-bit offsets and grid limits break, checked on sampled rows."""

import mmap

import anyattn
import numpy as np
import pytest
import reference
from backends import inputs

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def free_gpu_memory():
    yield
    torch.cuda.empty_cache()


def randn(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def check_ends(backend, q, k, v, causal=False):
    """Checks the first, middle and last sequence, on their last head's first and last queries."""
    out, lse = anyattn.attention(q, k, v, causal=causal, return_lse=True)
    assert not out.sum(dtype=torch.float32).isnan()
    count, queries = q.shape[-4], q.shape[-3]
    for n in {0, count // 2, count - 1}:
        q_n, k_n, v_n, out_n = (backend.get(x[..., n, :, -1:, :]) for x in (q, k, v, out))
        for first in {0, max(queries - 16, 0)}:
            rows = slice(first, first + 16)
            reference.assert_matches(
                out_n[..., rows, :, :],
                backend.get(lse[..., n, -1:, rows]),
                q_n[..., rows, :, :],
                k_n,
                v_n,
                causal=causal,
                q_offset=k.shape[-3] - queries + first,
            )


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_long_sweep(torch_cuda, dim, causal):
    for length in (512, 1024, 2048, 4096, 8192, 16384):
        check_ends(
            torch_cuda, *(randn(16384 // length, length, 2048 // dim, dim) for _ in "qkv"), causal
        )


@pytest.mark.parametrize(("batch", "queries", "keys"), [(80_000, 16, 16), (65_536, 1, 40)])
def test_batches_beyond_a_grid_axis(torch_backend, batch, queries, keys):
    check_ends(
        torch_backend,
        *map(
            torch_backend.put, inputs(torch_backend.dtype, queries, keys, 1, dim=8, batch=(batch,))
        ),
    )


def test_heads_beyond_a_grid_axis(torch_backend):
    torch_backend.check(
        *inputs(torch_backend.dtype, 2, 3, heads=70_000, kv_heads=35_000, dim=8, batch=())
    )


def test_overflow_through_a_stride_on_the_cpu():
    q, k, v = inputs("float16", 2304, heads=1, dim=32, batch=())
    sparse = mmap.mmap(-1, 2 * 2304 * 2**20, flags=mmap.MAP_PRIVATE)  # only touched pages are real
    wide = np.frombuffer(sparse, np.float16).reshape(2304, 1, 2**20)
    views = [wide[..., 32 * i : 32 * i + 32] for i in range(4)]
    views[0][...], views[1][...], views[2][...] = q, k, v
    np.testing.assert_array_equal(
        anyattn.attention(*views[:3], out=views[3]), anyattn.attention(q, k, v)
    )


@pytest.mark.large
@pytest.mark.parametrize("dim", [64, 59])
def test_overflow_through_a_stride(torch_cuda, dim):
    wide = torch.empty(2304, 1, 2**20, device="cuda", dtype=torch.bfloat16)
    q, k, v, out = (wide[..., dim * i : dim * i + dim].normal_() for i in range(4))
    want = anyattn.attention(q.contiguous(), k.contiguous(), v.contiguous())
    assert torch.equal(anyattn.attention(q, k, v, out=out), want)


@pytest.mark.large
@pytest.mark.parametrize(
    "shape", [(1, 3000, 4, 3000, 32), (1, 262200, 4, 128, 32), (1, 290000, 4, 128, 29)], ids=str
)
def test_past_2_31_bytes_and_2_32_elements(torch_cuda, shape):
    q, kv = (randn(*shape).transpose(2, 3) for _ in range(2))
    check_ends(torch_cuda, q, kv, kv)


@pytest.mark.large
def test_a_failure_that_holds_most_of_the_memory_does_not_cascade(torch_cuda):
    def fail():
        rows = int(0.8 * torch.cuda.mem_get_info()[0]) // (2 * 1024 * 64)
        hog = torch.empty(rows, 1024, 1, 64, device="cuda", dtype=torch.bfloat16)
        anyattn.attention(hog, hog, hog)

    with pytest.raises(torch.OutOfMemoryError):
        fail()
    check_ends(torch_cuda, *(randn(2048, 1024, 8, 128) for _ in "qkv"), causal=True)

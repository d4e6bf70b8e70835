"""Calls that succeed, are refused or run out of memory leave nothing behind."""

import ctypes
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyattn
import numpy as np
import pytest
from anyattn import _frameworks
from backends import inputs

CALLS = 100_000


class MallocInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t),
                ("unused", ctypes.c_size_t * 2), ("in_heaps", ctypes.c_size_t),
                ("free", ctypes.c_size_t * 2))  # fmt: skip


def held(backend):
    """Returns the bytes of malloc, Python's small objects and the bytes of PyTorch's GPU."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        pytest.skip("needs glibc 2.33")
    mallinfo.restype = MallocInfo
    if backend.on_gpu:
        backend.torch.cuda.synchronize()
    gc.collect()
    info = mallinfo()
    on_device = backend.torch.cuda.memory_allocated() if backend.on_gpu else 0
    return np.array([info.mapped + info.in_heaps, sys.getallocatedblocks(), on_device])


def test_memory_stays_flat(torch_backend, monkeypatch):
    monkeypatch.undo()  # poisoning makes a class for each call
    q, k, v = map(torch_backend.put, inputs(torch_backend.dtype, 2, 3, heads=1, dim=8))
    lengths, out = torch_backend.put(np.array([3, 2])), torch_backend.torch.empty_like(q)

    def five_calls():
        anyattn.attention(q, k, v, causal=True)
        anyattn.attention(q, k, v, out=out, kv_lengths=lengths)
        anyattn.attention_backward(q, q, k, v, *anyattn.attention(q, k, v, return_lse=True))
        try:
            anyattn.attention(q, k, v, softcap=-1)
        except ValueError:
            return
        pytest.fail("a bad call was taken")

    for _ in range(200):
        five_calls()
    before = held(torch_backend)
    for _ in range(CALLS // 5):
        five_calls()
    # The least that one of the five could leak, 32 bytes or one object, is several times this.
    assert (held(torch_backend) - before <= [CALLS, CALLS // 100, 0]).all()


@pytest.mark.parametrize("failing", range(4))
def test_an_allocation_that_fails_frees_those_before_it(viewing_backend, monkeypatch, failing):
    backend = viewing_backend
    given = [backend.put(x) for x in inputs(backend.dtype, 40)]
    saved = [given[0], *given, *anyattn.attention(*given, return_lse=True)]
    adapter, made = type(_frameworks.of("q", given[0])), []
    allocate = adapter.empty

    def empty(self, layout, like):
        if len(made) == failing:
            raise MemoryError
        array = allocate(self, layout, like)
        made.append(weakref.ref(array))
        return array

    sinks = backend.put(np.zeros(2, np.float32))  # whose gradient is a fourth result
    with monkeypatch.context() as patch:
        patch.setattr(adapter, "empty", empty)
        with pytest.raises(MemoryError):
            anyattn.attention_backward(*saved, sinks=sinks)
    gc.collect()
    assert [reference() for reference in made] == [None] * failing
    backend.check_both(*inputs(backend.dtype, 40))


def test_threads_on_their_own_streams_agree_with_serial_calls(torch_cuda):
    torch = torch_cuda.torch
    shapes = [(1, 3000), (700, 700), (2100, 2100), (333, 90)] * 2
    jobs = [[*map(torch_cuda.put, inputs("bfloat16", *sizes, 8, batch=(4,)))] for sizes in shapes]

    def both_passes(given):
        out, lse = anyattn.attention(*given, causal=True, return_lse=True)
        options = {"causal": True, "deterministic": True}
        return out, *anyattn.attention_backward(out, *given, out, lse, **options)[:3]

    def count_differences(given, expected):
        with torch.cuda.stream(torch.cuda.Stream()):
            runs = (zip(both_passes(given), expected, strict=True) for _ in range(100))
            return int(sum((a != b).sum() for pairs in runs for a, b in pairs))

    serial = [both_passes(given) for given in jobs]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(len(jobs)) as pool:
        assert list(pool.map(count_differences, jobs, serial)) == [0] * len(jobs)

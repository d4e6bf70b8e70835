"""Making inputs, and measuring time and memory, on one device."""

from __future__ import annotations

import contextlib
import importlib.util
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .. import _info

Thunk = Callable[[], Any]


class OffStream:
    """A call whose work goes on a stream of another framework's, so only the wall clock sees it."""

    def __init__(self, start: Thunk, wait: Callable[[Any], Any]) -> None:
        self._start, self._wait = start, wait

    def __call__(self) -> Any:
        import torch

        return [torch.from_dlpack(x) for x in self._wait(self._start())]

    def seconds(self, repeats: int) -> float:
        """The clock starts when a first call ends, which hides the delays at both ends."""
        first, last = self._start(), self._start()
        self._wait(first)
        start = time.perf_counter()
        for _ in range(repeats - 1):
            last = self._start()
        self._wait(last)
        return (time.perf_counter() - start) / repeats


class NumpyCpu:
    device = "cpu"
    dtype = "float32"
    torch: Any = None

    def __init__(self) -> None:
        self.facts = _info.devices()[0]
        self._random = np.random.default_rng(0)

    def randn(self, shape: tuple[int, ...], dtype: str) -> Any:
        if dtype == "bfloat16":
            importlib.import_module("ml_dtypes")  # which teaches NumPy the name
        return self._random.standard_normal(shape, np.float32).astype(dtype)

    def widened(self, array: Any) -> Any:
        """Return it in float64, on its device."""
        return array.astype(np.float64)

    def to_float64(self, array: Any) -> np.ndarray[Any, Any]:
        return np.asarray(array, np.float64)

    def seconds(self, call: Thunk, repeats: int) -> float:
        """Return the mean time of a burst of calls."""
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        return (time.perf_counter() - start) / repeats

    def peak_bytes(self, call: Thunk) -> int | None:
        """Return the most that a call adds to the process, its result included. Linux only."""

        def status(field: str) -> int:
            found = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
            return 1024 * int(found[0])

        try:
            _return_freed_memory()
            Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
            before = status("VmRSS")
        except OSError:
            return None
        call()
        return status("VmHWM") - before


def _return_freed_memory() -> None:
    """Otherwise a call could use what malloc has kept, and seem to need none."""
    import ctypes

    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class TorchCpu(NumpyCpu):
    def __init__(self) -> None:
        import torch

        super().__init__()
        self.torch = torch
        torch.manual_seed(0)
        torch.set_num_threads(self.facts.processors)

    def randn(self, shape: tuple[int, ...], dtype: str) -> Any:
        values = self.torch.randn(shape, device=self.device, dtype=getattr(self.torch, dtype))
        values.view(-1)[0].item()  # waits, since a peer may read them on another stream
        return values

    def widened(self, array: Any) -> Any:
        return array.double()

    def to_float64(self, array: Any) -> np.ndarray[Any, Any]:
        return np.asarray(array.detach().double().cpu())


class TorchCuda(TorchCpu):
    device = "cuda"
    dtype = "bfloat16"

    def __init__(self) -> None:
        super().__init__()
        self.facts = _info.devices()[1 + self.torch.cuda.current_device()]
        # Autograd returns to the forward pass's stream, and the default one cannot be captured.
        self.torch.cuda.set_stream(self.torch.cuda.Stream())

    def seconds(self, call: Thunk, repeats: int) -> float:
        if isinstance(call, OffStream):
            return call.seconds(repeats)
        start, stop = (self.torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()  # so that the GPU is not idle while the first timed call is being queued
        start.record()
        for _ in range(repeats):
            call()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1e3 / repeats

    def peak_bytes(self, call: Thunk) -> int | None:
        if isinstance(call, OffStream):  # which has another allocator
            return None
        cuda = self.torch.cuda
        cuda.reset_peak_memory_stats()
        before = cuda.memory_allocated()
        call()
        return int(cuda.max_memory_allocated() - before)

    def graphed(self, call: Thunk, repeats: int) -> Thunk:
        """Return a replay of `repeats` calls, which leaves out their time on the host."""
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph, stream=self.torch.cuda.current_stream()):
            for _ in range(repeats):
                call()

        def replay(held: Thunk = call) -> None:  # the graph reads memory that `call` owns
            graph.replay()

        return replay


Machine = NumpyCpu


def best_machine(device: str | None = None) -> Machine:
    """Return a machine for `device`, or for the best one that both we and PyTorch can use."""
    has_torch = importlib.util.find_spec("torch") is not None
    if device != "cpu" and has_torch:
        import torch

        gpus = _info.devices()[1:]
        if gpus and torch.cuda.is_available() and gpus[torch.cuda.current_device()].supported:
            return TorchCuda()
    if device == "cuda":
        raise ValueError(
            "--device cuda needs PyTorch with CUDA, and a GPU that this build has kernels for. "
            "`python -m anyattn info` lists them."
        )
    return TorchCpu() if has_torch else NumpyCpu()

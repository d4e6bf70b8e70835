"""Runs attention on the best device present, beside the plain formula. `make demo` calls this."""

import os
import statistics
import time
from collections.abc import Callable

import anyattn
import torch
from torch.profiler import ProfilerActivity, profile


def plain_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Causal attention as it is written, with every score in memory."""
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return torch.einsum("bhij,bjhd->bihd", scores.masked_fill(future, -torch.inf).softmax(-1), v)


def best_device() -> tuple[str, torch.dtype, int]:
    if torch.cuda.is_available():
        probe = torch.empty(1, 1, 64, device="cuda", dtype=torch.bfloat16)
        try:
            anyattn.explain(probe, probe, probe)
            return "cuda", torch.bfloat16, 8192
        except anyattn.UnsupportedError as error:
            print(f"Using the CPU, because {error}\n")
    return "cpu", torch.float32, 4096


def milliseconds(call: Callable[[], torch.Tensor]) -> float:
    samples = []
    for _ in range(5):
        start = time.perf_counter()
        call()[0, 0, 0, 0].item()  # waits for a GPU
        samples.append(1e3 * (time.perf_counter() - start))
    return statistics.median(samples)


def peak_megabytes(call: Callable[[], torch.Tensor], device: str) -> float:
    """The most tensor memory that a call holds at once, its result included."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    held = peak = 0
    for event in sorted(trace.events(), key=lambda event: event.time_range.start):
        held += event.self_cpu_memory_usage
        peak = max(peak, held)
    return peak / 1e6


def main() -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # quiets the profiler
    device, dtype, length = best_device()
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, length, 8, 64, device=device, dtype=dtype) for _ in range(3))
    print(f"Causal attention on {device}: {length} tokens, 8 heads of 64, {dtype}\n")
    print(anyattn.explain(q, k, v, causal=True), end="\n\n")

    last_head = [x[:, :, -1:].double() for x in (q, k, v)]
    exact = plain_attention(*last_head)
    calls = {
        "anyattn": lambda: anyattn.attention(q, k, v, causal=True),
        "plain formula": lambda: plain_attention(q, k, v),
    }
    errors = {}
    table = [f"{'':14}{'ms':>10}{'peak MB':>10}{'error against float64':>24}"]
    for name, call in calls.items():
        errors[name] = (call()[:, :, -1:] - exact).abs().max().item()
        figures = f"{milliseconds(call):10.2f}{peak_megabytes(call, device):10.1f}"
        table.append(f"{name:14}{figures}{errors[name]:24.1e}")
    print("\n".join(table))
    if not errors["anyattn"] <= 2 * errors["plain formula"] + 2e-5:
        raise SystemExit("anyattn's result is wrong.")
    print("\nThe results agree.")


if __name__ == "__main__":
    main()

"""Times one of the ring's transfers beside attention, with and without `sm_margin`.

One NCCL rank sends k and v to itself, so it needs only one GPU.
"""

from __future__ import annotations

import statistics

import anyattn
import torch
import torch.distributed as dist

MARGINS = (0, 4, 8, 16, 32)
ROUNDS = 9


def race(q: torch.Tensor, kv: torch.Tensor, margin: int | None) -> tuple[float, float]:
    """Return when the transfer and attention end, in ms. With no margin, the transfer is alone."""
    start, arrived, attended = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    arriving, watcher = torch.empty_like(kv), torch.cuda.Stream()
    torch.cuda._sleep(2_000_000)  # so that the host is ahead of the GPU, as in training
    start.record()
    requests = dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, kv, 0), dist.P2POp(dist.irecv, arriving, 0)]
    )
    if margin is not None:
        anyattn.attention(q, kv[0], kv[1], sm_margin=margin)
    attended.record()
    with torch.cuda.stream(watcher):
        for request in requests:
            request.wait()
        arrived.record()
    torch.cuda.synchronize()
    return start.elapsed_time(arrived), start.elapsed_time(attended)


def main() -> None:
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    q = torch.randn(1, 8192, 16, 128, device="cuda", dtype=torch.bfloat16)
    kv = torch.randn(2, 1, 8192, 4, 128, device="cuda", dtype=torch.bfloat16)
    for margin in (None, *MARGINS):
        times = zip(*(race(q, kv, margin) for _ in range(ROUNDS)), strict=True)
        transfer, attention = map(statistics.median, times)
        beside = "alone" if margin is None else f"sm_margin={margin}, attention {attention:.3f} ms"
        print(f"The transfer ends after {transfer:.3f} ms: {beside}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

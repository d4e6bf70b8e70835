"""The options of a case that changes its scores. Every contender, and the check, reads these."""

from __future__ import annotations

from typing import Any

from .cases import BLOCK, BLOCK_PERIOD, DOCUMENTS, Case
from .machines import Machine

Options = dict[str, Any]


def score_options(case: Case, machine: Machine) -> Options:
    """Such a case needs PyTorch."""
    if case.scores is None:
        return {}
    torch, length = machine.torch, case.length
    tokens = torch.arange(length, device=machine.device, dtype=torch.int32)
    if case.scores in ("bias", "bias gradient"):
        bias = machine.randn((case.batch, case.heads, length, length), case.dtype or machine.dtype)
        return {"bias": bias.requires_grad_(case.scores == "bias gradient")}
    if case.scores == "alibi":
        return {"alibi_slopes": torch.exp2(-8 * (tokens[: case.heads] + 1) / case.heads)}
    if case.scores == "documents":
        starts = tokens - tokens % (length // DOCUMENTS)
        return {"key_range": (starts, starts + length // DOCUMENTS)}
    if case.scores == "blocks":
        return {"mask": (tokens[:, None] // BLOCK + tokens // BLOCK) % BLOCK_PERIOD == 0}
    return {"softcap": 50.0} if case.scores == "softcap" else {"dropout": 0.1}

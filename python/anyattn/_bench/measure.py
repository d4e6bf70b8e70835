"""The method: bursts of calls with rests between, the contenders taking turns, the median round."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from .cases import Case, measures_memory
from .check import check
from .contenders import OURS, contenders
from .machines import Machine, OffStream, Thunk, TorchCuda
from .scores import inputs_of, score_options


class Pace(NamedTuple):
    rounds: int
    burst: float  # seconds
    rest: float


BURSTS = Pace(5, 0.015, 0.03)
SUSTAINED = Pace(3, 0.4, 0)  # the device never rests, so power is its limit
# A pass on a GPU shorter than this would show a peer's Python and not its kernel.
GRAPH_BELOW_SECONDS = 1.2e-3
_CALLS_A_GRAPH = 4
_ELEMENTS_BEYOND_L2 = 2**26  # of k alone


@dataclass
class Row:
    suite: str
    case: str
    flops: float
    graphed: bool = False
    seconds: dict[str, float] = field(default_factory=dict)
    bytes_beyond_output: dict[str, int] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def ratio(self) -> float | None:
        """Our speed over the fastest other contender's."""
        others = [seconds for name, seconds in self.seconds.items() if name != OURS]
        return min(others) / self.seconds[OURS] if others and OURS in self.seconds else None


@contextmanager
def _recording_failure(row: Row, name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        text = str(error).strip().partition("\n")[0]
        memory = isinstance(error, MemoryError) or "out of memory" in text.lower()
        row.failures[name] = "out of memory" if memory else f"{type(error).__name__}: {text}"


def measure(
    suite: str, case: Case, machine: Machine, sustained: bool, peers: Sequence[str] = ()
) -> Row:
    """If `peers` has any names, no others are timed."""
    row = Row(suite, str(case), case.flops)
    calls: dict[str, Thunk] = {}
    sets = _sets_of_inputs(case, machine)
    with _recording_failure(row, OURS):
        inputs = inputs_of(case, machine)
        others = [inputs_of(case, machine) for _ in range(sets - 1)]
        options = score_options(case, machine)
        for name, (bind, computed) in contenders(case, machine, options).items():
            if peers and name not in (OURS, *peers):
                continue
            with _recording_failure(row, name):
                call = bind(computed, *inputs)
                row.errors[name] = check(computed, machine, inputs, options, call())
                if not measures_memory(suite):
                    calls[name] = _in_turn([call, *(bind(computed, *x) for x in others)])
                elif (peak := machine.peak_bytes(call)) is not None:
                    results = inputs[: 1 if case.passes == "forward" else 3]
                    row.bytes_beyond_output[name] = max(0, peak - sum(x.nbytes for x in results))
    pace = SUSTAINED if sustained else BURSTS
    _race(
        row, calls, machine, pace, GRAPH_BELOW_SECONDS * (2 if case.passes == "both" else 1) * sets
    )
    row.seconds = {name: seconds / sets for name, seconds in row.seconds.items()}
    return row


def _sets_of_inputs(case: Case, machine: Machine) -> int:
    """Decoding would otherwise read a small cache from L2."""
    if case.queries is None or machine.device != "cuda":
        return 1
    return math.ceil(_ELEMENTS_BEYOND_L2 * (2 if case.float8 else 1) / math.prod(case.shapes[1]))


def _in_turn(calls: list[Thunk]) -> Thunk:
    return calls[0] if len(calls) == 1 else lambda: [call() for call in calls]


def _race(
    row: Row, calls: dict[str, Thunk], machine: Machine, pace: Pace, graph_below: float
) -> None:
    def running() -> list[str]:
        return [name for name in calls if name not in row.failures]

    estimates = {}
    for name in running():
        with _recording_failure(row, name):
            estimates[name] = machine.seconds(calls[name], 2)
    per_call = dict.fromkeys(calls, 1)
    short = min(estimates.values(), default=1) < graph_below
    if isinstance(machine, TorchCuda) and short:
        row.graphed = True
        for name in running():
            if isinstance(calls[name], OffStream):
                continue
            with _recording_failure(row, name):
                per_call[name] = _CALLS_A_GRAPH
                calls[name] = machine.graphed(calls[name], _CALLS_A_GRAPH)
                estimates[name] = machine.seconds(calls[name], 2)

    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(pace.rounds):
        for name in running():
            time.sleep(pace.rest)
            with _recording_failure(row, name):
                repeats = max(1, round(pace.burst / estimates[name]))
                samples[name].append(machine.seconds(calls[name], repeats) / per_call[name])
    row.seconds = {name: statistics.median(samples[name]) for name in running()}

"""The rule that PyTorch's and JAX's `vmap` share: the mapped axis becomes the first batch axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .._options import AFTER_BATCH, OFFSETS
from .._values import seed_words
from .base import Call, Framework

Arrays = dict[str, Any]


def is_varlen(call: Call) -> bool:
    return any(name in call.arrays for name in OFFSETS)


def needs_a_loop(call: Call) -> bool:
    """Varlen tokens and a paged KV cache can have no batch axes."""
    return is_varlen(call) or "page_table" in call.arrays


def run_batched(
    call: Call,
    size: int,
    framework: Framework,
    broadcast_to: Callable[[Any, tuple[int, ...]], Any],
    run: Callable[[Call], Arrays],
) -> Arrays:
    """Take a call whose arrays all start with an axis of `size` or 1, make it valid, and run it."""
    q = call.arrays["q"]

    def fitted(name: str, array: Any) -> Any:
        if name in AFTER_BATCH:  # whose axes line up from the right
            missing = q.ndim - 3 + len(AFTER_BATCH[name]) - array.ndim
            array = array.reshape((array.shape[0], *[1] * missing, *array.shape[1:]))
        broadcasts = name in ("k", "v", "seed", *AFTER_BATCH) and f"t{name}" not in call.arrays
        if broadcasts and f"d{name}" not in call.results:  # else its gradient would be summed
            return array
        return broadcast_to(array, (size, *array.shape[1:]))

    arrays = {name: fitted(name, x) for name, x in call.arrays.items()}
    settings = dict(call.settings)
    if "seed" in settings:  # an axis that the seed has does not count in a sequence's number
        arrays["seed"] = framework.constant("seed", [seed_words(settings.pop("seed"))], q)
    results = run(call.changed(arrays=arrays, settings=settings))
    return {
        name: x.reshape((size, *call.arrays[name[1:]].shape[1:])) if name[1:] in AFTER_BATCH else x
        for name, x in results.items()
    }

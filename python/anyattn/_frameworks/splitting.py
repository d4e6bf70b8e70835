"""How a call is split between devices, for JAX's sharded arrays and PyTorch's DTensors.

Each device takes its own sequences and heads. Tokens are gathered.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._options import AFTER_BATCH, DESCALES, OFFSETS
from . import mapping
from .base import Call, result_shapes

_KEY_SIDE = ("k", "v", "dk", "dv", "tk", "tv")
HEADS, KEY_HEADS = "h", "g"

# A name for each of an array's axes that can be split, the same in every array, and else None.
Labels = list[str | None]
# For each label, the mesh axes that split it.
Split = dict[str | None, tuple[Any, ...]]


def first_numbered(call: Call) -> int:
    """The first batch axis that counts in the numbers that dropout gives the sequences."""
    return int(call.arrays["seed"].ndim) - 1 if "seed" in call.arrays else 0


def label_axes(call: Call) -> dict[str, Labels]:
    """Label the call's arrays and its results."""
    shapes = {**{name: x.shape for name, x in call.arrays.items()}, **result_shapes(call)}
    *batch, _, heads, _ = shapes["q"]
    key_heads = HEADS if shapes["k"][-2] == heads else KEY_HEADS
    of_heads = {"heads": (HEADS, heads), "key heads": (key_heads, shapes["k"][-2])}

    has_a_list_for_each_head = shapes.get("indices", ())[-2:-1] == (heads,)
    of_heads["lists"] = of_heads["heads" if has_a_list_for_each_head else "key heads"]

    # Dropout's offset can place a shard only if the numbers of its sequences form one run.
    splittable = (
        0 if mapping.is_varlen(call) else first_numbered(call) + 1 if call.drops else len(batch)
    )
    leading = [(f"b{axis}" if axis < splittable else None, size) for axis, size in enumerate(batch)]

    def labels(name: str, shape: tuple[int, ...]) -> Labels | None:
        if name in OFFSETS or len(shape) == 0:
            return [None] * len(shape)
        name = name[1:] if name in ("dbias", "dsinks", "dlse", "tlse") else name
        paged = name in _KEY_SIDE and "page_table" in shapes
        axes: list[tuple[str | None, int]] = [] if paged else [*leading]
        if name == "seed":
            axes = [*axes[: len(shape) - 1], (None, 2)]
        elif name in ("lse", "max") or name in AFTER_BATCH:
            last = AFTER_BATCH.get(name, ("heads", "queries"))
            axes += [of_heads.get(axis, (None, 0)) for axis in last]
        else:
            axes += [(None, 0), of_heads["key heads" if name in _KEY_SIDE else "heads"], (None, 0)]
        axes = ([(None, 0)] * len(shape) + axes)[-len(shape) :]
        pairs = list(zip(axes, shape, strict=True))
        for (label, whole), size in pairs:
            if label and size != whole and not (size == 1 and _broadcasts(name, label)):
                return None
        return [label if size == whole else None for (label, whole), size in pairs]

    found = {name: labels(name, shape) for name, shape in shapes.items()}
    # Shapes that disagree might agree once they are split. Left whole, the core refuses them.
    agree = all(x is not None for x in found.values())
    return {name: x if x and agree else [None] * len(shapes[name]) for name, x in found.items()}


def _broadcasts(name: str, label: str) -> bool:
    if name in _KEY_SIDE:
        return label not in (HEADS, KEY_HEADS)
    return name in AFTER_BATCH or name == "seed"


def devices(mesh_shape: Any, axes: Iterable[Any]) -> int:
    return math.prod([mesh_shape[axis] for axis in axes])


def choose_split(
    labels: Mapping[str, Labels], call: Call, specs: Mapping[str, Sequence[Any]], mesh_shape: Any
) -> Split:
    """Follow q's sharding, and k's along the axes where q has none.

    A spec has the mesh axes that split each of an array's axes, as a `PartitionSpec` does.
    """
    split: Split = {}
    key_heads = call.arrays["k"].shape[-2]
    for name in ("q", "k"):
        for label, size, entry in zip(labels[name], call.arrays[name].shape, specs[name]):  # noqa: B905
            label = HEADS if label == KEY_HEADS else label
            axes = (entry,) if isinstance(entry, str) else tuple(entry or ())
            count = devices(mesh_shape, axes)
            whole_groups = label != HEADS or key_heads % count == 0 or count % key_heads == 0
            free = label not in split and not any(x in axes for x in splitting_axes(split))
            if label and axes and size % count == 0 and whole_groups and free:
                split[label] = axes
    if key_heads % devices(mesh_shape, split.get(HEADS, ())) == 0:
        split[KEY_HEADS] = split.get(HEADS, ())
    return split


def splitting_axes(split: Split) -> list[Any]:
    return [axis for axes in split.values() for axis in axes]


def key_head_axes(labels: Mapping[str, Labels]) -> dict[str, int]:
    """Return the inputs that have an axis of key heads, with that axis."""
    options = {"indices": -2, **dict.fromkeys(DESCALES, -1)}
    rows = {name: -2 for name in ("k", "v", "tk", "tv") if name in labels}
    return {**rows, **{n: x for n, x in options.items() if KEY_HEADS in labels.get(n, ())}}

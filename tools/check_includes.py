"""Checks that includes point one way: each layer takes only from itself and those below it."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A layer's folder, as an include names it, and the layers just below it.
BELOW: dict[str, tuple[str, ...]] = {
    "anyattn": (),
    "bindings": ("anyattn",),
    "core/problem": ("anyattn",),
    "c_api": ("core/problem",),
    "core/validate": ("core/problem",),
    "core/plan": ("core/validate",),
    "core/families": ("core/plan",),
    "core/api": ("core/plan",),
    "cpu": ("core/families",),
    "ptx": (),
    "amd": (),
    "tile": ("ptx", "amd", "core/problem"),
    "runtime": ("tile", "core/plan"),
    "attention": ("tile", "core/families"),
    "support": ("attention", "runtime"),
    "portable": ("support",),
    "hopper": ("support",),
}
NAMES_EVERY_BACK_END = "backends.cpp"


def layer_of(path: str) -> str | None:
    return max((name for name in BELOW if path.startswith(f"{name}/")), key=len, default=None)


def reach(layer: str) -> set[str]:
    return {layer}.union(*map(reach, BELOW[layer]))


def faults_of(path: str, source: str) -> Iterator[str]:
    """`path` is as an include would name the file."""
    if (layer := layer_of(path)) is None:
        yield f"{path} is in no layer"
        return
    for included in re.findall(r'^\s*#\s*include "(.*/.*)"', source, re.MULTILINE):
        if layer_of(included) not in reach(layer):
            yield f"{path} includes {included}, which is not below {layer}"


def main(root: Path) -> int:
    faults: list[str] = []
    for folder in ("bindings", "cpp", "cuda"):
        for file in sorted((root / folder).rglob("*")):
            if file.suffix in (".h", ".cpp", ".cuh", ".cu") and file.name != NAMES_EVERY_BACK_END:
                path = re.sub(r"^(cpp/include|cpp|cuda)/", "", file.relative_to(root).as_posix())
                faults += faults_of(path, file.read_text())
    for fault in faults:
        print(fault, file=sys.stderr)
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(Path(__file__).parent.parent))

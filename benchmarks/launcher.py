"""Run programs.py on a GPU as it is and under the launcher, and compare results and times.

bfloat16 gradients are noisy, so both sides' are also compared with float32's on the same weights.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch


def run(*launcher: str, flags: tuple[str, ...] = ()) -> Any:
    with tempfile.NamedTemporaryFile() as output:
        script = Path(__file__).with_name("programs.py")
        subprocess.run([sys.executable, *launcher, script, output.name, *flags], check=True)
        return torch.load(output.name)


def distance(found: torch.Tensor, wanted: torch.Tensor) -> str:
    return f"{(found - wanted).norm() / wanted.norm():.2%}"


if __name__ == "__main__":
    default, launched = run(), run("-m", "anyattn", "run", "--report")
    for name, (wanted, before) in default.items():
        found, after = launched[name]
        print(
            f"{name}: {1e3 * after:.1f} ms under the launcher, {1e3 * before:.1f} without, "
            f"{before / after:.2f}x. Results differ by {distance(found, wanted)}"
        )
    for name, (exact, _) in run(flags=("--float32",)).items():
        print(
            f"{name} against float32: off by {distance(launched[name][0], exact)} under the "
            f"launcher, {distance(default[name][0], exact)} without"
        )

"""Lets a ROCm build of PyTorch load HIP's runtime before the extension does.

Its wheel brings its own copy, and loads that even if the system's is loaded. In a process with two,
the second sees no GPU. The extension takes whichever is already there.
"""

import importlib
import importlib.util
import sys
from pathlib import Path


def _torch_has_its_own() -> bool:
    spec = importlib.util.find_spec("torch")
    folders = (spec and spec.submodule_search_locations) or ()
    return any(Path(folder, "lib", "libamdhip64.so").exists() for folder in folders)


if "torch" not in sys.modules and _torch_has_its_own():
    importlib.import_module("torch")

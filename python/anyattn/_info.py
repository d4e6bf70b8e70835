"""What was built, and what it can run on."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from . import _core

# DLPack's device types.
CPU, CUDA, ROCM = 1, 2, 10


@dataclass(frozen=True)
class BuildInfo:
    """What this process loaded: the extension `file`, and the `library` that it links."""

    version: str
    commit: str
    compiler: str
    cuda_compiler: str | None
    targets: tuple[str, ...]
    file: str
    hip_compiler: str | None = None
    library: str = ""

    def __str__(self) -> str:
        return (
            f"version   {self.version}\n"
            f"commit    {self.commit}\n"
            f"compiler  {self.compiler}, {self.cuda_compiler or self.hip_compiler or 'no CUDA'}\n"
            f"targets   {', '.join(self.targets)}\n"
            f"file      {self.file}\n"
            f"library   {self.library}"
        )


def build_info() -> BuildInfo:
    """Return the version, commit, compilers, targets and files of the loaded build."""
    version, commit, compiler, nvcc, targets, library, hip = _core.build_info()
    file = str(_core.__file__)
    return BuildInfo(
        version, commit, compiler, nvcc or None, tuple(targets), file, hip or None, library
    )


def cmake_dir() -> Path:
    """Return the folder of the loaded library's CMake package."""
    folder = Path(build_info().library).resolve().parent / "cmake" / "anyattn"
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no CMake package at {folder}; install anyattn with pip.")
    return folder


@dataclass(frozen=True)
class Device:
    label: str
    name: str
    target: str
    processors: int
    supported: bool

    def __str__(self) -> str:
        unit = "threads" if self.label == "cpu" else "multiprocessors"
        verdict = "" if self.supported else "; this build has no kernels for it"
        return f"{self.name} ({self.target}, {self.processors} {unit}){verdict}"


def devices() -> list[Device]:
    """Return the CPU, then every GPU that this build can see."""
    labels = {CPU: "cpu", CUDA: "cuda:{}", ROCM: "rocm:{}"}
    return [
        Device(labels[kind].format(index), name, target, processors, supported)
        for kind, index, name, target, processors, supported in _core.devices()
    ]

"""What was built, and what it can run on."""

from __future__ import annotations

from dataclasses import dataclass

from . import _core

# DLPack's device types.
CPU, CUDA, ROCM = 1, 2, 10


@dataclass(frozen=True)
class BuildInfo:
    """The compiled extension that this process loaded."""

    version: str
    commit: str
    compiler: str
    cuda_compiler: str | None
    targets: tuple[str, ...]
    file: str
    hip_compiler: str | None = None

    def __str__(self) -> str:
        return (
            f"version   {self.version}\n"
            f"commit    {self.commit}\n"
            f"compiler  {self.compiler}, {self.cuda_compiler or self.hip_compiler or 'no CUDA'}\n"
            f"targets   {', '.join(self.targets)}\n"
            f"file      {self.file}"
        )


def build_info() -> BuildInfo:
    """Return the version, commit, compilers, targets and file of the loaded extension."""
    version, commit, compiler, nvcc, targets, file, hip = _core.build_info()
    return BuildInfo(version, commit, compiler, nvcc or None, tuple(targets), file, hip or None)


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

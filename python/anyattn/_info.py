"""What was built, and what it can run on."""

from __future__ import annotations

from dataclasses import dataclass

from . import _core

# DLPack's device types.
CPU, CUDA = 1, 2


@dataclass(frozen=True)
class BuildInfo:
    """The compiled extension that this process loaded."""

    version: str
    commit: str
    compiler: str
    cuda_compiler: str | None
    targets: tuple[str, ...]
    file: str

    def __str__(self) -> str:
        return (
            f"version   {self.version}\n"
            f"commit    {self.commit}\n"
            f"compiler  {self.compiler}, {self.cuda_compiler or 'no CUDA'}\n"
            f"targets   {', '.join(self.targets)}\n"
            f"file      {self.file}"
        )


def build_info() -> BuildInfo:
    """Return the version, commit, compilers, targets and file of the loaded extension."""
    version, commit, compiler, cuda_compiler, targets, file = _core.build_info()
    return BuildInfo(version, commit, compiler, cuda_compiler or None, tuple(targets), file)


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
    return [
        Device("cpu" if kind == CPU else f"cuda:{index}", name, target, processors, supported)
        for kind, index, name, target, processors, supported in _core.devices()
    ]

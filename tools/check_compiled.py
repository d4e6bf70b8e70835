"""Checks compiled kernels for faults that only show as lost speed, or on another machine.

usage: python tools/check_compiled.py BUILD_FOLDER

It needs no GPU. In CUDA objects it finds ptxas's "(C75" notes, spills, divergent loops, matrix
instructions of the wrong shape, and arguments too large for the oldest driver that the manual
promises. In the CPU objects built for AVX it finds code that the linker could share with machines
that have none.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from binaries import print_faults, run

# A demangled name, up to its element type. check_rocm.py reads it too.
PORTABLE_KERNEL = r"portable::(?:KernelConfig|SplitKv|SparseBackward|SharedBias)<"
# Those that `sass_faults` reads. Python would take minutes over the rest.
_TELLING_LINES = r"Function : |MMA|LDSM|LDGSTS|BRA\.DIV"
_WARP_PRODUCTS = {
    "__nv_bfloat16": "HMMA.16816.F32.BF16",
    "__half": "HMMA.16816.F32",
    "float": "HMMA.1688.F32.TF32",
}

# These have no register to spare, and may keep two counters on the stack.
_FULL_KERNELS = r"TopKBackward|WideBackwardI\w+Li576E"


def report_faults(report: str) -> Iterator[str]:
    if "Compiling entry function" not in report:
        yield "ptxas's report names no kernel"
    yield from (line.strip() for line in report.splitlines() if "(C75" in line)
    pattern = r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores"
    for kernel, stack, spilled in re.findall(pattern, report):
        if int(stack) > (8 if re.search(_FULL_KERNELS, kernel) else 0):
            yield f"{kernel} spills {spilled} bytes and has a stack of {stack}"


def expected_widths(kernel: str) -> set[int] | None:
    """Return the N of each 64 x N product that a kernel must have, from its demangled name."""
    if shape := re.search(r"(?:Forward|SplitKv)Shape\{(\d+), (\d+), (\d+), (\d+)", kernel):
        return {int(shape[2]), int(shape[4])}  # P V, and Q K^T
    if shape := re.search(r"hopper::SharedBias<\w+, (\d+), \S+ \S+Shape\{\d+, \d+, (\d+)", kernel):
        return {int(shape[1]), int(shape[2])}
    if shape := re.search(r"hopper::SparseBackward<\w+, (\d+), \S+Shape\{\d+, (\d+)", kernel):
        return {int(shape[1]), int(shape[2])}
    if shape := re.search(r"hopper::Jvp<\w+, (\d+)", kernel):
        return {64, int(shape[1])}
    if "WideForward<" in kernel:
        return {64, 128}
    if "TopKBackward<" in kernel:
        return {32, 64, 128}
    if shape := re.search(r"WideBackward<\w+, (\d+)", kernel):
        return {32, 64, 128} if int(shape[1]) <= 256 else {32, 128}
    pattern = r"Backward<\w+, (\d+), (\d+), \S+Gradients\)(\d), \S+Shape\{\d+, (\d+)"
    if shape := re.search(pattern, kernel):
        dim, value_dim, gradients, columns = map(int, shape.groups())
        half_of_dq = dim // 2 if dim == columns else min(dim, 64)
        # In the order of `Gradients`: Q, KV, K, V, QKV.
        results = [{dim}, {dim, value_dim}, {dim}, {value_dim}, {dim, value_dim, half_of_dq}]
        return {columns} | results[gradients]
    return None


def expected_instructions(kernel: str) -> set[str]:
    """Return a portable kernel's matrix instruction, and its ways to the registers."""
    found = re.search(PORTABLE_KERNEL + r"(\w+),", kernel)
    if not found:
        return set()
    return {_WARP_PRODUCTS[found[1]], "LDSM", "LDGSTS"}


def sass_faults(sass: str) -> Iterator[str]:
    for kernel, code in re.findall(r"Function : (.*)\n((?:(?!\s*Function : ).*\n)*)", sass):
        found = set(map(int, re.findall(r"[HQ]GMMA\.64x(\d+)x", code)))
        expected = expected_widths(kernel)
        if found != (expected or set()):
            yield f"{kernel} has products of widths {sorted(found)}, not {sorted(expected or ())}"
        if ("Forward<__nv_fp8_e4m3" in kernel) != ("QGMMA" in code):
            yield f"{kernel} is wrong about whether its products are in float8"
        decodes = re.search(r"SplitKv<__.*, \S+(Decoding|Mla), .*, false>", kernel)
        if (found or (decodes and "EF_CUDA_SM90" in code)) and "BRA.DIV" in code:
            yield f"{kernel} has a loop that ptxas takes for divergent, which slows all its warps"
        wanted = expected_instructions(kernel)
        used = set(re.findall(r"\bHMMA\S+", code))
        used |= set(re.findall(r"\b(LDSM|LDGSTS)", code)) & wanted
        if used != wanted:
            yield f"{kernel} has the instructions {sorted(used)}, not {sorted(wanted)}"


def promised_driver() -> int:
    """Return the oldest driver in the manual's table."""
    manual = (Path(__file__).parents[1] / "docs/building.md").read_text()
    return min(map(int, re.findall(r"^\| nvcc [^|]*\| (\d{3})\b", manual, re.MULTILINE)))


def argument_faults(elf: str, driver: int) -> Iterator[str]:
    sizes = re.findall(r"EIATTR_CBANK_PARAM_SIZE\s+Format:\s+\S+\s+Value:\s+(0x\w+)", elf)
    largest = max(int(size, 16) for size in sizes)
    if largest > 4096 and driver < 530:
        yield f"a kernel takes {largest} bytes of arguments, which driver {driver} cannot pass"


def symbol_faults(symbols: str, isa: str) -> Iterator[str]:
    for kind, name in re.findall(r"^\w+ (\w) (.*)$", symbols, re.MULTILINE):
        if kind in "TW" and f"::{isa}::" not in name:
            yield f"{name} is compiled for {isa}, and other code could link to it"
        if name.startswith("_GLOBAL__sub_I"):
            yield f"{isa} code runs at load, before the processor is known"


def faults_of(binary: Path) -> list[str]:
    if binary.name.endswith(".cu.o"):
        report = Path(f"{binary}.ptxas").read_text()
        lines = run("grep", "-E", _TELLING_LINES, text=run("cuobjdump", "-sass", binary))
        sass = run("c++filt", text=lines)
        arguments = argument_faults(run("cuobjdump", "-elf", binary), promised_driver())
        return [*report_faults(report), *sass_faults(sass), *arguments]
    isa = re.findall(r"anyattn_(a\w+)\.dir", str(binary))[0]
    return list(symbol_faults(run("nm", "--demangle", "--defined-only", binary), isa))


def main(build: Path) -> int:
    if not any(build.rglob("anyattn_baseline.dir/**/*.o")):
        raise SystemExit(f"{build} holds no build of anyattn.")
    binaries = sorted([*build.rglob("*.cu.o"), *build.rglob("anyattn_a[vm]x*.dir/**/*.o")])
    return print_faults(build, binaries, faults_of)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)

"""Checks the code objects of a build for AMD's GPUs.

usage: python tools/check_rocm.py BUILD_FOLDER

It needs no GPU. It finds kernels that do not multiply with MFMA, that use scratch memory at the
main head sizes, that load a tile's vectors one by one or read V's elements so, or that have more
LDS than the planner knows of.
"""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from binaries import print_faults, run
from check_compiled import PORTABLE_KERNEL

LLVM = Path("/usr/lib/llvm-22/bin")
LDS_BYTES = 65536
WIDEST_MAIN_HEAD = 128
_PRODUCTS = {
    "anyattn::bf16": {"16x16x16bf16"},
    "_Float16": {"16x16x16f16"},
    "float": {"16x16x4f32"},
}


def llvm(tool: str, *arguments: str | Path, text: str | None = None) -> str:
    return run(str(LLVM / tool), *arguments, text=text)


def code_objects(binary: Path, folder: Path) -> Iterator[tuple[str, Path]]:
    """Yield each architecture, and its code."""
    bundle = folder / "bundle"
    llvm("llvm-objcopy", f"--dump-section=.hip_fatbin={bundle}", binary, folder / "rest")
    bundler = "clang-offload-bundler", "--type=o", f"--input={bundle}"
    for target, arch in re.findall(r"(hip\S+-(gfx\w+))", llvm(*bundler, "--list")):
        llvm(*bundler, "--unbundle", f"--targets={target}", f"--output={folder / arch}")
        yield arch, folder / arch


def kernel_faults(arch: str, kernel: str, facts: dict[str, int], code: str) -> Iterator[str]:
    config = re.search(PORTABLE_KERNEL + r"([\w:]+), (?:[\w:]+, )?(\d+),", kernel)
    # An attention kernel asks for its LDS at launch, and a static_assert holds that to the limit.
    if (lds := facts["group_segment_fixed_size"]) > (0 if config else LDS_BYTES):
        yield f"has {lds} bytes of static LDS"
    # Not by its size: scalars that spill into vector registers leave a few unused bytes.
    in_scratch = re.search(r"\b(scratch|buffer)_(load|store)|src_private_base", code)
    if in_scratch and (not config or int(config[2]) <= WIDEST_MAIN_HEAD):
        yield f"uses {facts['private_segment_fixed_size']} bytes of scratch"
    if not config:
        return
    if "flat_load_dwordx4" in code:
        yield "loads vectors through flat addresses, which wait for stores to LDS"
    between_waits = re.split(r"s_waitcnt[^\n]*vmcnt", code)
    if max(part.count("global_load_dwordx4") for part in between_waits) < 2:
        yield "waits for each vector of a tile before it loads the next"
    if re.search(r"::(Attending|Decoding|Mla|Tangents),", kernel) and "ds_read_u16" in code:
        yield "reads V from LDS one element at a time"
    wanted = _PRODUCTS[config[1]]
    if (arch, config[1]) == ("gfx90a", "_Float16"):  # see amd/factors.cuh
        wanted = wanted | _PRODUCTS["float"]
    shapes = re.findall(r"v_mfma_f32_(\d+x\d+x\d+)_?(b?f\d+)", code)
    if (used := set(map("".join, shapes))) != wanted:
        yield f"has the MFMAs {sorted(used)}, not {sorted(wanted)}"


def faults_of(binary: Path) -> Iterator[str]:
    count = 0
    with tempfile.TemporaryDirectory() as folder:
        for arch, file in code_objects(binary, Path(folder)):
            parts = re.split(r"(?m)^\w+ <(\w+)>:$", llvm("llvm-objdump", "-d", file))
            code = dict(zip(parts[1::2], parts[2::2], strict=True))
            for entry in llvm("llvm-readelf", "--notes", file).split("- .agpr_count")[1:]:
                (symbol,) = re.findall(r"\.symbol: +(\w+)\.kd", entry)
                kernel = llvm("llvm-cxxfilt", symbol).strip()
                facts = {name: int(x) for name, x in re.findall(r"\.(\w+): +(\d+)\n", entry)}
                for fault in kernel_faults(arch, kernel, facts, code[symbol]):
                    yield f"{arch}: {kernel} {fault}"
                count += 1
    if count == 0:
        yield "it holds no kernel"


def main(build: Path) -> int:
    binaries = sorted(build.rglob("anyattn_amd.dir/**/*.o"))
    if not binaries:
        raise SystemExit(f"{build} holds no build of anyattn for AMD's GPUs.")
    return print_faults(build, binaries, faults_of)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])) if len(sys.argv) == 2 else __doc__)

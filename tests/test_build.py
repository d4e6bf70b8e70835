"""The build's decisions, and that the compiled-code check can fail."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import check_compiled
import check_includes
import check_rocm
import pytest

ROOT = Path(__file__).parent.parent
GIB = 2**30
pytestmark = pytest.mark.skipif(shutil.which("cmake") is None, reason="needs CMake")


def cmake(tmp_path, script, **environment):
    (tmp_path / "script.cmake").write_text(f"cmake_minimum_required(VERSION 3.26)\n{script}")
    inherited = {
        n: x
        for n, x in os.environ.items()
        if n not in ("MAX_JOBS", "ANYATTN_CUDA_ARCHS", "ANYATTN_HIP_ARCHS", "CUDACXX")
    }
    done = subprocess.run([shutil.which("cmake"), "-P", tmp_path / "script.cmake"], text=True,
                          env=inherited | environment, capture_output=True)  # fmt: skip
    return " ".join((done.stdout + done.stderr).split())


def pool_size(tmp_path, files, **environment):
    """On a machine of 128 cores and 16 GiB."""
    for name, text in (
        {"proc/meminfo": "MemTotal: 1 kB\nMemAvailable:   16777216 kB\n"} | files
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    script = f"""include({ROOT}/cmake/JobPool.cmake)
    set(ANYATTN_JOB_MIB 1024)
    anyattn_available_mib(mib {tmp_path})
    anyattn_pool_size(size reason 128 ${{mib}})
    message(${{size}})"""
    return cmake(tmp_path, script, **environment)


@pytest.mark.parametrize(
    ("files", "size"),
    [
        ({}, 16),
        ({"proc/meminfo": "MemAvailable: 1073741824 kB"}, 128),
        ({"proc/meminfo": "MemAvailable: 1000 kB"}, 1),
        ({"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": f"{4 * GIB}\n"}, 4),
        ({"proc/self/cgroup": "0::/pod/job\n", "sys/fs/cgroup/pod/job/memory.max": "max\n",
          "sys/fs/cgroup/pod/memory.max": f"{8 * GIB}\n",
          "sys/fs/cgroup/pod/memory.stat": f"anon {3 * GIB}\nfile {4 * GIB}\n"}, 5),
        ({"proc/self/cgroup": "4:memory:/job\n",
          "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712\n",
          "sys/fs/cgroup/memory/job/memory.limit_in_bytes": f"{2 * GIB}\n"}, 2),
    ],
)  # fmt: skip
def test_the_job_pool_fits_the_memory(tmp_path, files, size):
    assert pool_size(tmp_path, files) == str(size)


def test_max_jobs(tmp_path):
    assert pool_size(tmp_path, {}, MAX_JOBS="3") == "3"
    assert 'MAX_JOBS is "0"' in pool_size(tmp_path, {}, MAX_JOBS="0")


@pytest.mark.parametrize(
    ("setting", "programs", "expected"),
    [
        ("", {}, "CPU only (nvcc was not found) []"),
        ("90a", {}, "nvcc was not found. Put it on the PATH"),
        ("none", {"nvcc": ""}, "CPU only (ANYATTN_CUDA_ARCHS=none) []"),
        ("", {"nvcc": ""}, "[80;90a]"),
        ("", {"nvcc": "", "nvidia-smi": "echo 9.0; echo 7.5; echo 8.6; echo 9.0"}, "[90a;86]"),
        ("80;87;90a", {"nvcc": ""}, "[80;87;90a]"),
        ("9.0", {"nvcc": ""}, 'ANYATTN_CUDA_ARCHS has "9.0"'),
    ],
)
def test_choice_of_architectures(tmp_path, setting, programs, expected):
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    script = f"""include({ROOT}/cmake/CudaArchs.cmake)
    set(CMAKE_IGNORE_PATH /usr/local/cuda /usr/local/cuda/bin)
    anyattn_choose_cuda_archs(archs)
    message("[${{archs}}]")"""
    environment = {"PATH": str(tmp_path), "CUDA_HOME": "", "CUDA_PATH": ""}
    assert expected in cmake(tmp_path, script, ANYATTN_CUDA_ARCHS=setting, **environment)


@pytest.mark.parametrize(
    ("hip", "cuda", "present", "expected"),
    [
        ("", "", "", "[]"),
        ("gfx942,gfx90a gfx942", "", "", "[gfx942;gfx90a]"),
        ("gfx90a", "none", "gfx942", "[gfx90a]"),
        ("", "", "gfx000 gfx1100 gfx942 gfx942", "(the GPUs present) [gfx942]"),
        ("", "", "gfx000 gfx1201 gfx1201", "no kernels for gfx1201, so this build will not run"),
        ("", "", "gfx000 gfx950", "(the GPUs present) [gfx950]"),
        ("", "80", "gfx942", "[]"),
        ("none", "", "gfx942", "[]"),
        ("gfx1100", "", "", 'ANYATTN_HIP_ARCHS has "gfx1100"'),
        ("gfx942", "80", "", "a build serves one vendor"),
    ],
)
def test_choice_of_amd_architectures(tmp_path, hip, cuda, present, expected):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/rocm_agent_enumerator").write_text(f"#!/bin/sh\necho {present}\n")
    (tmp_path / "bin/rocm_agent_enumerator").chmod(0o755)
    script = f"""include({ROOT}/cmake/HipArchs.cmake)
    anyattn_choose_hip_archs(archs)
    message("[${{archs}}]")"""
    settings = {"ANYATTN_HIP_ARCHS": hip, "ANYATTN_CUDA_ARCHS": cuda, "ROCM_PATH": str(tmp_path)}
    printed = cmake(tmp_path, script, **settings)
    assert expected in printed
    assert ("Warning" in printed) == ("gfx1201" in present)


def test_a_wrong_dlpack_folder_is_named(tmp_path):
    script = f"""include({ROOT}/cmake/ThirdPartyHeaders.cmake)
    set(found TRUE)
    set(ANYATTN_DLPACK_DIR {tmp_path} CACHE PATH "")
    anyattn_find_dlpack(folder)"""
    assert "has no dlpack/dlpack.h" in cmake(tmp_path, script)


def test_header_packages_are_pinned_alike():
    pinned = re.findall(
        r"_VERSION ([\d.]+)\)", (ROOT / "cmake/ThirdPartyHeaders.cmake").read_text()
    )
    requirements = (ROOT / "pyproject.toml").read_text()
    assert f"jaxlib=={pinned[0]}" in requirements
    assert f"apache-tvm-ffi=={pinned[1]}" in requirements


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
def test_the_check_finds_narrow_products_serialisation_and_spills(tmp_path):
    binary = tmp_path / "planted.cu.o"
    subprocess.run(["sh", ROOT / "cmake/keep_ptxas_report.sh", "nvcc", "-std=c++20", "-Xptxas=-v",
                    "-gencode=arch=compute_90a,code=sm_90a", f"-I{ROOT}/cuda", "-c",
                    ROOT / "tests/planted_faults.cu", "-o", binary], check=True)  # fmt: skip
    faults = "\n".join(check_compiled.faults_of(binary))
    assert "products of widths [32], not [128]" in faults
    assert "(C75" in faults
    assert "has a stack of" in faults
    elf = check_compiled.run("cuobjdump", "-elf", binary)
    assert "4100 bytes of arguments" in "".join(check_compiled.argument_faults(elf, driver=525))
    assert not list(check_compiled.argument_faults(elf, check_compiled.promised_driver()))


@pytest.mark.parametrize(
    ("code", "faulty"),
    [
        ("LDGSTS.E.128 LDSM.16.M88.4 HMMA.16816.F32 R0", False),
        ("LDGSTS.E.128 LDSM.16.M88.4 HMMA.1688.F32 R0", True),
        ("LDGSTS.E.128 LDSM.16.M88.4 FFMA R0", True),
        ("LDG.E.128 LDSM.16.M88.4 HMMA.16816.F32 R0", True),
    ],
)
def test_the_check_knows_the_portable_instructions(code, faulty):
    sass = f"Function : attention_kernel<anyattn::portable::KernelConfig<__half, 64>>\n{code}\n"
    assert len(list(check_compiled.sass_faults(sass))) == faulty


def test_the_check_finds_a_divergent_loop():
    sass = "Function : attention_kernel<ForwardShape{64, 64, 2, 64}>\nHGMMA.64x64x16 R0\n"
    assert not list(check_compiled.sass_faults(sass))
    (fault,) = check_compiled.sass_faults(f"{sass}BRA.DIV UR4, 0x10\n")
    assert "divergent" in fault


@pytest.mark.skipif(not (check_rocm.LLVM / "clang++").exists(), reason="needs Debian's ROCm")
def test_the_rocm_check_finds_scalar_products_scratch_and_hidden_lds(tmp_path):
    binary = tmp_path / "planted.o"
    subprocess.run([check_rocm.LLVM / "clang++", "-x", "hip", "-O3", "-nogpulib", "-nogpuinc",
                    "--offload-arch=gfx942", "--offload-arch=gfx90a", "-D__HIP_PLATFORM_AMD__",
                    "-c", ROOT / "tests/planted_faults.hip", "-o", binary], check=True)  # fmt: skip
    faults = "\n".join(check_rocm.faults_of(binary))
    for fault in ("the MFMAs [], not", "bytes of scratch", "256 bytes of static LDS"):
        assert faults.count(fault) == 2


@pytest.mark.parametrize(("read", "found"), [("ds_read_u16", True), ("ds_read_b64", False)])
def test_the_amd_check_finds_v_read_by_elements(read, found):
    kernel = "anyattn::portable::KernelConfig<anyattn::bf16, 64, anyattn::portable::Attending, S>"
    faults = check_rocm.kernel_faults("gfx942", kernel, {"group_segment_fixed_size": 0}, read)
    assert any("reads V" in fault for fault in faults) == found


def test_the_check_finds_shared_avx_code():
    symbols = (
        "00 W int const& std::min<int>(int const&, int const&)\n00 W anyattn::cpu::avx2::f()\n"
    )
    (fault,) = check_compiled.symbol_faults(symbols, "avx2")
    assert "std::min" in fault


@pytest.mark.parametrize(
    ("path", "included", "faults"),
    [
        ("hopper/kernel.cuh", "core/problem/band.h", 0),
        ("hopper/kernel.cuh", "support/tile_scheduler.h", 0),
        ("hopper/kernel.cuh", "portable/loaders.cuh", 1),
        ("core/plan/planner.cpp", "cpu/tasks.h", 1),
        ("core/plan/planner.cpp", "core/families/dense.h", 1),
        ("core/validate/qkv.cpp", "core/plan/kernel.h", 1),
        ("core/problem/problem.h", "core/validate/tensor.h", 1),
        ("bindings/module.cpp", "core/problem/problem.h", 1),
        ("elsewhere/new.h", "core/problem/problem.h", 1),
    ],
)
def test_the_include_check_finds_what_points_up(path, included, faults):
    assert len(list(check_includes.faults_of(path, f'#include "{included}"\n'))) == faults

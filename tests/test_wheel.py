"""An installed wheel, editable or not, serves C and C++ programs too."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import anyattn
import pytest
from anyattn.__main__ import main

ROOT = Path(__file__).resolve().parent.parent
EXTENSION = Path(anyattn.build_info().file).resolve()
LIBRARY = Path(anyattn.build_info().library).resolve()


def run(*command, **environment):
    return subprocess.check_output(command, env=os.environ | environment, text=True)


@pytest.mark.skipif(shutil.which("cmake") is None, reason="needs CMake")
@pytest.mark.skipif(EXTENSION.parent == ROOT / "python/anyattn", reason="needs an installed wheel")
def test_the_c_example_builds_against_the_wheel(tmp_path):
    folder = run(sys.executable, "-m", "anyattn", "info", "--cmake-dir").strip()
    run("cmake", "-S", ROOT / "examples/c", "-B", tmp_path, f"-Danyattn_DIR={folder}")
    run("cmake", "--build", tmp_path)
    assert "matches the plain formula" in run(tmp_path / "attention")
    (linked,) = re.findall(r"libanyattn.so => (\S+)", run("ldd", tmp_path / "attention"))
    assert Path(linked).resolve() == LIBRARY


def test_a_missing_cmake_package_is_an_error(tmp_path, monkeypatch, capsys):
    facts = list(anyattn._core.build_info())
    facts[5] = str(tmp_path / "libanyattn.so")
    monkeypatch.setattr(anyattn._core, "build_info", lambda: facts)
    assert main(["info", "--cmake-dir"]) == 2
    printed = capsys.readouterr()
    assert "no CMake package" in printed.err
    assert not printed.out


def test_the_extension_takes_the_kernels_from_the_library():
    assert LIBRARY.name == "libanyattn.so"
    assert "U anyattn::run(" in run("nm", "-DC", "--undefined-only", EXTENSION)


@pytest.mark.skipif(anyattn.build_info().hip_compiler is not None, reason="ROCm follows that path")
def test_another_library_on_the_loaders_path_is_not_taken(tmp_path):
    shutil.copy(LIBRARY, tmp_path)
    path = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
    code = "import anyattn; print(anyattn.build_info().library)"
    assert Path(run(sys.executable, "-c", code, LD_LIBRARY_PATH=path).strip()).resolve() == LIBRARY

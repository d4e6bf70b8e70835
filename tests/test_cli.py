"""`python -m anyattn`, on cases small enough for a test. No timing is asserted."""

import dataclasses
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import anyattn
import numpy as np
import pytest
from anyattn.__main__ import main
from anyattn._bench import cases, contenders, machines, run

SMALL = [cases.Case(1, 100, 2, 128, causal=True), cases.Case(2, 64, 4, 32, kv_heads=2)]


@pytest.fixture
def bench(monkeypatch, tmp_path):
    monkeypatch.setitem(cases.SUITES, "forward", {"cpu": SMALL})
    monkeypatch.setitem(
        cases.SUITES, "window", {"cpu": [cases.Case(1, 200, 1, 16, True, window=20)]}
    )
    training = [dataclasses.replace(case, passes="both") for case in SMALL]
    monkeypatch.setitem(cases.SUITES, "training", {"cpu": training})
    monkeypatch.setitem(cases.SUITES, "memory", {"cpu": SMALL[:1]})

    def invoke(*arguments):
        status = main(["bench", "--device", "cpu", "--output", str(tmp_path), *arguments])
        return status, json.loads((tmp_path / "results.json").read_text())["rows"]

    return invoke


def test_info_answers_for_hardware_that_is_absent(capsys):
    assert main(["info", "--target", "baseline"]) == 0
    assert capsys.readouterr().out.count("any head size") == 8
    assert main(["info", "--target", "sm90"]) == 0
    printed = capsys.readouterr().out
    assert "float64   backward  no kernel" in printed
    if "sm90a" in anyattn.build_info().targets:
        assert "bfloat16  forward   head sizes to 512, such as hopper_forward_bfloat16" in printed


@pytest.mark.parametrize("target", ["sm12", ""])
def test_info_refuses_an_unknown_target(capsys, target):
    assert main(["info", "--target", target]) == 2
    printed = capsys.readouterr()
    assert "sm90" in printed.err
    assert not printed.out


def test_info_shows_what_is_loaded(capsys):
    info = anyattn.build_info()
    assert Path(info.file) == Path(anyattn._core.__file__)
    assert info.version == anyattn.__version__ == metadata.version("anyattn")
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in (info.file, info.commit, "baseline", "threads", "numpy"))
    assert info.library in printed


def test_info_shows_a_stale_copy_that_is_earlier_on_the_path(tmp_path):
    stale = shutil.copytree(Path(anyattn.__file__).parent, tmp_path / "anyattn")
    shutil.copy(anyattn._core.__file__, stale)
    shutil.copy(anyattn.build_info().library, stale)
    # Without the site's hooks, through which an editable install would win.
    path = os.pathsep.join([str(tmp_path), str(Path(np.__file__).parent.parent)])
    command = [sys.executable, "-S", "-m", "anyattn", "info"]
    printed = subprocess.check_output(command, env={"PYTHONPATH": path}, text=True)
    assert f"file      {stale}" in printed
    assert f"library   {stale}" in printed


def test_the_binaries_link_no_framework_and_no_driver():
    info = anyattn.build_info()
    needed = subprocess.check_output(["readelf", "-d", info.file, info.library], text=True)
    names = set(re.findall(r"NEEDED.*\[(?:lib)?([a-z+]+)", needed))
    assert "c" in names
    assert names <= {"c", "m", "dl", "rt", "pthread", "stdc++", "gcc", "ld", "amdhip", "anyattn"}


def test_options_show_in_the_signature():
    parameters = inspect.signature(anyattn.attention).parameters
    assert parameters["causal"].default is False
    assert parameters["window"].kind is inspect.Parameter.KEYWORD_ONLY


def test_bench_writes_a_table_json_and_a_plot(bench, tmp_path, capsys):
    status, rows = bench("--suite", "forward", "window", "memory")
    assert status == 0
    assert [row["failures"] for row in rows] == [{}] * 4
    assert rows[0]["ratio"] == rows[0]["seconds"]["PyTorch"] / rows[0]["seconds"]["anyattn"]
    assert set(rows[2]["seconds"]) == {"anyattn", "anyattn causal"}
    assert "anyattn" in rows[3]["bytes_beyond_output"]
    assert "Geometric mean" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    assert "[4/4]" in capsys.readouterr().err


def test_a_failing_peer_is_a_row(bench, monkeypatch, tmp_path):
    def greedy(case, q, k, v):
        raise MemoryError

    peers = {"greedy": greedy, "wrong": lambda case, q, k, v: lambda: q}
    monkeypatch.setattr(contenders, "peers", lambda *_: peers)
    status, (row,) = bench("--suite", "forward", "--only", "d128")
    assert status == 0
    assert list(row["seconds"]) == ["anyattn"]
    assert row["failures"]["greedy"] == "out of memory"
    assert "wrong result" in row["failures"]["wrong"]
    assert "out of memory" in (tmp_path / "results.md").read_text()


def test_bench_fails_if_we_are_wrong(bench, monkeypatch):
    monkeypatch.setattr(contenders, "attention", lambda q, k, v, **_: q)
    assert bench("--suite", "forward", "--only", "d128")[0] == 1


@pytest.mark.parametrize("spoilt", range(3))
def test_bench_checks_every_gradient(bench, monkeypatch, spoilt):
    def wrong(case, *inputs):
        call = contenders._ours({}, case, *inputs)
        return lambda: [1.01 * x if i == spoilt else x for i, x in enumerate(call())]

    monkeypatch.setattr(contenders, "peers", lambda *_: {"wrong": wrong})
    status, rows = bench("--suite", "training")
    assert status == 0
    assert all("wrong result" in row["failures"]["wrong"] for row in rows)


def test_bench_needs_no_pytorch(bench, monkeypatch):
    monkeypatch.setattr(run, "best_machine", lambda device: machines.NumpyCpu())
    status, rows = bench("--suite", "forward", "training")
    assert (status, list(rows[1]["seconds"])) == (0, ["anyattn"])


def test_a_filter_that_matches_nothing(capsys):
    assert main(["bench", "--device", "cpu", "--only", "d7000"]) == 2
    assert 'no case\'s name has "d7000"' in capsys.readouterr().err


def test_an_interrupted_run_keeps_its_rows(bench, monkeypatch, tmp_path):
    def measure(suite, case, *rest, whole=run.measure):
        if case is SMALL[1]:
            raise KeyboardInterrupt
        return whole(suite, case, *rest)

    monkeypatch.setattr(run, "measure", measure)
    with pytest.raises(KeyboardInterrupt):
        bench("--suite", "forward")
    assert len(json.loads((tmp_path / "results.json").read_text())["rows"]) == 1

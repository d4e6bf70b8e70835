"""`python -m anyattn run`, as a user calls it."""

import os
import signal
import subprocess
import sys
import textwrap
import venv

import pytest

ATTEND = """
def attend(times=1):
    import anyattn, numpy
    for _ in range(times):
        anyattn.attention(*[numpy.ones((1, 4, 1, 8))] * 3)
"""
VERSION = "from importlib import metadata; print(metadata.version('flash-attn'), flush=True)"


@pytest.fixture
def launch(tmp_path, tmp_path_factory):
    """Writes main.py, and runs the launcher beside it. Its temporary files must all go."""
    temporary = tmp_path_factory.mktemp("t")  # short, as a socket's path must be

    def run(source, *arguments, status=0, flags=(), path=()):
        (tmp_path / "main.py").write_text(textwrap.dedent(source))
        folders = [*map(str, path), *filter(None, [os.environ.get("PYTHONPATH")])]
        settings = {"TMPDIR": str(temporary), "PYTHONPATH": os.pathsep.join(folders)}
        command = [sys.executable, *flags, "-m", "anyattn", "run", *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done

    yield run
    assert not list(temporary.glob("anyattn-*"))


@pytest.mark.parametrize("program", [["main.py"], ["-m", "main"], ["--", "main.py"]])
def test_the_program_has_its_arguments_flags_and_status(launch, program):
    source = "import sys; print(__name__, sys.flags.optimize, *sys.argv[1:]); sys.exit(3)"
    done = launch(source, *program, "--report", "-m", "--", "-h", status=3, flags=["-O"])
    assert (done.stdout, done.stderr) == ("__main__ 1 --report -m -- -h\n", "")


def test_a_signal_reaches_the_caller(launch):
    launch("import signal; signal.raise_signal(signal.SIGTERM)", "main.py", status=-signal.SIGTERM)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [([], "needs a script"), (["--install", "flash", "main.py"], "must be one of flash_attn, ")],
)
def test_bad_arguments(launch, arguments, error):
    assert error in launch("", *arguments, status=2).stderr


def test_nothing_is_imported_until_the_program_imports_it(launch):
    source = f"""
    import importlib.util, sys
    {VERSION}
    print(all(map(importlib.util.find_spec, ["flash_attn", "flash_attn_interface"])))
    print(*{{"anyattn", "numpy", "torch", "transformers"}} & set(sys.modules))
    """
    done = launch(source, "--report", "main.py")
    assert done.stdout.split() == ["2.8.3", "True"]
    assert done.stderr == "anyattn: took 0 forward and 0 backward calls\n"


def test_only_the_named_drop_ins_are_installed(launch):
    source = """
    from importlib.util import find_spec
    print(find_spec("flash_attn_2_cuda"), find_spec("flash_attn_3").name)
    """
    done = launch(source, "--install", "flash_attn_3,sdpa", "main.py")
    assert done.stdout == "None flash_attn_3\n"


def test_flash_mla_is_installed_by_name(launch):
    source = """
    from flash_mla import get_mla_metadata
    from flash_mla.flash_mla_interface import flash_mla_with_kvcache
    print(get_mla_metadata.__module__ == flash_mla_with_kvcache.__module__)
    """
    assert launch(source, "--install", "flash_mla", "main.py").stdout == "True\n"


def test_every_child_has_the_drop_ins_and_is_counted(launch):
    source = f"""{ATTEND}
import multiprocessing, os, signal, subprocess, sys

def child(times):
    {VERSION}
    attend(times)
    os.kill(os.getpid(), signal.SIGKILL)

if __name__ == "__main__":
    attend(1)
    for times, method in ((2, "fork"), (4, "spawn"), (8, "forkserver")):
        worker = multiprocessing.get_context(method).Process(target=child, args=[times])
        worker.start()
        worker.join()
    subprocess.run(f"{{sys.executable}} -c 'import main; main.child(16)' 2>&-", shell=True)
    if os.fork() == 0:
        sys.exit()
    os.wait()
"""
    done = launch(source, "--report", "main.py")
    assert done.stdout.split() == ["2.8.3"] * 4
    assert done.stderr.endswith("anyattn: took 31 forward and 0 backward calls, in 5 processes\n")
    assert done.stderr.count("anyattn: took") == 1


def test_a_child_may_outlive_the_report(launch):
    source = f"""{ATTEND}
import os
read, write = os.pipe()
if os.fork() == 0:
    os.close(write)
    os.read(read, 1)
    attend()
    print("done")
"""
    assert launch(source, "--report", "main.py").stdout == "done\n"


def test_a_python_without_anyattn_runs_as_usual(launch, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    source = """
    import os, subprocess
    os.environ["PYTHONPATH"] = os.environ["PYTHONPATH"].split(os.pathsep)[0]
    code = "import importlib.util; print(importlib.util.find_spec('flash_attn'))"
    subprocess.run(["other/bin/python", "-c", code])
    """
    done = launch(source, "main.py")
    assert (done.stdout, done.stderr) == ("None\n", "")


def test_the_users_sitecustomize_still_runs(launch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("owner = 'user'")
    source = "import sitecustomize; print(sitecustomize.owner)"
    assert launch(source, "main.py", path=[tmp_path / "site"]).stdout == "user\n"


def test_a_drop_in_that_fails_only_warns(launch, tmp_path):
    (tmp_path / "torch.py").write_text("print('imported')")
    done = launch("import torch; print(type(torch.__loader__).__name__)", "main.py")
    assert done.stdout.split() == ["imported", "SourceFileLoader"]
    assert "running without the drop-in 'sdpa'" in done.stderr


SDPA = """
import {first}
import torch
from torch.nn.functional import scaled_dot_product_attention

x = torch.randn(1, 2, 8, 4, requires_grad=True)
scaled_dot_product_attention(x, x, x).sum().backward()
for _ in range(2):
    scaled_dot_product_attention(x, x, x, dropout_p=1.0)
assert torch.nn.attention.current_flash_attention_impl() == "anyattn"
"""


@pytest.mark.parametrize(
    "first",
    [
        "anyattn.compat.flash_attn",  # which is half loaded when it imports PyTorch
        pytest.param("flash_attn", marks=pytest.mark.slow),
        pytest.param("torch", marks=pytest.mark.slow),
    ],
)
def test_pytorch_gets_its_drop_ins_when_imported(launch, first):
    assert launch(SDPA.format(first=first), "--report", "main.py").stderr.splitlines() == [
        "anyattn: took 1 forward and 1 backward calls",
        "anyattn: left 2 to PyTorch's scaled_dot_product_attention",
        "        2  dropout_p is 1 or more",
    ]


@pytest.mark.slow
def test_a_compiled_graph_is_counted_each_time(launch):
    source = """
    import torch

    @torch.compile(backend="aot_eager", fullgraph=True)
    def attend(x, rate):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=rate)

    for _ in range(3):
        attend(torch.ones(1, 2, 8, 4), 0.0)
        attend(torch.ones(1, 2, 8, 4), 1)
    """
    report = launch(source, "--report", "main.py").stderr
    assert "took 3 forward" in report
    assert "left 1 to PyTorch's" in report


@pytest.mark.slow
def test_torchrun(launch):
    source = """
    import flash_attn, torch
    flash_attn.flash_attn_func(*[torch.ones(1, 8, 2, 4)] * 3)
    """
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    report = launch(source, "--report", *torchrun, "--local-addr=127.0.0.1", "main.py").stderr
    assert report.endswith("took 2 forward and 0 backward calls, in 2 processes\n")


@pytest.mark.slow
def test_transformers_takes_our_name_and_sends_us_its_default(launch):
    source = """
    import torch
    from transformers import AutoModel, LlamaConfig

    sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, vocab_size=9)
    for name in ("anyattn", None):
        config = LlamaConfig(num_hidden_layers=2, **sizes)
        AutoModel.from_config(config, attn_implementation=name)(torch.ones(1, 5, dtype=int))
    """
    report = launch(source, "--report", "main.py").stderr
    assert report == "anyattn: took 4 forward and 0 backward calls\n"

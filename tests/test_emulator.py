"""What only the emulated AMD GPUs are asked, and that the emulator can fail."""

import mmap
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import anyattn
import backends
import emulation
import numpy as np
import pytest
import reference
from anyattn.__main__ import main
from anyattn._check import arrays, cases, run
from backends import arriving, inputs

ROOT = Path(__file__).parent.parent
pytestmark = [
    pytest.mark.emulated,
    pytest.mark.skipif(not emulation.BUILD, reason="`make test-emulated` runs these"),
]


def far_apart(*tensors):
    """The same [tokens, heads, dim], with the last token 2^33 elements from the first."""
    tokens, dtype = len(tensors[0]), tensors[0].dtype
    sparse = mmap.mmap(-1, 2**34, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
    sparse.madvise(mmap.MADV_NOHUGEPAGE)
    rows = np.frombuffer(sparse, dtype).reshape(tokens, -1, *tensors[0].shape[1:])
    for place, tensor in enumerate(tensors):
        rows[:, place] = tensor
    return [rows[:, place] for place in range(len(tensors))]


def written(result):
    """Returns the first head's tokens that are not NaN. Both ends must be among them."""
    tokens = np.flatnonzero(~np.isnan(result[:, 0].astype(float)).any(-1))
    assert (tokens[0], tokens[-1]) == (0, len(result) - 1)
    assert len(tokens) < len(result) / 8
    return tokens


LONG = pytest.mark.parametrize(
    ("length", "dim", "causal"),
    [(8192, 64, True), (8192, 128, False), (16384, 64, False), (16384, 128, True)],
)


@LONG
def test_the_ends_of_a_long_forward_pass(gpu, monkeypatch, length, dim, causal):
    monkeypatch.setenv("EMULATOR_END_BLOCKS", "1")
    q, k, v = inputs("bfloat16", length, heads=1, dim=dim, batch=())
    *given, out = far_apart(q, k, v, np.full_like(q, np.nan))
    assert not anyattn.explain(*map(gpu.put, given), causal=causal).copies
    _, lse = gpu.attention(*given, causal=causal, out=out, num_splits=1)  # no row needs other CTAs
    rows = written(out)
    seen = {"key_range": (None, rows + 1)} if causal else {}
    reference.assert_matches(out[rows], lse[:, rows], q[rows], k, v, **seen)


@LONG
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_ends_of_a_long_backward_pass(gpu, monkeypatch, length, dim, causal, deterministic):
    """Any out and lse define gradients, so these two need no forward pass."""
    monkeypatch.setenv("EMULATOR_END_BLOCKS", "1")
    q, k, v = inputs("bfloat16", length, heads=1, dim=dim, batch=())
    dout, out, lse = arriving(q, v), v[::-1], np.linspace(7, 9, length, dtype=np.float32)
    given = map(gpu.put, (*far_apart(dout, q, k, v, out), lse[None]))
    found = anyattn.attention_backward(*given, causal=causal, deterministic=deterministic)
    dq, dk, dv = map(gpu.get, found[:3])
    q, k, v, dout, out = (x[:, 0].astype(float) for x in (q, k, v, dout, out))

    def formula(rows, keys):
        weights = np.exp(q[rows] @ k[keys].T * dim**-0.5 - lse[rows, None])
        weights *= (keys <= rows[:, None]) | (not causal)
        slopes = weights * (dout[rows] @ v[keys].T - (dout * out).sum(-1)[rows, None]) * dim**-0.5
        return slopes @ k[keys], slopes.T @ q[rows], weights.T @ dout[rows]

    everything, keys = np.arange(length), written(dk)
    from_those_keys, *exact = formula(everything, keys)
    if deterministic:
        rows = written(dq)
        exact_dq, dq = formula(rows, everything)[0], dq[rows]
    else:  # only the blocks that ran have added to it
        exact_dq = from_those_keys
    for got, wanted in zip((dq, dk[keys], dv[keys]), (exact_dq, *exact), strict=True):
        error = np.linalg.norm(got[:, 0].astype(float) - wanted, axis=-1)
        assert (error <= 1e-2 * np.linalg.norm(wanted, axis=-1)).all()


@pytest.mark.parametrize("queries", [1, 40])
def test_weights_that_are_subnormal_in_float16_count(gpu, queries):
    """gfx90a's float16 MFMA reads them as 0. Here they are a twentieth of each row."""
    q, k, v = inputs("float16", queries, 1200, heads=1, batch=())
    q[..., 0], k[..., 0], k[::60, :, 0] = 8, 0, 10
    q[..., 1:], v[::60] = 0, 0
    v[k[..., 0] == 0] += 1000
    gpu.check_both(q, k, v, num_splits=1)


def test_the_check_command_takes_the_first_gpu(monkeypatch, capsys):
    class OnCard(arrays.NumPy):
        def put(self, values, dtype):
            return backends.find("gfx942").put(super().put(values, dtype))

    monkeypatch.setattr(arrays, "CuPy", OnCard)
    monkeypatch.setattr(run, "CASES", [x for x in cases.CASES[::5] if x.make is not cases.long])
    assert main(["check"]) == 0
    printed = capsys.readouterr().out
    assert all(x in printed for x in ("Checking rocm:0", "gfx90a", "portable_forward", " 0 failed"))


def test_gfx950():
    card = backends.find("gfx950")
    for dtype in card.dtypes:
        given = backends.inputs(dtype, 150, 269, 4, 2)
        assert anyattn.explain(*card.put_all(*given)).target == "gfx950"
        card.check_both(*given, causal=True)
        card.check(*backends.inputs(dtype, 1, 700, 8, 2, 128), kv_lengths=[700, 99])


PLANTED = {
    "nothing": ("amd/layout.cuh", "", "", "passed"),
    "a wrong layout": (
        "amd/factors.cuh", "row + column_of(0)", "row + (column_of(0) ^ 4)", "wrong, from",
    ),
    "an overrun": (
        "tile/copying.cuh", "+ down < static_cast", "+ down <= static_cast", "heap-buffer-overflow",
    ),
    "a missing barrier": (
        "portable/loaders.cuh", "    __syncthreads();\n  }", "  }", "wrong, from",
    ),
}  # fmt: skip


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_found(tmp_path, fault):
    """Rebuilds one kernel from a spoilt copy of a header, and links the library with it."""
    header, right, wrong, expected = PLANTED[fault]
    others = r"(fused_backward<T, kPlain|forward<T, kPlain, (32|128))[^>]*>\(\),"
    texts = {
        header: (ROOT / "cuda" / header).read_text().replace(right, wrong),
        "portable/dense/amd_table.cuh": re.sub(
            others, "", (ROOT / "cuda/portable/dense/amd_table.cuh").read_text()
        ),
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "bindings").mkdir()
    shutil.copy(anyattn.build_info().file, tmp_path / "bindings")  # it looks beside itself first

    tools = {"cwd": emulation.BUILD, "env": os.environ | {"LD_PRELOAD": ""}, "text": True}
    commands = subprocess.check_output(["ninja", "-t", "commands", "_core"], **tools).splitlines()
    compile_, link = (x for x in commands if "dense/plain.cu.o" in x)
    (real,) = set(re.findall(r"\S+dense/plain\.cu\.o", link))
    compile_ = compile_.replace(real, f"{tmp_path}/planted.o").replace(
        " -I", f" -I{tmp_path} -I", 1
    )
    subprocess.check_call(shlex.split(compile_), **tools)
    link = re.sub(r"-Wl,--dependency-file=\S+", "", link).replace(real, f"{tmp_path}/planted.o")
    subprocess.check_call(
        link.replace("-o libanyattn.so", f"-o {tmp_path}/bindings/libanyattn.so"),
        shell=True,
        **tools,
    )

    script = """import emulation, backends
backends.find("gfx942").check(*backends.inputs("bfloat16", 150, 100, heads=1, batch=()))
print("passed")"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT / "tests", text=True,
                          env=os.environ | {"EMULATOR_BUILD": str(tmp_path)},
                          stdout=subprocess.PIPE, stderr=subprocess.STDOUT)  # fmt: skip
    assert expected in done.stdout
    assert (done.returncode == 0) == (fault == "nothing")

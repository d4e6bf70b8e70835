"""Bad input gets an error that names the argument, its value and the rule."""

import os
import re
import shutil
import subprocess
import sys

import anyattn
import backends
import numpy as np
import pytest
from backends import inputs, randn

GOOD = 2, 8, 4, 16


@pytest.mark.parametrize(
    ("q", "k", "v", "message"),
    [
        ((8, 16), (8, 16), (8, 16), "q has 2 axes; it needs at least 3"),
        (GOOD, (8, 4, 16), GOOD, "k has 3 axes but q has 4"),
        (GOOD, GOOD, (3, 8, 4, 16), "v's batch axis 0 has size 3 but q's has size 2; they must be"),
        ((1, 8, 4, 16), GOOD, GOOD, "k's batch axis 0 has size 2"),
        (GOOD, GOOD, (2, 9, 4, 16), "k has 8 tokens but v has 9"),
        (GOOD, GOOD, (2, 8, 2, 16), "k has 4 heads but v has 2"),
        (GOOD, (2, 8, 3, 16), (2, 8, 3, 16), "q's 4 heads cannot be shared evenly among k's 3"),
        (GOOD, (2, 8, 0, 16), (2, 8, 0, 16), "among k's 0"),
        (GOOD, (2, 8, 4, 8), GOOD, "q has head size 16 but k has 8"),
        ((2, 8, 4, 0), (2, 8, 4, 0), GOOD, "q has head size 0"),
        (GOOD, GOOD, (2, 8, 4, 0), "v has head size 0"),
    ],
)
def test_shapes(backend, q, k, v, message):
    with pytest.raises(ValueError, match=re.escape(message)) as raised:
        anyattn.attention(*(backend.put(randn(shape, backend.dtype)) for shape in (q, k, v)))
    assert f"Got q {q}, k {k} and v {v}" in str(raised.value)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scale": float("nan")}, ValueError, "scale is nan; it must be finite"),
        ({"scale": float("-inf")}, ValueError, "scale is -inf"),
        ({"scale": "1"}, TypeError, "scale is '1'"),
        ({"causal": "yes"}, TypeError, "causal is 'yes'; it must be True or False"),
        ({"window": (-1, -1)}, ValueError, "window's left side is -1; it must not be negative"),
        ({"window": (3, -1)}, ValueError, "For no limit on a side write None"),
        ({"window": 5}, TypeError, "window is 5; it must be a pair"),
        ({"window": (1, 2, 3)}, ValueError, "window is (1, 2, 3)"),
        ({"window": (1.5, 0)}, TypeError, "window's left side is 1.5; it must be an integer"),
        ({"q_offset": 0.5}, TypeError, "q_offset is 0.5"),
        ({"q_offset": 2**70}, ValueError, "must fit in 64 bits"),
        ({"q_offset": [1, 2, 3]}, ValueError, "q_offset has shape (3,)"),
        ({"q_offset": [0.5, 1]}, TypeError, "q_offset is [0.5, 1]"),
        ({"q_offset": [[1], 2]}, ValueError, "q_offset must be a regular list"),
        ({"q_offset": np.zeros(2, np.float32)}, TypeError, "q_offset is float32; it must be int32"),
        ({"out_dtype": "int32"}, TypeError, "out_dtype is int32"),
        ({"out_dtype": 3}, TypeError, "out_dtype is 3"),
        ({"casual": True}, TypeError, "'casual'. Did you mean causal?"),
        ({"is_causal": True}, TypeError, "Did you mean causal=True, q_offset=0?"),
        ({"dropout_p": 0.1}, TypeError, "Did you mean dropout?"),
        (
            {"softcap": 0.0},
            ValueError,
            "softcap is 0; it must be positive and finite. For none, write",
        ),
        ({"softcap": float("inf")}, ValueError, "softcap is inf"),
        ({"chunk": 0}, ValueError, "chunk is 0; it must be positive. For none, write None"),
        ({"chunk": 1.5}, TypeError, "chunk is 1.5"),
        ({"dropout": 1.0, "seed": 0}, ValueError, "dropout is 1; it is the share"),
        ({"dropout": float("nan"), "seed": 0}, ValueError, "dropout is nan"),
        ({"dropout": 0.1, "seed": 0.5}, TypeError, "seed is 0.5"),
        ({"dropout": 0.1, "seed": 2**64}, ValueError, "must fit in 64 bits"),
        ({"dropout": 0.1, "seed": np.zeros(3, np.int32)}, ValueError, "seed has shape (3,)"),
        ({"dropout_offset": (0, 0)}, ValueError, "must be (batch, head, query, key)"),
        ({"dropout_offset": (0, 0, -1, 0)}, ValueError, "dropout_offset is (0, 0, -1, 0)"),
        ({"bias": 1.0}, TypeError, "bias is a float; it must be an array"),
        ({"bias": np.zeros(8, bool)}, TypeError, "Pass booleans as mask"),
        ({"mask": np.zeros(8, np.float32)}, TypeError, "Pass an additive mask as bias"),
        ({"mask": np.zeros(8, np.int32)}, TypeError, "mask is int32; it must be bool"),
        ({"key_range": 3}, TypeError, "key_range is 3; it must be a pair"),
        ({"key_range": (0, [1, 2])}, ValueError, "end has shape (2,); it must broadcast to (2, 8)"),
        ({"key_range": (np.zeros(8, np.float32), 1)}, TypeError, "key_range's start is float32"),
        ({"sinks": [0.0]}, ValueError, "sinks has shape (1,); it must be (2,)"),
        ({"alibi_slopes": np.zeros((3, 4), np.float32)}, ValueError, "heads, or (2, 2)"),
        ({"alibi_slopes": np.zeros(4, np.int32)}, TypeError, "alibi_slopes is int32"),
        ({"chunk": 4, "kv_lengths": 3}, ValueError, "also pass q_lengths=kv_lengths"),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_options(backend, options, error, message):
    given = [backend.put(x) for x in inputs(backend.dtype, 8)]
    for function in anyattn.attention, anyattn.explain:
        with pytest.raises(error, match=re.escape(message)):
            function(*given, **backend.put_options(options))


def test_dtypes(backend):
    q, k, v = inputs("float16", 8)
    with pytest.raises(TypeError, match="v is float32 but q is float16"):
        backend.attention(q, k, v.astype(np.float32))
    with pytest.raises(TypeError, match="q is int32; it must be float16"):
        backend.attention(*(x.astype(np.int32) for x in (q, k, v)))


def test_things_that_are_not_arrays():
    q, k, v = inputs("float32", 2)
    with pytest.raises(TypeError, match="k is a list; it must be an array"):
        anyattn.attention(q, k.tolist(), v)
    with pytest.raises(TypeError, match=r"v \(object\) cannot be passed through DLPack"):
        anyattn.attention(q, k, v.astype(object))


def test_mixed_frameworks(backend):
    q, k, v = inputs(backend.dtype, 8)
    stranger = backends.find("torch-cpu").put(k) if isinstance(backend.put(k), np.ndarray) else k
    with pytest.raises(TypeError, match=r"k is a \w+ array but q is a \w+ array"):
        anyattn.attention(backend.put(q), stranger, backend.put(v))


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_mixed_devices(torch_cuda, framework):
    gpu, cpu = backends.find(f"{framework}-cuda"), backends.find(f"{framework}-cpu")
    q, k, v = inputs("bfloat16", 8)
    with pytest.raises(ValueError, match=r"v is on .* but q is on"):
        anyattn.attention(gpu.put(q), gpu.put(k), cpu.put(v))
    with pytest.raises(ValueError, match="q_offset is on"):
        anyattn.attention(*map(gpu.put, (q, k, v)), q_offset=cpu.put(np.zeros(2, np.int32)))


def test_a_bad_out_is_left_as_it_was(viewing_backend):
    put, dtype = viewing_backend.put, viewing_backend.dtype
    q, k, v = (put(x) for x in inputs(dtype, 8))
    shape = tuple(q.shape)
    for out, extra, error, message in [
        (put(randn((2, 8, 2, 63), dtype)), {}, ValueError, "it must be (2, 8, 2, 64)"),
        (put(randn(shape, "float16")), {}, TypeError, "out's dtype is float16"),
        (put(randn(shape, "float16")), {"out_dtype": "float32"}, TypeError, "they must agree"),
        (put(np.lib.stride_tricks.as_strided(randn(shape, "float32"), strides=(0, 512, 256, 4))),
         {}, ValueError, "out's elements overlap"),
        (q, {}, ValueError, "out overlaps q"),
        (v, {}, ValueError, "out overlaps v"),
    ]:  # fmt: skip
        before = viewing_backend.get(out).copy()
        with pytest.raises(error, match=re.escape(message)):
            anyattn.attention(q, k, v, out=out, **extra)
        np.testing.assert_array_equal(viewing_backend.get(out), before)


@pytest.mark.parametrize("out_dtype", [None, "float32"])
def test_read_only_out(out_dtype):
    q, k, v = inputs("float32", 8)
    out = np.zeros_like(q)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        anyattn.attention(q, k, v, out=out, out_dtype=out_dtype)


def test_sizes_past_the_limits_fail_at_once():
    def zeros(*shape):
        return np.broadcast_to(np.float32(0), shape)

    with pytest.raises(ValueError, match="k has 2147483648 tokens"):
        anyattn.attention(zeros(1, 1, 8), zeros(2**31, 1, 8), zeros(2**31, 1, 8))
    with pytest.raises(ValueError, match=r"the limit is 2\^52 elements"):
        anyattn.attention(zeros(2**30, 2**20, 1), zeros(1, 1, 1), zeros(1, 1, 2**20))


def test_calls_without_a_gpu_kernel(gpu_backend):
    with pytest.raises(anyattn.UnsupportedError, match=r"577 \(q and k\).*up to 576 and 512"):
        gpu_backend.attention(*inputs("float16", 8, dim=577, value_dim=64))
    with pytest.raises(anyattn.UnsupportedError, match=r"513 \(v\).*up to 576 and 512"):
        gpu_backend.attention(*inputs("float32", 8, value_dim=513))
    if gpu_backend.has_views:  # JAX would round it to float32
        with pytest.raises(anyattn.UnsupportedError, match=r"q is float64.*Cast"):
            gpu_backend.attention(*inputs("float64", 8))
    gpu_backend.check(*inputs("float16", 11))


@pytest.mark.parametrize(
    ("name", "value"),
    [("ANYATTN_NUM_THREADS", "0"), ("ANYATTN_NUM_THREADS", "2x"), ("ANYATTN_TARGET", "h100")],
)
def test_bad_settings(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f'{name} is "{value}"; it must be'):
        anyattn.attention(*inputs("float32", 8))


@pytest.mark.parametrize(("name", "dtype"), [("bias", "float32"), ("mask", "bool")])
@pytest.mark.parametrize(
    ("shape", "advice"),
    [
        ((2, 9), "[:, None, None, :]?"),
        ((2, 8, 9), "[:, None, :, :]?"),
        ((2, 8), "[:, None, :, None]?"),
        ((2, 4, 9), "[:, :, None, :]?"),
        ((4, 9), "[None, :, None, :]?"),
        ((2, 8, 4, 9), ".swapaxes(-3, -2)?"),
        ((9, 8), ".swapaxes(-2, -1)?"),
        ((8, 10), None),
        ((1, 2, 4, 8, 9), None),
    ],
)
def test_what_does_not_broadcast_to_the_scores(name, dtype, shape, advice):
    with pytest.raises(ValueError, match=re.escape(f"{name} has shape {shape}")) as raised:
        anyattn.attention(*inputs("float32", 8, 9, 4), **{name: np.zeros(shape, dtype)})
    assert "the scores' shape (2, 4, 8, 9)" in str(raised.value)
    assert str(raised.value).endswith(f"Did you mean {name}{advice}" if advice else "size or 1.")


@pytest.mark.parametrize("option", [{"bias": np.zeros(8)}, {"mask": np.ones(8, bool)}])
def test_what_packed_sequences_cannot_have(option):
    with pytest.raises(ValueError, match="cannot be used with cu_seqlens_q"):
        anyattn.attention(
            *inputs("float32", 8, batch=()), cu_seqlens_q=[0, 8], cu_seqlens_k=[0, 8], **option
        )


def test_a_packed_q_has_a_key_range_for_each_token():
    offsets = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), (0, 4, 8))
    with pytest.raises(ValueError, match=re.escape("(8,), which with cu_seqlens_q is (total")):
        anyattn.attention(*inputs("float32", 8, batch=()), key_range=([[0], [1]], None), **offsets)


def test_an_old_driver_is_named_and_the_cpu_still_works(tmp_path):
    if not any(x.startswith("sm") for x in anyattn.build_info().targets) or not shutil.which("cc"):
        pytest.skip("needs a CUDA build and a C compiler")
    driver = "int cuDriverGetVersion(int* version) { *version = 11040; return 0; }"
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=driver, text=True, check=True)
    code = """if True:
    import anyattn, numpy as np
    x = anyattn._core.Tensor((4, 1, 8), (8, 8, 1), "float16", (2, 0))
    try:
        anyattn._core.plan(dict.fromkeys(["q", "k", "v", "out"], x))
    except anyattn.UnsupportedError as error:
        print(error, anyattn.attention(*np.ones((3, 4, 1, 8))).sum())
    """
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert "too old for this build's CUDA" in printed
    assert printed.split()[-1] == "32.0"

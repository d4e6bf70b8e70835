"""Each row of the table of options reaches the core, by every way. No layer ignores a name."""

import anyattn
import ml_dtypes
import numpy as np
import pytest
from anyattn import _core, _option_kinds, _options
from anyattn._frameworks.base import Call, plan_either
from anyattn._info import CPU
from backends import coin, find, inputs, key_lists, offsets_of, randn

QUERIES, KEYS = 6, 12
CAUSAL, DROPPING = {"causal": True}, {"dropout": 0.5, "seed": 1}
VARLEN = {"cu_seqlens_q": offsets_of([3, 3]), "cu_seqlens_k": offsets_of([6, 6])}
PAGED = {"page_table": np.int32([[0], [1]]), "kv_lengths": np.int32([KEYS, KEYS])}
LISTS = {"indices": key_lists((QUERIES, 1, 4), KEYS)}


def example(name, value, beside=None, dtype="float32", batch=(2,)):
    """`name=value` must change the result of a call that has the options `beside`."""
    beside, label = beside or {}, f"{name}={type(value).__name__}"
    given = inputs("float32", QUERIES, KEYS, dim=8, batch=batch)
    given = [x.astype(getattr(ml_dtypes, dtype, dtype)) for x in given]
    return pytest.param(given, beside, beside | {name: value}, id=label)


def gpu_example(name, value, dtype="bfloat16", queries=512, backward=False):
    """For an option that the CPU has no use for."""
    given = inputs(dtype, queries, 512, heads=1, batch=(1,))
    return pytest.param(given, {name: value}, backward, id=name)


CHANGE_THE_RESULT = [
    example("scale", 0.1),
    example("causal", True),
    example("q_offset", 2, CAUSAL),
    example("q_offset", np.int32([2, 3]), CAUSAL),
    example("window", (2, None)),
    example("window", (None, 1)),
    example("q_lengths", np.int32([6, 2])),
    example("kv_lengths", np.int32([12, 5])),
    example("kv_starts", np.int32([0, 5])),
    example("cu_seqlens_q", offsets_of([1, 5]), VARLEN, batch=()),
    example("cu_seqlens_k", offsets_of([2, 10]), VARLEN, batch=()),
    example("chunk", 4),
    example("key_range", (np.arange(QUERIES, dtype=np.int32), None)),
    example("key_range", (None, 5)),
    example("bias", randn((QUERIES, KEYS), "float32")),
    example("mask", coin((QUERIES, KEYS))),
    example("draft_mask", coin((QUERIES, 4))),
    example("softcap", 0.5),
    example("alibi_slopes", np.float32([0.5, 0.1])),
    example("sinks", np.float32([1, 2])),
    example("dropout", 0.2, DROPPING),
    example("seed", 2, DROPPING),
    example("seed", np.int32([0, 2]), DROPPING),
    *(example("dropout_offset", tuple(x), DROPPING) for x in np.eye(4, dtype=int).tolist()),
    example("dropout_offset", np.int32([0, 0, 0, 1]), DROPPING),
    example("v_dim", 8),
    example("indices", LISTS["indices"]),
    example("block_size", (1, 2), LISTS),
    example("page_table", np.int32([[1], [0]]), PAGED),
    *(
        example(name, value, dtype="float8_e4m3fn")
        for name in ("q_descale", "k_descale", "v_descale")
        for value in (0.5, np.float32([0.5, 2]))
    ),
]
CHANGE_THE_PLAN = [
    gpu_example("deterministic", True, backward=True),
    gpu_example("num_splits", 7, queries=1),
    gpu_example("batch_invariant", True),
    gpu_example("sm_margin", 1000),
]
CHANGE_A_GPUS_RESULT = [gpu_example("precision", "tf32", dtype="float32")]
FOR_A_GPU = CHANGE_THE_PLAN + CHANGE_A_GPUS_RESULT
WAYS = ["eager", "torch.compile", "jax.jit"]


def attend(way, given, options, device="cpu"):
    """Returns out, as NumPy's."""
    name = f"{'jax' if way == 'jax.jit' else 'torch'}-{device}"
    backend = find("numpy" if (way, device) == ("eager", "cpu") else name)
    if isinstance(backend, str):
        pytest.skip(backend)
    placed = backend.put_options(options)

    def function(q, k, v):
        return anyattn.attention(q, k, None if "v_dim" in options else v, **placed)

    if way == "torch.compile":
        backend.torch.compiler.reset()
        function = backend.torch.compile(function, fullgraph=True, backend="eager")
    elif way == "jax.jit":
        function = backend.jax.jit(function)
    return backend.get(function(*map(backend.put, given))).astype(np.float32)


def test_every_option_and_each_of_its_fields_has_an_example():
    examples = [x.values[2] for x in CHANGE_THE_RESULT] + [x.values[1] for x in FOR_A_GPU]
    varied = {x.id.partition("=")[0] for x in CHANGE_THE_RESULT + FOR_A_GPU}
    hints = {name for name, kind in _options.KINDS.items() if kind is _option_kinds.HINT}
    assert varied == _options.KINDS.keys() - hints
    found = {(name, False) for name in hints}
    for settings, arrays in map(_options.split, examples):
        found |= {(name, False) for name in settings} | {(name, True) for name in arrays}
    assert found == {(field.name, field.type == "Tensor") for field in _options.FIELDS}
    assert not [name for name in _options.KINDS if name not in anyattn.attention.__doc__]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("given", "without", "options"), CHANGE_THE_RESULT)
def test_an_option_changes_the_result(way, given, without, options):
    out = attend(way, given, options)
    assert np.abs(out - attend("eager", given, without)).max() > 0.01
    np.testing.assert_array_equal(out, attend("eager", given, options))


@pytest.fixture
def settings_sent(monkeypatch):
    """Lists the settings that reach the binding, or that are written into an XLA call."""
    sent, launch = [], _core.launch
    monkeypatch.setattr(_core, "launch", lambda *x: sent.append(x[2]) or launch(*x))
    if not isinstance(find("jax-cpu"), str):
        from anyattn._frameworks.jax import attention, ffi

        attention.clear_cache()
        attributes = ffi._attributes
        monkeypatch.setattr(ffi, "_attributes", lambda *x: sent.append(x[0]) or attributes(*x))
    return sent


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("given", "options", "backward"), CHANGE_THE_PLAN)
def test_an_option_changes_the_plan(settings_sent, way, given, options, backward):
    def plan(settings):
        arrays = {
            name: _core.Tensor(x.shape, (), x.dtype.name, (CPU, 0))
            for name, x in zip("qkv", given, strict=True)
        }
        return str(plan_either(arrays | settings, Call(arrays, {}, ("out",)), "sm90", backward))

    attend(way, given, options)
    assert settings_sent[-1] == _options.split(options)[0]
    if "sm90a" not in anyattn.build_info().targets:
        pytest.skip("the plan needs a build for sm90a")
    assert plan(settings_sent[-1]) != plan({})


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("given", "options", "backward"), CHANGE_A_GPUS_RESULT)
def test_an_option_changes_a_gpus_result(
    torch_backend, settings_sent, way, given, options, backward
):
    device = torch_backend.device
    out = attend(way, given, options, device)
    assert settings_sent[-1] == _options.split(options)[0]
    assert np.array_equal(out, attend(way, given, {}, device)) == (device == "cpu")
    np.testing.assert_array_equal(out, attend("eager", given, options, device))


@pytest.mark.parametrize("way", WAYS)
def test_a_hint_is_taken_and_changes_nothing(way):
    hints = {name: 99 for name, kind in _options.KINDS.items() if kind is _option_kinds.HINT}
    given = inputs("float32", QUERIES, KEYS, batch=())
    np.testing.assert_array_equal(attend(way, given, VARLEN | hints), attend(way, given, VARLEN))


UNKNOWN = pytest.mark.parametrize(
    ("name", "is_array"), [("novel", False), ("novel", True), ("bias", False), ("chunk", True)]
)


@UNKNOWN
def test_the_binding_refuses_a_name_it_lacks(backend, name, is_array):
    q, cache, _ = map(backend.put, inputs(backend.dtype, 4))
    assert_refused(name, is_array, q, cache, backend.put(np.zeros((2, 2, 4), np.float32)))


@UNKNOWN
def test_pytorchs_operators_refuse_a_name_they_lack(name, is_array):
    q = pytest.importorskip("torch").empty(2, 4, 2, 64, device="meta")
    assert_refused(name, is_array, q, q.clone(), q.new_empty(2, 2, 4))


def assert_refused(name, is_array, q, cache, lse):
    framework = anyattn._frameworks.of("q", q)
    arrays, settings = ({name: q}, {}) if is_array else ({}, {name: 1})
    forward = arrays | dict.fromkeys("qkv", q)
    appended = {"k": q, "k_cache": cache, "starts": framework.constant("starts", 0, q)}
    for run in (
        lambda: framework.run(Call(forward, settings, ("out",))),
        lambda: framework.run(Call(forward | {"dout": q, "out": q, "lse": lse}, settings, ("dq",))),
        lambda: framework.explain(Call(forward, settings, ("out",)), "", False),
        lambda: framework.append(appended | arrays, settings),
    ):
        with pytest.raises(TypeError, match=f"has no argument .{name}. of that kind"):
            run()


@pytest.mark.parametrize("appends", [False, True])
def test_the_xla_call_takes_saved_attributes_and_no_others(jax_backend, appends):
    """Programs that `jax.export` saved hold attributes like these."""
    jax, q = jax_backend.jax, jax_backend.put(inputs(jax_backend.dtype, 4)[0])
    if appends:
        operands = q, jax_backend.put(np.int32([0, 0])), 0 * q
        attributes = {"k_operand": 0, "starts_operand": 1, "k_cache_before": 2, "k_cache_result": 0}
        attributes["rotary_interleaved"] = np.bool_(False)
        wanted, _ = anyattn.append_kv(operands[2], None, q, None, starts=0)
    else:
        operands = q, q, q
        attributes = {"q_operand": 0, "k_operand": 1, "v_operand": 2, "out_result": 0}
        attributes |= {"causal": np.bool_(True), "heads_first": np.bool_(False)}
        wanted = anyattn.attention(q, q, q, causal=True)
    attributes = {name: np.int64(x) if type(x) is int else x for name, x in attributes.items()}
    call = jax.ffi.ffi_call("anyattn", jax.ShapeDtypeStruct(q.shape, q.dtype))
    assert (call(*operands, **attributes) == wanted).all()
    for name in "novel", "novel_operand":
        with pytest.raises(Exception, match=f'has no argument "{name}"'):
            call(*operands, **attributes, **{name: np.int64(0)}).block_until_ready()


# What exported programs store. It may only grow at its end.
RELEASED = (
    "float? scale, bool? causal, SymInt? q_offset, Tensor? q_offset_array, SymInt? window_left, "
    "SymInt? window_right, Tensor? q_lengths_array, Tensor? kv_lengths_array, "
    "Tensor? kv_starts_array, Tensor? cu_seqlens_q_array, Tensor? cu_seqlens_k_array, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_k, bool? deterministic, SymInt? chunk, "
    "Tensor? key_range_start_array, Tensor? key_range_end_array, Tensor? bias_array, "
    "Tensor? mask_array, float? softcap, Tensor? alibi_slopes_array, Tensor? sinks_array, "
    "float? dropout, SymInt? seed, Tensor? seed_array, SymInt? dropout_batch, "
    "SymInt? dropout_head, SymInt? dropout_query, SymInt? dropout_key, "
    "Tensor? dropout_offset_array, bool? tf32, Tensor? page_table_array, SymInt? num_splits, "
    "float? q_descale, Tensor? q_descale_array, float? k_descale, Tensor? k_descale_array, "
    "float? v_descale, Tensor? v_descale_array"
)


@pytest.mark.parametrize(("name", "last"), [("forward", "out_dtype"), ("backward", "wanted")])
def test_pytorchs_schema_starts_as_released(name, last):
    pytest.importorskip("torch")
    from anyattn._frameworks.torch import ops

    options = ", ".join(f"{argument}=None" for argument in RELEASED.split(", "))
    assert f" {last}, {options}" in str(getattr(ops, name)._schema)

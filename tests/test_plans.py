"""The planner's choices for hardware that need not be present."""

import itertools

import anyattn
import ml_dtypes
import numpy as np
import pytest
import reference

needs_hopper_kernels = pytest.mark.skipif(
    "sm90a" not in anyattn.build_info().targets, reason="built without the Hopper kernels"
)

needs_portable_kernels = pytest.mark.skipif(
    "sm80" not in anyattn.build_info().targets, reason="built without the kernels for sm80"
)
EACH_OPTION = [
    {"causal": True, "window": (100, 0), "q_lengths": 9, "kv_lengths": 99, "kv_starts": 3},
    {"deterministic": True},
    {"precision": "tf32"},
    {"bias": np.empty((4, 2048, 2048), np.float32)},
    {"bias": np.empty((8, 4, 2048, 2048), np.float16), "deterministic": True},
    {"mask": np.empty((2048, 2048), bool)},
    {"key_range": (0, 99)},
    {"chunk": 100},
    {"softcap": 30.0},
    {"alibi_slopes": np.ones(4)},
    {"sinks": np.ones(4)},
    {"dropout": 0.1, "seed": 1},
]


def plan(batch=1, length=1000, heads=4, dim=64, value_dim=None, target="sm90", **options):
    q = np.empty((batch, length, heads, dim), np.float16)  # never touched
    v = np.empty((batch, length, heads, value_dim or dim), np.float16)
    return anyattn.explain(q, q, v, target=target, **options)


@needs_hopper_kernels
def test_every_head_size_fits_hoppers_shared_memory():
    for dim in range(1, 257):
        for value_dim in {1, dim, 128, 256}:
            found = plan(length=80, dim=dim, value_dim=value_dim)
            assert 0 < found.shared_bytes <= 227 * 1024
            backward = plan(length=80, dim=dim, value_dim=value_dim, backward=True)
            assert 0 < backward.shared_bytes <= 227 * 1024
            assert found.copies == ("q", "k") * bool(dim % 8) + ("v",) * bool(value_dim % 8)


@needs_hopper_kernels
@pytest.mark.parametrize(
    ("dim", "value_dim", "name"),
    [
        (8, 8, "d32"),
        (72, 72, "d80"),
        (64, 128, "d128"),
        (192, 128, "d192_v128"),
        (160, 160, "d160"),
    ],
)
def test_the_smallest_head_size_class_is_chosen(dim, value_dim, name):
    assert plan(dim=dim, value_dim=value_dim).kernel == f"hopper_forward_float16_{name}"


@needs_hopper_kernels
def test_tile_height_follows_the_waste():
    assert plan(batch=64, length=256, heads=16).tile[0] == 256
    assert plan(batch=64, length=384, heads=16).tile[0] == 192
    assert plan(batch=1, length=1024, heads=8).tile[0] == 128  # too few tiles to fill the card


@needs_hopper_kernels
def test_workspace_is_constant_unless_inputs_are_copied():
    assert plan(length=65536, heads=16, dim=128, causal=True).workspace_bytes == 256
    assert plan(length=1024, heads=16, dim=59).workspace_bytes == 3 * 1024 * 16 * 64 * 2


@needs_hopper_kernels
@pytest.mark.parametrize("dim", [8, 59, 64, 128, 256])
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (16, 16), (16, 2), (64, 1)])
def test_backward_workspace_is_linear_and_within_twice_the_gradients(dim, heads, kv_heads):
    def workspace(length):
        q, k = (np.empty((length, count, dim), np.float16) for count in (heads, kv_heads))
        size = anyattn.explain(q, k, k, target="sm90", backward=True, causal=True).workspace_bytes
        assert size <= 2 * 4 * (q.size + 2 * k.size)
        return size

    sizes = [workspace(length) for length in (100, 1000, 10_000, 100_000)]
    assert sizes[3] < 10.5 * sizes[2]


@needs_hopper_kernels
@pytest.mark.parametrize(
    ("length", "group", "causal", "split"),
    [
        (3000, 7, True, True),
        (3000, 7, False, False),
        (2048, 4, True, False),
        (3000, 4, True, True),
        (8192, 7, True, True),
        (8192, 4, True, False),  # these take turns
    ],
)
def test_tiles_that_would_drift_apart_are_split(length, group, causal, split):
    q, k = (np.empty((5, length, heads, 128), np.float16) for heads in (8 * group, 8))
    size = anyattn.explain(q, k, k, target="sm90", backward=True, causal=causal).workspace_bytes
    assert (size > 4 * (q.size + 2 * k.size)) == split  # float32 sums for dk and dv too


@needs_hopper_kernels
def test_dq_is_added_up_in_memory_only_where_that_is_allowed_and_pays():
    def is_atomic(**call):
        return "atomic" in plan(**{"length": 4096} | call, backward=True).kernel

    assert is_atomic(dim=128, causal=True)
    assert not is_atomic(deterministic=True)
    assert not is_atomic(length=256)
    assert not is_atomic(window=(100, 0))
    assert is_atomic(kv_starts=5)
    assert is_atomic(causal=True, q_offset=-5)
    assert is_atomic(length=256, softcap=30.0)


@needs_hopper_kernels
def test_heads_are_split_only_where_tiles_would_drift_apart():
    q, k = (np.empty((32768, heads, 128), np.float16) for heads in (32, 8))
    offsets = np.arange(33) * 1024

    def sums_dk_and_dv(**options):
        found = anyattn.explain(q, k, k, causal=True, target="sm90", backward=True, **options)
        assert "atomic" in found.kernel
        return found.workspace_bytes > 4 * (q.size + 2 * k.size)

    assert sums_dk_and_dv(window=(8191, 0))
    assert not sums_dk_and_dv()  # whose tiles take turns
    assert not sums_dk_and_dv(cu_seqlens_q=offsets, cu_seqlens_k=offsets)
    assert not sums_dk_and_dv(key_range=(offsets[:-1].repeat(1024), None))


@needs_hopper_kernels
def test_only_options_that_touch_the_scores_take_the_general_kernels():
    for backward in (False, True):
        assert "masked" in plan(chunk=2048, backward=backward).kernel
    assert "general" not in plan(causal=True, sinks=np.zeros(4), dropout=0.0, seed=1).kernel
    for dim in range(8, 257, 8):
        for backward in (False, True):
            found = plan(dim=dim, softcap=30.0, backward=backward)
            assert "general" in found.kernel
            assert found.shared_bytes <= 227 * 1024


@needs_hopper_kernels
@pytest.mark.parametrize(("dim", "backward"), [(48, False), (48, True), (128, False)])
def test_a_bias_with_no_other_term_takes_the_biased_kernels(dim, backward):
    call = {"dim": dim, "backward": backward, "bias": np.empty((4, 1000, 1000), np.float16)}
    for options in ({}, {"mask": np.empty(1000, bool)}, {"window": (500, 0), "sinks": np.ones(4)}):
        assert "biased" in plan(**call, **options).kernel
    for options in ({"softcap": 30.0}, {"alibi_slopes": np.ones(4)}, {"dropout": 0.1, "seed": 1}):
        assert "general" in plan(**call, **options).kernel


@needs_hopper_kernels
def test_a_bias_is_copied_only_if_its_rows_cannot_be_read():
    def copied(shape, dtype=np.float16, length=1000):
        return plan(length=length, bias=np.empty(shape, dtype)).copies == ("bias",)

    assert not copied((4, 1000, 1000))
    assert not copied((1000,), np.float32)
    assert copied((1000, 1000), np.float64)
    assert copied((999, 999), length=999)
    assert copied((1000, 1))


@needs_hopper_kernels
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("shape", [(4096, 4096), (16, 4096, 4096), (32, 1, 1, 4096), (4096, 1), ()])
def test_workspace_is_linear_but_for_a_few_times_the_bias(shape, deterministic):
    call = {
        "batch": 32,
        "length": 4096,
        "heads": 16,
        "backward": True,
        "deterministic": deterministic,
    }
    bias, gradients = np.empty(shape, np.float32), 3 * 32 * 4096 * 16 * 64 * 4
    assert plan(bias=bias, **call).workspace_bytes <= 4 * bias.nbytes + 2 * gradients
    assert (
        plan(mask=np.empty(shape, bool), **call | {"backward": False}).workspace_bytes
        <= bias.size / 7 + 2**17
    )


@needs_hopper_kernels
def test_a_shared_bias_is_taken_in_strips():
    bias, keys = np.empty((4, 1000, 1000), np.float16), np.empty((8, 1, 1, 1000), bool)

    def in_strips(**call):
        return "strips" in plan(**{"batch": 8, "bias": bias} | call).kernel

    for dim in range(1, 129):
        for backward in (False, True):
            found = plan(8, dim=dim, bias=bias, mask=keys, backward=backward)
            assert "strips" in found.kernel
            assert found.shared_bytes <= 227 * 1024
            assert "bias" in found.copies
    assert in_strips(batch=5, dim=48)
    assert in_strips(batch=2, backward=True)
    assert not in_strips(batch=2)
    assert not in_strips(dim=136)
    assert not in_strips(bias=np.empty((8, 4, 1000, 1000), np.float16))
    assert not in_strips(bias=bias[:, :1])
    assert not in_strips(mask=np.empty((1000, 1000), bool))
    for option in ({"causal": True}, {"kv_lengths": 5}, {"softcap": 9.0}, {"scale": -1.0}):
        assert not in_strips(**option)


@needs_hopper_kernels
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(("rows", "length"), [(3000, 3000), (32, 3072), (262200, 128)])
def test_a_triangles_workspace_is_quadratic(rows, length, deterministic):
    q = np.broadcast_to(np.empty((length, 4, 32), np.float16), (rows, length, 4, 32))
    bias = np.empty((4, length, length), np.float16)
    options = {"bias": bias, "deterministic": deterministic, "target": "sm90"}
    found = anyattn.explain(q, q, q, backward=True, **options)
    assert "strips" in found.kernel
    assert found.workspace_bytes <= 5.1 * bias.nbytes + (2.3 if deterministic else 0.3) * q.nbytes


@needs_hopper_kernels
def test_key_range_takes_linear_memory():
    ends = np.empty(2**22, np.int32)
    assert plan(length=len(ends), heads=1, key_range=(0, ends)).workspace_bytes < 9 * len(ends)


@needs_hopper_kernels
def test_a_broadcast_input_is_copied_once():
    q = np.empty((50, 20, 1, 59), np.float16)
    k = np.broadcast_to(np.empty((1, 1000, 1, 59), np.float16), (50, 1000, 1, 59))
    assert anyattn.explain(q, k, k, target="sm90").workspace_bytes == (1000 + 2 * 1000) * 64 * 2


# The most shared memory that a block may have, in KiB, from the table of technical specifications
# in NVIDIA's CUDA Programming Guide. The last is ours.
SHARED_KIB = {"sm80": 163, "sm86": 99, "sm87": 163, "sm89": 99, "sm90": 227, "sm100": 227,
              "sm103": 227, "sm110": 227, "sm120": 99, "sm121": 99, "sm80-64k": 64}  # fmt: skip

SHARED_KIB |= {
    "gfx950": 160,
    "gfx942": 64,
    "gfx90a": 64,
}  # LDS, from AMD's table of hardware specifications
needs_amd_kernels = pytest.mark.skipif(
    "gfx942" not in anyattn.build_info().targets, reason="built without the AMD kernels"
)
every_card = pytest.mark.parametrize(
    "target",
    [
        pytest.param(x, marks=[needs_amd_kernels, pytest.mark.emulated])
        if x.startswith("gfx")
        else pytest.param(x, marks=needs_portable_kernels)
        for x in SHARED_KIB
    ],
)


@every_card
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_every_case_fits_every_card(target, dtype):
    memory = np.empty(8 * 2048 * 4 * 576, reference.DTYPES[dtype])  # once, or ASan takes minutes

    def check(dim, value_dim, passes=(False, True), batch=(8,), **options):
        q, v = (np.ndarray((*batch, 2048, 4, x), memory.dtype, memory) for x in (dim, value_dim))
        for backward in passes:
            found = anyattn.explain(q, q, v, target=target, backward=backward, **options)
            assert 0 < found.shared_bytes <= 1024 * SHARED_KIB[target]
            assert found.kernel.startswith(
                ("hopper", "portable") if target == "sm90" else "portable"
            )

    for dim in range(1, 513):
        check(dim, dim)
        check(dim, 513 - dim)
    for dim in range(513, 577):
        check(dim, 512)
    offsets = {"cu_seqlens_q": [0, 99, 2048], "cu_seqlens_k": [0, 99, 2048]}
    for dim in range(8, 513, 8):
        check(dim, dim, batch=(), **offsets)
        for options in EACH_OPTION:
            check(dim, dim, **options)
        check(dim, dim, passes=[False], page_table=np.zeros((8, 3), int), kv_lengths=5)
        check(dim, dim, num_splits=3)


@every_card
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.float8_e4m3fn])
def test_float8_fits_every_card(target, dtype):
    paging = {"page_table": np.zeros((8, 3), int), "kv_lengths": 5}
    memory = np.empty(8 * 2048 * 4 * 512, np.uint8)
    for dim, queries, options in itertools.product(range(4, 513, 4), (1, 300), ({}, paging)):
        q = np.ndarray((8, queries, 4, dim), dtype, memory)
        k = np.ndarray((8, 2048, 4, dim), ml_dtypes.float8_e4m3fn, memory)
        found = anyattn.explain(q, k, k, target=target, v_descale=2.0, **options)
        assert 0 < found.shared_bytes <= 1024 * SHARED_KIB[target]


@needs_portable_kernels
def test_a_larger_card_gets_larger_tiles():
    def sizes(**call):
        return [plan(8, target=x, **call).shared_bytes for x in ("sm80-64k", "sm86", "sm80")]

    small, middle, large = sizes(dim=256, backward=True)
    assert small < middle < large
    small, middle, large = sizes(dim=256)
    assert small < middle == large  # its one plain tile fits both
    small, middle, large = sizes(dim=128)
    assert small == middle < large


@needs_portable_kernels
def test_other_cards_add_dq_up_for_padded_sequences_too():
    def is_atomic(**options):
        return "atomic" in plan(length=4096, backward=True, target="sm80", **options).kernel

    assert is_atomic(kv_starts=5, causal=True, q_offset=-5)
    assert not is_atomic(deterministic=True)


@needs_portable_kernels
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_decoding_keeps_its_own_tile_in_99_kib(dim):
    q, k = (np.empty((4, n, heads, dim), np.float16) for n, heads in ((1, 8), (4096, 2)))
    found = anyattn.explain(q, k, k, target="sm86")
    assert found.kernel == f"portable_forward_decoding_float16_d{dim}"


@needs_hopper_kernels
def test_portable_kernels_complete_hopper():
    q = np.empty((100, 4, 64), np.float32)
    assert anyattn.explain(q, q, q, target="sm90a", backward=True).kernel.startswith("portable")


@needs_hopper_kernels
@pytest.mark.parametrize("backward", [False, True])
def test_portable_kernels_do_not_displace_hoppers_own(backward):
    calls = itertools.product((32, 64, 128, 256), (100, 500, 2048), ({}, {"softcap": 30.0}))
    for dim, length, options in calls:
        assert plan(2, length, dim=dim, backward=backward, **options).kernel.startswith("hopper")


@pytest.mark.skipif("sm80" in anyattn.build_info().targets, reason="this build serves every card")
def test_a_card_without_kernels_is_refused_by_name():
    with pytest.raises(anyattn.UnsupportedError, match=r"A100 \(sm80\).*ANYATTN_CUDA_ARCHS=80"):
        plan(target="sm80")


@pytest.mark.skipif("gfx942" in anyattn.build_info().targets, reason="this build serves it")
def test_an_amd_card_without_kernels_is_refused_by_name():
    with pytest.raises(anyattn.UnsupportedError, match=r"MI300X.*ANYATTN_HIP_ARCHS=gfx942"):
        plan(target="gfx942")


@needs_amd_kernels
@pytest.mark.emulated
def test_a_grid_that_hip_cannot_count_is_refused():
    q = np.broadcast_to(np.empty((40, 1, 8), np.float16), (2**23, 40, 1, 8))
    assert anyattn.explain(q[1:], q[1:], q[1:], target="gfx942").launches == 1
    with pytest.raises(ValueError, match=r"limit is 2\^23 - 1"):
        anyattn.explain(q, q, q, target="gfx942")


@needs_hopper_kernels
def test_a_long_prefill_takes_the_dense_kernel_only_with_pages_that_it_reads_as_fast():
    def kernel(page_size, dim=128, **options):
        q, k = (np.empty((2, n, 16, dim), np.float16) for n in (4096, page_size))
        paging = {"page_table": np.zeros((2, 4096 // page_size), int), "kv_lengths": 1}
        return anyattn.explain(q, k, k, target="sm90", **paging, **options).kernel

    assert kernel(128, causal=True) == kernel(8) == "hopper_forward_float16_d128"
    assert kernel(256, window=(9, 0)) == "hopper_forward_masked_float16_d128"
    assert kernel(1) == kernel(4) == kernel(20) == "hopper_forward_split_kv_float16_d128"
    assert kernel(128, dim=111).startswith("portable_forward")


@needs_hopper_kernels
@needs_portable_kernels
@pytest.mark.parametrize("target", ["sm80", "sm90"])
@pytest.mark.parametrize("group", [1, 5, 12])
def test_any_number_of_queries_on_a_long_context_is_split(target, group):
    k = np.broadcast_to(np.empty(128, np.float16), (1, 32768, 2, 128))
    for queries in (1, 16, 17, 64, 65, 200):
        q = np.empty((1, queries, 2 * group, 128), np.float16)
        found = anyattn.explain(q, k, k, causal=True, target=target)
        assert "split_kv" in found.kernel or "decoding" in found.kernel
        assert found.workspace_bytes > 8 * q.size  # two partial results in float32, or more


@needs_hopper_kernels
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "kv_heads", "name"),
    [
        (4096, 16, 16, 8, 8, "portable_forward_short"),
        (4096, 16, 64, 8, 8, "hopper_forward_float16"),  # nothing to pack or to split
        (4096, 1, 16, 32, 8, "portable_forward_decoding"),
        (32, 1, 512, 64, 2, "portable_forward_decoding"),  # two tiles, of few keys
        (1, 8, 32768, 32, 8, "hopper_forward_split_kv"),
    ],
)
def test_which_kernel_takes_few_queries(batch, queries, keys, heads, kv_heads, name):
    q = np.empty((batch, queries, heads, 128), np.float16)
    k = np.empty((batch, keys, kv_heads, 128), np.float16)
    assert anyattn.explain(q, k, k, target="sm90").kernel.startswith(name)


@needs_hopper_kernels
@pytest.mark.parametrize(("length", "splits"), [(480, False), (24, True)])
def test_packed_documents_take_gqa_packing_only_if_they_are_short(length, splits):
    q, k = (np.empty((64 * length, heads, 128), np.float16) for heads in (32, 8))
    packing = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), np.arange(65) * length)
    kernel = anyattn.explain(q, k, k, causal=True, target="sm90", **packing).kernel
    assert kernel.startswith("hopper_forward_split_kv" if splits else "hopper_forward_float16")


@needs_hopper_kernels
def test_with_one_split_the_longest_sequence_does_not_choose_the_kernel():
    def kernel(keys):
        q, k = (np.empty((2, n, 8, 128), np.float16) for n in (1, keys))
        return anyattn.explain(q, k, k, kv_lengths=40, num_splits=1, target="sm90").kernel

    assert kernel(40) == kernel(200)


@needs_hopper_kernels
def test_decodings_workspace_does_not_grow_with_the_batch():
    def workspace(batch):
        q = np.empty((batch, 1, 32, 128), np.float16)
        k = np.broadcast_to(np.empty(128, np.float16), (batch, 8192, 8, 128))
        found = anyattn.explain(q, k, k, kv_lengths=np.empty(batch, int), target="sm90")
        assert "decoding" in found.kernel
        return found.workspace_bytes

    assert workspace(65536) <= workspace(2048) + 80 * 65536 < 2**24


@needs_hopper_kernels
@pytest.mark.parametrize(
    ("call", "line"),
    [
        ({}, "portable_forward_decoding: GQA packing and split-KV would not pay"),
        ({"softcap": 30.0, "chunk": 8}, "hopper_forward: it does not offer chunk, softcap"),
        ({"dim": 320}, "hopper_forward_split_kv: it takes head sizes up to 256 (q and k) and 256"),
        (
            {"batch": 3, "bias": np.empty((4, 1000, 1000), np.float16)},
            "hopper_forward_strips: the sequences that share a bias number 3, and it pays from 4",
        ),
        (
            {"backward": True, "deterministic": True},
            "hopper_backward_atomic: it does not offer deterministic",
        ),
        (
            {"backward": True, "length": 100},
            "hopper_backward_ordered: a query sees about 100 keys, and it pays from 448",
        ),
    ],
)
def test_explain_says_why_a_faster_kernel_was_passed_over(call, line):
    assert any(x.startswith("not ") and line in x for x in str(plan(**call)).splitlines())


@needs_hopper_kernels
def test_explain_gives_no_reason_where_nothing_was_passed_over():
    assert "\nnot " not in str(plan(length=4096, heads=1, dim=128))
    assert "\nnot " not in str(plan(length=4096, dim=128, backward=True))
    assert "\nnot " not in str(plan(length=1, target="baseline"))


def test_unknown_target():
    with pytest.raises(ValueError, match=r'target is "hopper"; it must be one of .*sm90'):
        plan(target="hopper")


def test_cpu_decoding_has_its_own_kernel():
    assert plan(length=1, target="baseline").kernel == "cpu_decode_float16"
    assert plan(length=100, target="baseline").kernel == "cpu_forward_float16"


def test_batch_axes_fold_unless_a_broadcast_splits_them():
    q = np.empty((2, 3, 4, 5, 8, 1, 8), np.float32)
    assert anyattn.explain(q, q, q).launches == 1
    assert anyattn.explain(q, q[:1, :1], q[:1, :1]).launches == 1
    assert anyattn.explain(q, q[:, :1], q[:, :1]).launches == 2

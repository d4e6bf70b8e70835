"""The benchmark's serving and model suites, on tiny cases and with stand-ins for the peers."""

import gc
import json
import sys
import weakref
from dataclasses import replace
from types import SimpleNamespace

import anyattn
import pytest
from anyattn.__main__ import main
from anyattn._bench import (
    cases,
    contenders,
    layers,
    libraries,
    lineups,
    machines,
    measure,
    model_cases,
    report,
    selections,
    serving_cases,
    sparse_cases,
    workload,
)
from anyattn._bench.batches import Batch, Step
from anyattn._bench.formula import hidden_keys

torch = pytest.importorskip("torch")

MIXED = Batch("mixed", (1, 1, 9), (40, 7, 30), 10, 2, 64, page_size=3)
TREE = Batch("tree", (8,), (4001,), 2, 1, 16, lineup=lineups.tree_as_mask)
LATENT = Batch("latent", (2, 2), (70, 9), 2, 1, 576, 64, latent=512, lineup=lineups.latent_peers)
LAYER = layers.Layer("layer", (40, 40), 4, 2, 64, causal=True)
PACKED = layers.Packed("packed", (20, 5, 31), 4, 2, 64, window=(3, 4))


@pytest.fixture
def machine(monkeypatch):
    for kind in Batch, layers.Layer, cases.Case, selections.Selection:
        monkeypatch.setattr(kind, "pace", workload.Pace(1, 0, 0))
    found = machines.TorchCpu()
    found.dtype = "bfloat16"
    return found


@pytest.fixture
def timed(machine):
    def names(case, peers=()):
        row = measure.measure("suite", case, machine, False, peers)
        assert row.failures == {}
        return set(row.seconds)

    return names


def _window(sides):
    return tuple(None if side == -1 else side for side in sides)


def _fa3_with_kvcache(
    q, k, v, *, causal, window_size, sinks=None, qv=None, softmax_scale=None, **paging
):
    if paging:
        assert paging.pop("scheduler_metadata") == (q.dtype, k.shape[1], v.shape[-1])
        paging["kv_lengths"] = paging.pop("cache_seqlens")
        assert paging["page_table"].dtype == paging["kv_lengths"].dtype == torch.int32
    if qv is not None:
        assert k.shape[1] == 16
        q, k = torch.cat([qv, q], -1), torch.cat([v, k], -1)
    assert q.dtype == k.dtype
    options = {"window": _window(window_size), "sinks": sinks, "scale": softmax_scale}
    return anyattn.attention(q, k, v, causal=causal, **options, **paging)


def _fa3_schedule(batch, max_q, max_k, heads, kv_heads, dim, lengths, **options):
    assert batch == len(lengths)
    assert max_k >= lengths.max()
    assert max_q == options["cu_seqlens_q"].diff().max()
    return options["qkv_dtype"], options["page_size"], options["headdim_v"]


def _fa3_varlen(q, k, v, cu_q, cu_k, max_q, max_k, causal, window_size):
    packing = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k}
    return anyattn.attention(q, k, v, causal=causal, window=_window(window_size), **packing)


def _fa4(q, k, v, window_size, learnable_sink, **options):
    return anyattn.attention(q, k, v, window=window_size, sinks=learnable_sink, **options), None


def _flash_mla(q, cache, table, lengths, v_dim, schedule, causal):
    paging = {"page_table": table, "kv_lengths": lengths}
    return anyattn.attention(q, cache, cache[..., :v_dim], causal=causal, **paging), None


class _FlashInfer:
    def __init__(self, workspace, layout="NHD", **choices):
        pass

    def plan(self, *arguments, window_left, **options):
        *self.queries, offsets, pages, last, _, _, _, size = arguments
        self.table = torch.nn.utils.rnn.pad_sequence(pages.split(offsets.diff().tolist()), True)
        self.lengths, self.left = (offsets.diff() - 1) * size + last, window_left

    def run(self, q, cache):
        return anyattn.attention(
            q, *cache, causal=True, window=_window((self.left, 0)), page_table=self.table,
            kv_lengths=self.lengths, cu_seqlens_q=(self.queries or [torch.arange(len(q) + 1)])[0],
        )  # fmt: skip


class _FlashInferLatent(_FlashInfer):
    def plan(self, qo_indptr, kv_indptr, kv_indices, kv_len_arr, page_size, **options):
        pages = kv_indptr, kv_indices, (kv_len_arr - 1) % page_size + 1
        super().plan(qo_indptr, *pages, 0, 0, 0, page_size, window_left=-1)

    def run(self, q_nope, q_pe, ckv_cache, kpe_cache):
        k = torch.cat([ckv_cache, kpe_cache], -1)[:, :, None]
        return super().run(torch.cat([q_nope, q_pe], -1), (k, ckv_cache[:, :, None]))


@pytest.fixture
def peers(monkeypatch):
    modules = {
        "sgl_kernel.flash_attn": SimpleNamespace(
            flash_attn_with_kvcache=_fa3_with_kvcache,
            get_scheduler_metadata=_fa3_schedule,
            flash_attn_varlen_func=_fa3_varlen,
        ),
        "sgl_kernel.flash_mla": SimpleNamespace(
            get_mla_metadata=lambda: (object(), None),
            flash_mla_with_kvcache=_flash_mla,
            flash_mla_sparse_fwd=anyattn.compat.flash_mla.flash_mla_sparse_fwd,
        ),
        "flash_attn.cute": SimpleNamespace(flash_attn_func=_fa4, flash_attn_varlen_func=_fa4),
        "flashinfer": SimpleNamespace(
            BatchDecodeWithPagedKVCacheWrapper=_FlashInfer,
            BatchPrefillWithPagedKVCacheWrapper=_FlashInfer,
            mla=SimpleNamespace(BatchMLAPagedAttentionWrapper=_FlashInferLatent),
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(libraries, "_flashinfer_workspace", lambda device: None)
    libraries.try_import.cache_clear()
    yield
    libraries.try_import.cache_clear()


@pytest.mark.parametrize(
    ("case", "others"),
    [
        (MIXED, {"FA3", "FlashInfer"}),
        (replace(MIXED, q_lengths=(1, 1, 1), window=(5, 0)), {"FA3", "FlashInfer"}),
        (replace(MIXED, float8=True), {"FA3", "FlashInfer"}),
        (replace(MIXED, dim=192), {"FlashInfer"}),
        (replace(MIXED, dim=96, float8=True), {"FlashInfer"}),
        (LATENT, {"FlashMLA", "FA3", "FlashInfer"}),
        (replace(LATENT, page_size=32), set()),
        (replace(MIXED, lineup=lineups.two_calls), {"anyattn in two calls"}),
        (replace(MIXED, float8=True, lineup=lineups.widened), {"anyattn bfloat16"}),
        (TREE, {"anyattn causal"}),
    ],
)
def test_a_batch_is_timed_beside_those_that_take_it(timed, peers, case, others):
    assert timed(case) == {"anyattn", *others}


def test_the_options_under_comparison_reach_our_call_alone(timed, monkeypatch):
    seen = []

    def attention(batch_invariant=False, draft_mask=None, **options):
        seen.append(batch_invariant)
        if draft_mask is not None:
            options["mask"] = torch.nn.functional.pad(draft_mask[0], (3993, 15), value=True)
        return anyattn.attention(**options)

    monkeypatch.setattr(lineups, "attention", attention)
    assert timed(replace(MIXED, lineup=lineups.invariant)) == {"anyattn", "anyattn default"}
    assert seen[:2] == [True, False]
    assert len(timed(replace(TREE, lineup=lineups.tree_as_draft_mask))) == 2


def test_a_causal_result_does_not_pass_for_a_tree(machine):
    tree, causal = TREE.entries(machine).values()
    with pytest.raises(ArithmeticError, match="wrong result"):
        tree.check(causal.bind()())


@pytest.mark.parametrize("row", [0, 1, 2, 10])
@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_one_wrong_head_of_a_batch_is_caught(machine, row, factor):
    ours = MIXED.entries(machine)["anyattn"]
    out = ours.bind()()
    out[row, 7] *= factor
    with pytest.raises(ArithmeticError, match="wrong result"):
        ours.check(out)


def test_no_page_is_shared(machine):
    table = Step(MIXED, machine).table.tolist()
    used = [page for row, n in zip(table, (14, 3, 10), strict=True) for page in row[:n]]
    assert sorted(used) == list(range(27))


@pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch says why a backend declines
@pytest.mark.parametrize("passes", ["forward", "backward"])
@pytest.mark.parametrize(
    ("case", "others"),
    [
        (LAYER, {"FA2", "FA3", "FA4"}),
        (replace(LAYER, sinks=True, window=(5, 0), dim=192, v_dim=128), {"FA3", "FA4"}),
        (replace(LAYER, causal=False, kv_lengths=(9, 9), bias=True), {"FA2"}),
        (replace(LAYER, dim=320), {"FA2"}),
        (replace(LAYER, dim=320, latent=320), {"FA2"}),
        (layers.Documents("", (20, 5, 31), 4, 2, 64, causal=True), {"anyattn packed"}),
        (layers.Padded("", (20, 20), 2, 2, 64, kv_lengths=(7, 20)), {"anyattn kv_lengths"}),
    ],
)
def test_a_layer_is_timed_beside_those_that_take_it(
    timed, peers, monkeypatch, case, others, passes
):
    monkeypatch.setattr(layers, "_SCORES_AT_ONCE", 1000)
    absent = set() if passes == "forward" else {"FA3"}
    assert timed(replace(case, passes=passes)) == {"anyattn", *others} - absent


def test_a_packed_layer_is_timed(timed, peers):
    flash = ["FA3", "FA4"]  # PyTorch packs only on a GPU
    assert timed(PACKED, flash) == {"anyattn", *flash}
    assert timed(replace(PACKED, passes="backward"), flash) == {"anyattn", "FA4"}


@pytest.mark.parametrize("passes", ["forward", "backward"])
@pytest.mark.parametrize("case", model_cases.TRAINED, ids=str)
def test_large_scores_pass_the_check(timed, case, passes):
    small = replace(case, q_lengths=(256,), heads=2, kv_heads=1, passes=passes)
    assert timed(small, ["none"]) == {"anyattn"}


@pytest.mark.parametrize("spoilt", range(3))
def test_a_layers_every_gradient_is_checked(machine, spoilt):
    ours = replace(PACKED, passes="backward").entries(machine)["anyattn"]
    gradients = ours.bind()()
    gradients[spoilt][-31:] *= 1.1
    with pytest.raises(ArithmeticError, match="wrong result"):
        ours.check(gradients)


@pytest.mark.parametrize("packed", [(), (30, 10)])
def test_the_plain_suites_have_the_new_peers(machine, peers, packed):
    case = cases.Case(1, 40, 2, 64, causal=True, packed=packed)
    found = contenders.peers(case, SimpleNamespace(torch=torch, device="cuda"), {})
    inputs = [machine.randn(shape, "bfloat16") for shape in case.shapes]
    want = contenders._ours({}, case, *inputs)()
    assert all(torch.equal(found[name](case, *inputs)(), want) for name in ("FA3", "FA4"))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, (0, 0), (3, 2), (50, 50)])
@pytest.mark.parametrize("queries", [1, 5, 12])
def test_the_scores_are_counted(queries, causal, window):
    visible = ~hidden_keys(torch.arange(12 - queries, 12), 12, causal, window)
    assert workload.visible_scores(queries, 12, causal, window) == visible.sum()


def test_the_floors():
    found = [*serving_cases.SERVE, *serving_cases.LATENT, *model_cases.TRAIN, *model_cases.MASKS]
    found += [*sparse_cases.SPARSE, *sparse_cases.SELECTED, *sparse_cases.BLOCKS]
    floors = {str(case): round(1e6 * case.floor) for case in found}
    known = {
        "decode chat": 334, "decode chat fp8": 167, "decode window": 23, "mixed 255+3800": 1370,
        "chunk 2048 on 32k": 1331, "latent h16": 134, "latent h128 draft 2": 249, "swin": 99,
        "deepseek-v3": 859, "wan cross": 129, "modernbert local": 128, "masks padding": 292,
        "top-k prefill h128": 1460, "top-k decode h128": 91, "selected qwen": 1997,
        "selected minimax": 5417, "blocks of 64": 1031,
    }  # fmt: skip
    assert {name: floors[name] for name in known} == known


def test_the_random_batches_vary_and_are_quick():
    batches = serving_cases.RANDOM
    assert len({str(batch) for batch in batches}) == 100
    assert {batch.heads // batch.kv_heads for batch in batches} >= {1, 5, 7, 12}
    assert {batch.dim for batch in batches} == {64, 128, 256}
    assert all(batch.floor <= 1e-3 and batch.sets_of_inputs <= 32 for batch in batches)
    assert all(batch.sets_of_inputs * batch.traffic >= 2**28 for batch in batches)


def test_the_summary():
    rows = [
        measure.Row("serve", "a", 1, 1e-4, seconds={"anyattn": 1e-4, "FA3": 2e-4, "x": 9e-4}),
        measure.Row("serve", "b", 1, 1e-4, seconds={"anyattn": 4e-4, "FA3": 2e-4}),
        measure.Row("serve", "c", 1, 1e-4, failures={"anyattn": "wrong"}),
    ]
    text = report.table("serve", rows, "cuda")
    assert "|b|100|400|200||0.50|" in text.replace(" ", "")
    assert "fastest other: 1.000; lowest: 0.500." in text
    assert "H100 floor: 2.00; highest: 4.00. Left out, since anyattn failed: 1 of 3" in text


def test_the_sweep_of_queries_is_plotted(machine, monkeypatch, tmp_path):
    sweep = [replace(x, kv_lengths=(20,), dim=8) for x in serving_cases.QUERIES[:6]]
    monkeypatch.setitem(cases.SUITES, "serve-queries", {"cpu": sweep})
    command = ["bench", "--device", "cpu", "--suite", "serve-queries", "--output", str(tmp_path)]
    assert main(command) == 0
    assert (tmp_path / "serve-queries.png").read_bytes().startswith(b"\x89PNG")
    assert "800 TFLOP/s" in (tmp_path / "results.md").read_text()
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert [row["floor"] for row in rows] == [batch.floor for batch in sweep]


def test_a_case_frees_its_arrays_without_the_collector(machine):
    steps = []

    def lineup(step):
        steps.append(weakref.ref(step))
        declines = workload.Entry(lambda: libraries.flash_mla(step), None)
        return lineups.peers(step) | {"declines": declines, "fails": workload.Entry(None, None)}

    gc.disable()
    try:
        row = measure.measure("serve", replace(MIXED, lineup=lineup), machine, False)
        assert [step() for step in steps] == [None]
    finally:
        gc.enable()
    assert list(row.failures) == ["fails"]


@pytest.mark.parametrize("suite", [x for x in cases.SUITES if x.startswith(("serve", "latent"))])
def test_every_batch_is_well_formed(suite):
    batches = cases.SUITES[suite]["cuda"]
    assert len({str(batch) for batch in batches}) == len(batches)
    for batch in batches:
        assert batch.heads % batch.kv_heads == 0
        assert all(0 < m <= n for m, n in zip(batch.q_lengths, batch.kv_lengths, strict=True))


def _small(case, **changes):
    size = min(case.block_size[1], 16)
    changes["block_size"] = min(case.block_size[0], size), size
    queries = min(case.queries, 6 * size if case.queries == case.keys else 5)
    sizes = {
        "queries": queries,
        "keys": 6 * size,
        "entries_in_list": 3,
        "batch": min(case.batch, 2),
    }
    heads = {"heads": min(case.heads, 2 * case.kv_heads), "page_size": case.page_size and 3}
    return replace(case, **sizes | heads | changes)


@pytest.mark.parametrize(
    "case",
    [
        x
        for suite in ("sparse", "selected", "selected-backward")
        for x in cases.SUITES[suite]["cuda"]
    ],
    ids=lambda case: f"{case} {case.passes}",
)
def test_a_selection_is_timed_beside_its_peer(timed, peers, monkeypatch, case):
    monkeypatch.setattr(selections, "_ELEMENTS_AT_ONCE", 10000)
    assert timed(_small(case)) == {"anyattn", case.peer} - {None}


def test_flex_gets_the_same_blocks(timed, monkeypatch):
    def flex(q, k, v, block_mask, kernel_options):
        size = kernel_options["BLOCK_M"]
        mask = block_mask.to_dense().bool().repeat_interleave(size, -1).repeat_interleave(size, -2)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)

    monkeypatch.setattr(libraries, "compiled_flex", lambda: flex)
    assert timed(_small(sparse_cases.BLOCKS[1], heads=2, kv_heads=2)) == {"anyattn", "Flex"}


@pytest.mark.parametrize("spoilt", range(3))
def test_a_selections_every_gradient_is_checked(machine, spoilt):
    case = _small(sparse_cases.BLOCKS[1], heads=2, kv_heads=2, passes="backward")
    ours = case.entries(machine)["anyattn"]
    gradients = ours.bind()()
    ours.check(gradients)
    gradients[spoilt].mul_(1.1)
    with pytest.raises(ArithmeticError, match="wrong result"):
        ours.check(gradients)


def test_a_dense_result_does_not_pass_for_a_selection(machine):
    sparse, dense = _small(sparse_cases.SELECTED[0]).entries(machine).values()
    with pytest.raises(ArithmeticError, match="wrong result"):
        sparse.check(dense.bind()())

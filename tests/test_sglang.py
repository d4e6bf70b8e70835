"""The SGLang backend, under SGLang's own layer, pools and batches, on the CPU.

The model runner is the one of SGLang's kit for testing backends. Importing SGLang patches PyTorch,
so run this file in a process of its own.
"""

# ruff: noqa: E402

import argparse
import dataclasses
import importlib.util

import anyattn
import plugins
import pytest
import reference
import torch

if importlib.util.find_spec("sglang") is None:
    pytest.skip("needs requirements-sglang.txt", allow_module_level=True)
for name in ("nms", "qnms"):  # torchvision's operators are built for CUDA, and it needs these two
    torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float f) -> Tensor")

from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.test.kits.attention_unittest.attention_methods import dense_attention as kit

pytestmark = pytest.mark.slow

HEADS, KV_HEADS, DIM, LENGTH, REQUESTS = 4, 2, 32, 64, 3
PREFILLS = [(ForwardMode.EXTEND, (20, 37, 1)), (ForwardMode.MIXED, (19, 1, 6))]
DECODING = [(ForwardMode.DECODE, (1, 1, 1))] * 2


@pytest.fixture(scope="module", autouse=True)
def plugin(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(plugins.listed("sglang.srt.plugins", tmp_path_factory.mktemp("site")))
        load_plugins()


def test_the_command_line_takes_the_name():
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    given = parser.parse_args(["--model-path", "none", "--attention-backend", "anyattn"])
    assert given.attention_backend in ATTENTION_BACKENDS


@pytest.mark.parametrize(
    "case",
    [
        *kit.make_dense_cases("anyattn"),
        *kit.make_swa_no_prefix_input_config_cases("anyattn"),
        *kit.make_swa_prefix_input_config_cases("anyattn"),
    ],
    ids=lambda case: case.name,
)
@torch.no_grad()
def test_sglangs_own_cases(case, kernels_run):
    kit.run_dense_attention_case(None, case, device="cpu", dtype=torch.float32)
    assert len(kernels_run) == 1


class Server:
    """One layer, and requests whose pages are shuffled."""

    def __init__(self, page_size=1, cache=torch.float32, window_pool=False, **given):
        self.case = kit.DenseAttentionCase(
            "steps", "anyattn", ForwardMode.DECODE, HEADS, KV_HEADS, page_size, (0,) * REQUESTS
        )
        config = kit.TinyModelConfig(
            num_heads=HEADS, num_kv_heads=KV_HEADS, head_dim=DIM, hidden_size=8, context_len=LENGTH
        )
        self.runner = kit.MockModelRunner(
            case=self.case, model_config=config, dtype=cache, device="cpu", head_dim=DIM,
            max_context_len=LENGTH,
        )  # fmt: skip
        pages = REQUESTS * LENGTH // page_size
        by_page = torch.arange(page_size, (pages + 1) * page_size).view(pages, page_size)
        torch.manual_seed(0)
        self.slots, window_slots = (by_page[torch.randperm(pages)] for _ in range(2))
        if window_pool:
            size = pages * page_size
            pool = SWAKVPool(size, size, page_size, cache, KV_HEADS, DIM, [0], [1], "cpu")
            mapping = torch.zeros(size + page_size, dtype=torch.long)
            mapping[self.slots] = window_slots
            pool.register_mapping(mapping)
            self.runner.token_to_kv_pool = pool
            self.runner.init_runner_ids()
        self.layer = RadixAttention(HEADS, DIM, 0.2, KV_HEADS, **{"layer_id": 0} | given)
        self.arrays = [torch.randn(REQUESTS, LENGTH, n, DIM) for n in (HEADS, KV_HEADS, KV_HEADS)]
        self.lengths = (0,) * REQUESTS

    def start(self):
        self.backend = ATTENTION_BACKENDS["anyattn"](self.runner)
        return self

    def schedule(self, mode, counts):
        case = dataclasses.replace(
            self.case, forward_mode=mode, prefix_lens=self.lengths, extend_lens=counts
        )
        self.spans = list(enumerate(zip(self.lengths, case.seq_lens, strict=True)))
        self.lengths, slots = case.seq_lens, self.slots.view(REQUESTS, LENGTH).tolist()
        return kit._make_forward_batch(
            case, self.runner, max_context_len=LENGTH, device="cpu", loc_fn=lambda r, i: slots[r][i]
        )

    def attend(self, batch, **given):
        new = (torch.cat([x[r, a:b] for r, (a, b) in self.spans]).flatten(1) for x in self.arrays)
        with forward_context(ForwardContext(attn_backend=self.backend)):
            return self.layer(*new, batch, **given)

    def check(self, out, tolerance=1e-4, **options):
        q, k, v = (x.float().numpy() for x in self.arrays)
        options = {"scale": 0.2, "causal": True} | options
        wanted = [
            torch.tensor(reference.attention(q[r, a:b], k[r, :b], v[r, :b], **options)[0])
            for r, (a, b) in self.spans
        ]
        wanted = torch.cat(wanted).flatten(1)
        torch.testing.assert_close(out.double(), wanted, atol=tolerance, rtol=tolerance)

    def serve(self, given=None, steps=PREFILLS + DECODING, **options):
        for step in steps:
            self.backend.init_forward_metadata(batch := self.schedule(*step))
            self.check(self.attend(batch, **given or {}), **options)


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize(
    ("given", "options"),
    [
        ({}, {}),
        ({"logit_cap": 1.5}, {"softcap": 1.5}),
        ({"use_irope": True}, {"chunk": 8}),
        ({"attn_type": AttentionType.ENCODER_ONLY}, {"causal": False}),
        ({"sliding_window_size": 7, "window_pool": True}, {"window": (7, 0)}),
        ({"layer_id": 1, "window_pool": True}, {}),
    ],
    ids=str,
)
def test_options(page_size, given, options):
    server = Server(page_size, **given)
    server.runner.attention_chunk_size = 8
    server.start().serve(**options)


def test_sinks():
    sinks = torch.arange(HEADS).float()
    Server().start().serve({"sinks": sinks}, sinks=sinks.numpy())


def test_a_float8_cache():
    server = Server(cache=torch.float8_e4m3fn).start()
    scales = server.layer.k_scale, server.layer.v_scale = torch.tensor([0.25, 2.0]).unbind()
    for i, scale in enumerate(scales, 1):
        server.arrays[i] = server.arrays[i].to(torch.float8_e4m3fn).float() * scale
    server.arrays = [x.bfloat16() for x in server.arrays]
    server.serve(tolerance=2e-2)


@pytest.mark.parametrize("page_size", [1, 16])
def test_captured_metadata_follows_its_buffers(page_size):
    """A CUDA graph's replay keeps the capture's Python values, and reads the tensors anew."""
    server = Server(page_size, window_pool=True, sliding_window_size=20).start()
    backend = server.backend
    backend.init_cuda_graph_state(REQUESTS + 2, REQUESTS + 2)
    backend.init_forward_metadata_out_graph(server.schedule(*DECODING[0]), in_capture=True)
    captured, server.lengths = backend.forward_metadata, (0,) * REQUESTS
    server.serve(steps=PREFILLS, window=(20, 0))
    for step in DECODING:
        backend.init_forward_metadata_out_graph(batch := server.schedule(*step))
        backend.forward_metadata = captured
        backend.init_forward_metadata_in_graph(batch)
        server.check(server.attend(batch), window=(20, 0))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("use_mla_backend", True, "MLA"),
        ("spec_algorithm", SpeculativeAlgorithm.EAGLE, "speculative decoding"),
        ("kv_cache_dtype", torch.float8_e5m2, "e5m2"),
    ],
)
def test_a_server_that_is_refused(name, value, message):
    server = Server()
    setattr(server.runner, name, value)
    with pytest.raises(anyattn.UnsupportedError, match=message):
        server.start()


def test_a_layer_that_is_refused():
    with pytest.raises(anyattn.UnsupportedError, match="cross attention"):
        Server(is_cross_attention=True).start().serve()
    with pytest.raises(anyattn.UnsupportedError, match="score_mod"):
        Server().start().serve({"score_mod": max})

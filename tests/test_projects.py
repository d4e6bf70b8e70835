"""Other projects' real code on anyattn, on the CPU. `make test-slow` installs them."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.slow


def folder(name):
    """Returns where the Makefile installed requirements-NAME.txt."""
    path = Path(os.environ.get("ANYATTN_TEST_PROJECTS", ".venv/projects"), name).absolute()
    if not path.exists():
        pytest.skip(f"needs requirements-{name}.txt, which `make test-slow` installs")
    return str(path)


@pytest.fixture
def launch(tmp_path):
    """Runs a program under the launcher. Returns the forward and backward calls that we took."""

    def run(source, projects, *before):
        (tmp_path / "main.py").write_text(source)
        paths = filter(None, [*map(folder, projects), os.environ.get("PYTHONPATH")])
        command = [sys.executable, "-m", "anyattn", "run", "--report", *before, "main.py"]
        settings = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
        assert "anyattn: left" not in done.stderr
        assert "running without" not in done.stderr
        return tuple(map(int, re.search(r"took (\d+) forward and (\d+)", done.stderr).groups()))

    return run


# Compares a model's result and gradients with those that it has on PyTorch's own function.
COMPARE = """
import torch
from unittest import mock

def step(model, call):
    model.zero_grad()
    out = call()
    out.square().mean().backward()
    return [out, *(x.grad for x in model.parameters() if x.grad is not None)]

def on_pytorch(model, call):
    own = torch._C._nn.scaled_dot_product_attention
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", own):
        return step(model, call)

def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-3)

torch.manual_seed(0)
"""

DIFFUSERS = """
from diffusers import FluxTransformer2DModel, UNet2DConditionModel

unet = UNet2DConditionModel(
    block_out_channels=(32,), layers_per_block=1, cross_attention_dim=16,
    down_block_types=["CrossAttnDownBlock2D"], up_block_types=["CrossAttnUpBlock2D"],
)
image, text, mask = torch.randn(2, 4, 8, 8), torch.randn(2, 5, 16), torch.ones(2, 5).triu()
denoise = lambda: unet(image, 10, text, encoder_attention_mask=mask).sample
assert_close(step(unet, denoise), on_pytorch(unet, denoise))

flux = FluxTransformer2DModel(1, 4, 4, 1, 1, 16, 2, 16, 16, axes_dims_rope=(4, 4, 8))
given = torch.randn(2, 12, 4), text, text[:, 0], torch.rand(2), torch.rand(12, 3), torch.rand(5, 3)
denoise = lambda: flux(*given).sample
wanted = on_pytorch(flux, denoise)
assert_close(step(flux, torch.compile(denoise, backend="aot_eager", fullgraph=True)), wanted)
for backend in ("native", "flash", "flash_varlen", "_flash_varlen_3"):
    flux.set_attention_backend(backend)
    assert_close(step(flux, denoise), wanted)
"""


def test_diffusers(launch):
    assert launch(COMPARE + DIFFUSERS, ["projects"]) == (8 + 5 * 2,) * 2


TIMM = """
# torchvision's operators are built for CUDA, and its import needs these two to exist.
for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float f) -> Tensor")
import timm

image = torch.randn(2, 3, 32, 32)
small = dict(img_size=32, embed_dim=32, num_classes=4)
for model in (
    timm.create_model("vit_tiny_patch16_224", depth=2, num_heads=2, **small),
    timm.create_model("beit_base_patch16_224", depth=2, num_heads=2, **small),  # a learned bias
    timm.create_model(  # a shifted window's mask too
        "swin_tiny_patch4_window7_224", depths=[2], num_heads=[2], window_size=4,
        drop_path_rate=0.0, **small,
    ),
):
    for layer in model.modules():
        layer.fused_attn = True  # which is experimental in Swin
    assert_close(step(model, lambda: model(image)), on_pytorch(model, lambda: model(image)))
    with torch.no_grad():
        torch.jit.script(model)(image)
"""


def test_timm(launch):
    assert launch(COMPARE + TIMM, ["timm"]) == (6, 6)


MODERNBERT = """
import transformers.utils

# transformers offers FlashAttention only beside a GPU.
transformers.utils.is_flash_attn_2_available = lambda: True
from transformers import ModernBertConfig, ModernBertModel
ModernBertModel._flash_attn_2_can_dispatch = lambda *_, **__: True
ModernBertModel._check_and_adjust_attn_implementation = lambda _, attn_implementation, **__: (
    attn_implementation
)

def build(name):
    torch.manual_seed(0)
    config = ModernBertConfig(
        vocab_size=20, hidden_size=32, intermediate_size=32, num_hidden_layers=2, pad_token_id=0,
        num_attention_heads=2, local_attention=4, initializer_range=0.2, reference_compile=False,
        attn_implementation=name,
    )
    return ModernBertModel(config)

tokens, mask = torch.randint(1, 20, (2, 9)), torch.arange(9) < torch.tensor([[9], [6]])
results = [
    step(model, lambda: model(tokens, mask.int()).last_hidden_state[mask].sin())
    for model in (build("flash_attention_2"), build("eager"))
]
for ours, theirs in zip(*results, strict=True):  # its flash path rounds to bfloat16
    assert (ours - theirs).norm() < 0.02 * theirs.norm()
"""


def test_transformers_4s_modernbert(launch):
    assert launch(COMPARE + MODERNBERT, ["transformers4"]) == (2, 2)


RING = """
import torch, torch.distributed as dist
import ring_flash_attn as ring

dist.init_process_group("gloo")
rank, lengths = dist.get_rank(), [8, 16]
torch.manual_seed(0)
whole, dout = torch.randn(3, 1, 24, 2, 8).bfloat16(), torch.randn(1, 24, 2, 8).bfloat16()
whole = whole.float().requires_grad_()
tokens, documents = torch.arange(24), torch.repeat_interleave(torch.tensor(lengths))
halves = lambda x: x.chunk(2)[rank]
zigzag = lambda x: torch.cat([x.chunk(4)[rank], x.chunk(4)[3 - rank]])

for function, shard, packed in (
    (ring.ring_flash_attn_func, halves, False),
    (ring.zigzag_ring_flash_attn_func, zigzag, False),
    (ring.ring_flash_attn_varlen_func, halves, True),
    (ring.zigzag_ring_flash_attn_varlen_func, zigzag, True),
):
    mask = (tokens[:, None] >= tokens) & ((documents[:, None] == documents) | (not packed))
    own = torch._C._nn.scaled_dot_product_attention
    wanted = own(*whole.transpose(2, 3), mask).transpose(1, 2)
    (gradients,) = torch.autograd.grad(wanted, whole, dout.float())
    mine = torch.cat([shard(x) for x in tokens.split(lengths if packed else 24)])
    q, k, v = (x.detach()[:, mine].bfloat16().requires_grad_() for x in whole)
    if packed:
        out = function(q[0], k[0], v[0], torch.tensor([0, 4, 12]).int(), 8, causal=True)[None]
    else:
        out = function(q, k, v, causal=True)
    ours = torch.stack(torch.autograd.grad(out, (q, k, v), dout[:, mine]))
    for got, exact in ((out, wanted[:, mine]), (ours, gradients[:, :, mine])):
        torch.testing.assert_close(got.float(), exact, atol=0.02, rtol=0.02)
dist.destroy_process_group()
"""


def test_ring_flash_attn_under_torchrun(launch):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    taken = launch(RING, ["transformers4", "projects"], *torchrun, "--local-addr=127.0.0.1")
    assert taken == (3 + 4 + 3 + 4,) * 2


TRANSFORMER_ENGINE = """
import enum, importlib.metadata, importlib.util, os, sys, types
from unittest import mock
import torch

# Its Python files run without its compiled library, and are told that they have an H100.
os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_FUSED_ATTN="0")
library = sys.modules["transformer_engine_torch"] = mock.MagicMock(__all__=["get_cudnn_version"])
library.get_cudnn_version.return_value = 91900
library.DType = enum.IntEnum("DType", [f"k{x}" for x in (
    "Byte Int32 Float32 Float16 BFloat16 Float8E4M3 Float8E5M2 Float8E8M0 Float4E2M1 Float8UE5M3"
).split()])
library.NVTE_Fused_Attn_Backend = enum.IntEnum(
    "Backend", "NVTE_No_Backend NVTE_F16_arbitrary_seqlen NVTE_FP8"
)
spec = importlib.util.find_spec("transformer_engine")
package = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
package.__version__ = importlib.metadata.version(spec.name)
importlib.import_module("transformer_engine.common").load_framework_extension = lambda _: None
torch.cuda.current_device = lambda: "cpu"
torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=9, minor=0)
torch.Tensor.is_cuda = True

from transformer_engine.pytorch import DotProductAttention
from transformer_engine.pytorch.attention.dot_product_attention import dot_product_attention

torch.cuda.is_available = lambda: True
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *_: None
torch.manual_seed(0)
tokens, offsets = torch.arange(24), torch.tensor([0, 9, 24]).int()
distance, second = tokens[:, None] - tokens, tokens >= 9
packed = dict(cu_seqlens_q=offsets, cu_seqlens_kv=offsets, max_seqlen_q=15, max_seqlen_kv=15)
for layout, settings, given, mask in (
    ("bshd", {"attn_mask_type": "no_mask"}, {}, None),
    ("sbhd", {"window_size": (5, 0)}, {}, (distance >= 0) & (distance <= 5)),
    ("thd", {"attn_mask_type": "padding_causal"}, packed,
     (distance >= 0) & (second[:, None] == second)),
):
    layer = DotProductAttention(4, 16, num_gqa_groups=2, qkv_format=layout, **settings)
    arrays = [torch.randn(24, heads, 16).half().requires_grad_() for heads in (4, 2, 2)]
    shape = {"bshd": (1, 24), "sbhd": (24, 1), "thd": (24,)}[layout]
    out = layer(*(x.view(*shape, -1, 16) for x in arrays), **given).view(24, 4, 16)
    chosen = dot_product_attention._attention_backends["flash_attention_backend"]
    assert chosen.major == VERSION, chosen
    own = torch._C._nn.scaled_dot_product_attention
    wanted = own(*(x.float().transpose(0, 1) for x in arrays), mask, enable_gqa=True)
    results = out, wanted.transpose(0, 1)
    ours, theirs = ([x.half(), *torch.autograd.grad(x.sin().sum(), arrays)] for x in results)
    torch.testing.assert_close(ours, theirs, atol=1e-2, rtol=1e-2)
"""


@pytest.mark.parametrize(("version", "names"), [(2, ["--install", "flash_attn"]), (3, [])])
def test_transformer_engine(launch, version, names):
    program = f"VERSION = {version}{TRANSFORMER_ENGINE}"
    assert launch(program, ["transformer-engine"], *names) == (3, 3)


FLASH_ATTENTIONS_TESTS = """
import importlib.util, inspect, random, sys, types
from pathlib import Path
import pytest, torch

root = Path(sys.path[1])
sys.path.append(str(root / "hopper"))
torch.cuda.get_device_capability = lambda *_: (9, 0)
torch.cuda.get_device_properties = lambda *_: types.SimpleNamespace(total_memory=2**40)

def load(path):
    names = {"__name__": "theirs"}
    source = (root / path).read_text().replace("import triton", "").replace('"cuda"', '"cpu"')
    exec(compile(source, path, "exec"), names)
    return names

def sample(test, count, **fixed):
    marks = [x.args for x in test.pytestmark if x.name == "parametrize"]
    random.seed(0)
    while count:
        chosen = {}
        for names, values in marks:
            names, value = names.replace(" ", "").split(","), random.choice(values)
            chosen |= dict(zip(names, value if len(names) > 1 else [value]))
        try:
            test(**chosen | {name: x for name, x in fixed.items() if name in chosen})
            count -= 1
        except pytest.skip.Exception:
            pass

small = dict(seqlen=97, seqlen_q=33, seqlen_k=256, d=32, dtype=torch.bfloat16, compiled=False)
tests = load("tests/test_rotary.py")
for name in ("func", "qkv", "kv", "varlen_func"):
    sample(tests[f"test_rotary_emb_{name}"], 2, **small)
tests = load("tests/test_flash_attn.py")
for name in ("qkvpacked", "output", "varlen_output", "varlen_causal", "kvcache"):
    sample(tests[f"test_flash_attn_{name}"], 2, **small)
tests = load("hopper/test_flash_attn.py")
for name in ("output", "varlen_output", "kvcache", "combine"):
    sample(tests[f"test_flash_attn_{name}"], 1, **small)
for path in ("tests/test_util.py", "hopper/test_attn_kvcache.py", "hopper/test_kvcache.py"):
    load(path)

# What we lack comes from the real package, whose own imports find ours.
from flash_attn.flash_attn_interface import flash_attn_func, maybe_contiguous
from flash_attn.layers.rotary import ApplyRotaryEmb, apply_rotary_emb
from flash_attn.modules.mha import MHA

x, cos, sin = torch.randn(2, 9, 32, dtype=torch.bfloat16), *torch.randn(2, 9, 8)
heads = x.view(2, 9, 2, 16)
assert torch.equal(ApplyRotaryEmb.apply(heads, cos, sin), apply_rotary_emb(heads, cos, sin))
assert torch.ops.flash_attn._flash_attn_forward.default
layer = MHA(32, 2, causal=True, rotary_emb_dim=8, dtype=x.dtype)
assert type(layer.rotary_emb).__module__.startswith("anyattn") and layer(x).isfinite().all()
"""


def test_flash_attentions_own_tests(launch):
    forward, backward = launch(FLASH_ATTENTIONS_TESTS, ["flash-attn"])
    assert forward > backward >= 10


@pytest.fixture
def megatron(tmp_path, monkeypatch):
    """Returns a function that builds Megatron's layer, on its own attention or on ours."""
    pytest.importorskip("megatron.core")
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig, build_module
    from megatron_attention import CoreAttention

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setattr(tensor_parallel.get_cuda_rng_tracker(), "fork", contextlib.nullcontext)

    def build(ours, **settings):
        settings = {"attention_dropout": 0.0, "num_query_groups": 2} | settings
        config = TransformerConfig(
            num_layers=3, hidden_size=32, num_attention_heads=4, use_cpu_initialization=True,
            init_method_std=0.3, **settings,
        )  # fmt: skip
        spec = get_gpt_layer_local_spec()
        if ours:
            spec.submodules.self_attention.submodules.core_attention = CoreAttention
        torch.manual_seed(0)
        return build_module(spec.submodules.self_attention, config=config, layer_number=3)

    yield build
    parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()


def trained(layer, x, *arguments, used=slice(None), **named):
    out = layer(x, *arguments, **named)[0][used]
    return out, torch.autograd.grad(out.sin().sum(), layer.parameters(), materialize_grads=True)


@pytest.mark.parametrize(
    "settings", [{}, {"apply_query_key_layer_scaling": True}, {"softmax_type": "learnable"}]
)
def test_megatron(megatron, kernels_run, settings):
    x, hidden = torch.randn(12, 2, 32), torch.ones(1, 1, 12, 12, dtype=bool).triu(1)
    wanted = trained(megatron(False, **settings), x, hidden)
    ours = trained(megatron(True, **settings), x, None)
    torch.testing.assert_close(ours, wanted, atol=1e-3, rtol=1e-3)
    assert len(kernels_run) == 2


@pytest.mark.parametrize("form", ["mask", "window", "packed", "padded"])
def test_megatrons_masks(megatron, form):
    from megatron.core.packed_seq_params import PackedSeqParams

    x, places = torch.randn(12, 1, 32), torch.arange(12)
    distance, document = places[:, None] - places, places >= 5
    hidden = (distance < 0) | (distance > 3 if form == "window" else document[:, None] != document)
    used = ~torch.isin(places, torch.tensor([3, 4])) if form == "padded" else slice(None)
    wanted = trained(megatron(False), x, hidden[None, None], used=used)

    offsets, unpadded = torch.tensor([0, 5, 12]), torch.tensor([0, 3, 10])
    packing = {
        "packed": PackedSeqParams("thd", offsets, offsets),
        "padded": PackedSeqParams("thd", unpadded, unpadded, offsets, offsets),
    }.get(form)
    layer = megatron(True, window_size=(3, 0) if form == "window" else None)
    mask = hidden[None, None] if form == "mask" else None
    ours = trained(layer, x, mask, packed_seq_params=packing, used=used)
    torch.testing.assert_close(ours, wanted, atol=1e-3, rtol=1e-3)


def test_megatron_drops_only_in_training(megatron):
    x, layer = torch.randn(12, 2, 32), megatron(True, attention_dropout=0.5)
    wanted = megatron(True)(x, None)[0]
    assert not torch.allclose(layer(x, None)[0], wanted)
    assert torch.equal(layer.eval()(x, None)[0], wanted)

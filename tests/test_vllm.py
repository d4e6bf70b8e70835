"""The vLLM backends, under vLLM's own layers, cache allocation and metadata.

They run on a GPU if there is one. Importing vLLM patches PyTorch, so run this file in a process
of its own.
"""

import pickle
import subprocess
import sys

import anyattn
import plugins
import pytest
import torch
import transformers

pytest.importorskip("vllm", reason="needs requirements-vllm.txt")

import vllm
import vllm_worker
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.v1.attention.backend import AttentionCGSupport, CommonAttentionMetadata
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm_worker import DEVICE, Worker, building

pytestmark = pytest.mark.slow

HEADS, KV_HEADS, DIM, LENGTH = 4, 2, 32, 96
# Prefills, chunks, decoding and drafts to verify. The short come first, as vLLM orders them.
STEPS = [
    {0: 20, 1: 37},
    {0: 1, 1: 33, 2: 18},
    {0: 4, 1: 4, 2: 1, 3: 1},
    {2: 1, 0: 40, 4: 17, 1: 20},
]


@pytest.fixture(scope="module", autouse=True)
def plugin(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        site = tmp_path_factory.mktemp("site")
        patch.syspath_prepend(plugins.listed("vllm.general_plugins", site))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr("vllm.plugins.plugins_loaded", False)
        vllm.plugins.load_general_plugins()
        vllm_worker.set_up_platform(patch)
        yield


@pytest.fixture
def configure(tmp_path):
    def configure(backend="ANYATTN", dtype=torch.float32, **settings):
        return vllm_worker.configuration(tmp_path, backend, dtype, **settings)

    return configure


def test_the_command_line_takes_the_names():
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    for name in ("ANYATTN", "ANYATTN_MLA"):
        given = parser.parse_args(["--attention-backend", name]).attention_backend
        assert vllm.config.AttentionConfig(backend=given).backend.get_class().get_name() == name


def test_a_spawned_process_can_read_the_choice_before_it_loads_plugins():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).backend.name)"
    sent = pickle.dumps(vllm.config.AttentionConfig(backend="ANYATTN"))
    child = subprocess.run([sys.executable, "-c", code], input=sent, capture_output=True)
    assert child.stdout.split()[-1:] == [b"ANYATTN"], child.stderr.decode()


def test_an_older_vllm_is_left_alone(monkeypatch):
    monkeypatch.setattr(vllm, "__version_tuple__", (0, 9, 2))
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", None)
    from anyattn.compat._vllm import register

    register()
    monkeypatch.setattr(vllm, "__version_tuple__", (0, 36, 0))
    with pytest.raises(ImportError):
        register()


def normal(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device="cpu").to(dtype)


def histories(dtype=torch.float32, value_dim=DIM):
    """Every request's q, k and v, at every position."""
    sizes = [HEADS * DIM, KV_HEADS * DIM, KV_HEADS * value_dim]
    return normal(5, LENGTH, sum(sizes), dtype=dtype).split(sizes, -1)


def formula(q, k, v, scale=0.2, causal=True, window=None, cap=None, sinks=None, slopes=None):
    """Attention in float64 of the last queries, `[Sq, H, D]`, to `[Sk, Hk, D]`."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * scale
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    if cap:
        scores = cap * (scores / cap).tanh()
    if slopes:
        scores -= torch.tensor(slopes)[:, None, None] * distance.abs()
    hidden = (causal & (distance < 0)) | (distance.abs() >= (window or LENGTH))
    scores = scores.masked_fill(hidden, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.double().cpu()[:, None, None])
    return torch.einsum("hij,jhd->ihd", (scores - total).exp(), v).flatten(1)


def by_formula(q, k, v, **options):
    def expected(request, first, end):
        return formula(
            q[request, first:end].unflatten(-1, (HEADS, -1)),
            *(x[request, :end].unflatten(-1, (KV_HEADS, -1)) for x in (k, v)), **options,
        )  # fmt: skip

    return expected


def spans(worker, counts):
    return [(x, worker.lengths[x] - count, worker.lengths[x]) for x, count in counts.items()]


def new_tokens(worker, counts, arrays, padded_to=None):
    new = spans(worker, counts)
    arrays = [torch.cat([x[r, a:b] for r, a, b in new]).to(DEVICE) for x in arrays]
    if padded_to is None:
        return arrays
    extra = padded_to - len(arrays[0])
    return [torch.cat([x, x.new_full((extra, *x.shape[1:]), torch.nan)]) for x in arrays]


def assert_step(worker, counts, out, expected, tolerance=1e-4):
    wanted = torch.cat([expected(*span) for span in spans(worker, counts)])
    out = out[: len(wanted)].double().cpu()
    torch.testing.assert_close(out, wanted, atol=tolerance, rtol=tolerance)


def assert_serves(worker, layer, arrays, expected, tolerance=1e-4, steps=STEPS, **others):
    for counts in steps:
        with worker.step(counts, **others):
            out = layer(*new_tokens(worker, counts, arrays, sum(counts.values()) + 3))
        assert_step(worker, counts, out, expected, tolerance)


def attention_layer(config, kind=Attention, name="layers.0.attn", **given):
    with building(config):
        return kind(
            HEADS, DIM, 0.2, num_kv_heads=KV_HEADS, cache_config=config.cache_config, prefix=name,
            **given,
        )  # fmt: skip


@pytest.mark.parametrize("layout", KVCacheLayout.__members__)
def test_every_cache_layout(configure, layout, kernels_run):
    config, arrays = configure(layout=layout), histories()
    first, second = (attention_layer(config, name=f"layers.{i}.attn") for i in range(2))

    def both(q, k, v):
        second(q, -k, -v)
        return first(q, k, v)

    assert_serves(Worker(config), both, arrays, by_formula(*arrays))
    assert len(kernels_run) == 2 * len(STEPS)


SINKS, SLOPES = normal(HEADS).to(DEVICE) + 2, [0.5, 0.25, 0.1, 0.02]


@pytest.mark.parametrize(
    ("given", "options"),
    [
        ({"per_layer_sliding_window": 7}, {"window": 7}),
        ({"logits_soft_cap": 1.5}, {"cap": 1.5}),
        ({"alibi_slopes": SLOPES}, {"slopes": SLOPES}),
        ({"sinks": SINKS, "per_layer_sliding_window": 20}, {"sinks": SINKS, "window": 20}),
        ({"head_size_v": 16}, {}),
    ],
)
@pytest.mark.parametrize("causal", [True, False])
def test_options(configure, given, options, causal):
    config, arrays = configure(page_size=8), histories(value_dim=given.get("head_size_v", DIM))
    layer = attention_layer(config, **given)
    expected = by_formula(*arrays, causal=causal, **options)
    assert_serves(Worker(config), layer, arrays, expected, causal=causal)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sinks_are_read_after_the_weights_load(configure, dtype):
    config, arrays = configure(dtype=dtype), histories(dtype)
    sinks = torch.nn.Parameter(torch.zeros_like(SINKS, dtype=dtype), requires_grad=False)
    layer = attention_layer(config, sinks=sinks)
    sinks.copy_(SINKS)
    assert_serves(Worker(config), layer, arrays, by_formula(*arrays, sinks=sinks), 1e-2)


def set_scale(layer, name, scale):
    setattr(layer, f"_{name}_scale", torch.tensor(scale, device=DEVICE))
    setattr(layer, f"_{name}_scale_float", torch.tensor(scale).max().item())


def in_float8(x, scale):
    scale = torch.tensor(scale).repeat_interleave(x.shape[-1] // torch.tensor(scale).numel())
    return (x.float() / scale).to(torch.float8_e4m3fn).float() * scale


@pytest.mark.parametrize(("k_scale", "v_scale"), [(0.25, 0.0625), ([0.5, 0.125], [0.25, 2.0])])
@pytest.mark.parametrize("quantised_query", [False, True])
def test_a_float8_cache(configure, k_scale, v_scale, quantised_query):
    config, (q, k, v) = configure(dtype=torch.bfloat16, cache="fp8"), histories(torch.bfloat16)
    layer = attention_layer(config, query_pre_quantized=quantised_query)
    for name, scale in (("q", 0.5), ("k", k_scale), ("v", v_scale)):
        set_scale(layer, name, scale)

    def run(q, k, v):
        q = (q / 0.5).to(torch.float8_e4m3fn) if quantised_query else q
        return layer(q, k, v, output_dtype=torch.bfloat16)

    stored = in_float8(k, k_scale), in_float8(v, v_scale)
    expected = by_formula(in_float8(q, 0.5) if quantised_query else q, *stored)
    assert_serves(Worker(config), run, (q, k, v), expected, 1e-2)
    assert layer.kv_cache.itemsize == 1


def test_a_layer_that_shares_anothers_cache(configure):
    config, arrays = configure(), histories()
    owner = attention_layer(config)
    sharer = attention_layer(
        config, name="layers.1.attn", kv_sharing_target_layer_name="layers.0.attn"
    )

    def both(q, k, v):
        owner(q, k, v)
        return sharer(q, -k, -v)

    assert_serves(Worker(config), both, arrays, by_formula(*arrays))


def test_chunked_local_attention(configure):
    from vllm.model_executor.layers.attention import ChunkedLocalAttention

    config, arrays = configure(), histories()
    layer = attention_layer(config, ChunkedLocalAttention, attention_chunk_size=32)

    def expected(request, first, end):
        chunks = [[x[:, i // 32 * 32 :] for x in arrays] for i in range(first, end)]
        rows = zip(chunks, range(first, end), strict=True)
        return torch.cat([by_formula(*x)(request, i % 32, i % 32 + 1) for x, i in rows])

    assert_serves(Worker(config), layer, arrays, expected)


def described(layer, config, offsets, spec=None, **given):
    """Build one layer's metadata, for the kinds that a model's own state describes."""
    offsets = torch.tensor(offsets, dtype=torch.int32)
    there = offsets.to(DEVICE)
    step = {"seq_lens": there.diff(), "block_table_tensor": None, "slot_mapping": None} | given
    common = CommonAttentionMetadata(
        there, offsets, num_reqs=len(offsets) - 1, num_actual_tokens=int(offsets[-1]),
        max_query_len=LENGTH, max_seq_len=LENGTH, **step,
    )  # fmt: skip
    builder = layer.get_attn_backend().get_builder_cls()(spec, [layer.layer_name], config, DEVICE)
    metadata = {layer.layer_name: builder.build(0, common)}
    return vllm.forward_context.set_forward_context(metadata, config, slot_mapping={})


@pytest.mark.parametrize("window", [None, 5])
def test_an_encoder(configure, window):
    from vllm.model_executor.layers.attention import EncoderOnlyAttention

    config, arrays = configure(), histories()
    layer = attention_layer(config, EncoderOnlyAttention, per_layer_sliding_window=window)
    with described(layer, config, [0, 20, 29]):
        out = layer(*(torch.cat([x[0, :20], x[1, :9]]).to(DEVICE) for x in arrays)).cpu()
    expected = by_formula(*arrays, causal=False, window=window)
    torch.testing.assert_close(out, torch.cat([expected(0, 0, 20), expected(1, 0, 9)]).float())


def test_cross_attention(configure):
    from vllm.model_executor.layers.attention import CrossAttention

    config, (q, k, v) = configure(), histories()
    layer = attention_layer(config, CrossAttention)
    spec, lengths = Worker(config).groups[0][0].kv_cache_spec, torch.tensor([20, 9]).int()
    encoded = [torch.cat([x[0, :20], x[1, :9]]).to(DEVICE) for x in (k, v)]
    table = torch.tensor([[5, 2], [3, 0]], device=DEVICE)
    for seen, new in ((1, encoded), (2, [None, None])):  # the second step reads the cache
        with described(
            layer, config, [0, 1, 2], spec, block_table_tensor=table,
            encoder_seq_lens=lengths.to(DEVICE), encoder_seq_lens_cpu=lengths.numpy(),
            seq_lens_cpu_upper_bound=torch.tensor([seen, seen]),
        ):  # fmt: skip
            out = layer(torch.stack([q[0, 19], q[1, 8]]).to(DEVICE), *new).cpu()
        expected = by_formula(q, k, v)
        torch.testing.assert_close(out, torch.cat([expected(0, 19, 20), expected(1, 8, 9)]).float())


RANK, NOPE, ROPE, VALUE = 512, 32, 64, 16


class Latent:
    """vLLM's MLA layer, its inputs, and the same attention with every key up-projected."""

    def __init__(self, configure, dtype=torch.float32, rope=ROPE, cache="auto", **given):
        from vllm.model_executor.layers.linear import ColumnParallelLinear

        model = transformers.DeepseekV3Config(
            architectures=["DeepseekV3ForCausalLM"], kv_lora_rank=RANK, qk_nope_head_dim=NOPE,
            qk_rope_head_dim=rope, v_head_dim=VALUE,
        )  # fmt: skip
        self.config = configure("ANYATTN_MLA", dtype, model=model, cache=cache)
        with building(self.config):
            up = ColumnParallelLinear(
                RANK, HEADS * (NOPE + VALUE), bias=False, disable_tp=True, prefix="layers.0.up"
            )
            up.weight.data.copy_(normal(*up.weight.shape) * RANK**-0.5)
            self.layer = MLAAttention(
                HEADS, 0.2, NOPE, rope, VALUE, None, RANK, up, prefix="layers.0.attn",
                cache_config=self.config.cache_config, **given,
            )  # fmt: skip
            self.layer.process_weights_after_loading()
        shapes = (HEADS, NOPE + rope), (RANK,), (1, rope)
        self.arrays = [normal(5, LENGTH, *shape, dtype=dtype) for shape in shapes]

    def __call__(self, *arrays):
        return self.layer(*arrays, output_shape=(len(arrays[0]), HEADS * VALUE))

    def expected(self, stored=lambda x: x, **options):
        q, latents, rotated = self.arrays
        both = stored(latents).double() @ self.layer.kv_b_proj.weight.double().cpu().T
        k, v = both.unflatten(-1, (HEADS, -1)).split([NOPE, VALUE], -1)
        k = torch.cat([k, stored(rotated).expand(-1, -1, HEADS, -1)], -1)
        return lambda r, first, end: formula(q[r, first:end], k[r, :end], v[r, :end], **options)


@pytest.mark.parametrize("rope", [ROPE, 0])
@pytest.mark.parametrize("workspace", [32, 1024])
def test_mla(configure, rope, workspace, monkeypatch):
    """A small workspace makes vLLM cut a request's cached tokens into several chunks."""
    from anyattn.compat._vllm import latent

    size = "determine_chunked_prefill_workspace_size"
    monkeypatch.setattr(latent.Builder, size, staticmethod(lambda config: workspace))
    mla = Latent(configure, rope=rope)
    assert_serves(Worker(mla.config), mla, mla.arrays, mla.expected())


def test_mla_decodes_from_the_cache_in_place(configure, monkeypatch):
    from anyattn.compat._vllm import latent

    calls, mla = [], Latent(configure)
    monkeypatch.setattr(
        latent, "attention", lambda *x, **y: calls.append(x) or anyattn.attention(*x, **y)
    )
    assert_serves(Worker(mla.config), mla, mla.arrays, mla.expected(), steps=[{0: 4, 1: 1}])
    ((_, k, v),) = calls
    assert v is None
    assert k.data_ptr() == mla.layer.kv_cache.data_ptr()


def test_mla_with_a_float8_cache(configure):
    mla = Latent(configure, torch.bfloat16, cache="fp8")
    set_scale(mla.layer, "k", 0.25)
    # A prefill reads its own tokens before they are rounded, so these are exact in float8.
    mla.arrays[1:] = (in_float8(x, 0.25).bfloat16() for x in mla.arrays[1:])
    assert_serves(Worker(mla.config), mla, mla.arrays, mla.expected(), 4e-2)


def test_mla_on_a_block_of_drafts_that_see_each_other(configure):
    mla = Latent(configure, non_causal_multi_token_decode=True)
    worker = Worker(mla.config)
    assert_serves(worker, mla, mla.arrays, mla.expected(), steps=STEPS[:1])
    expected = mla.expected(causal=False)
    assert_serves(worker, mla, mla.arrays, expected, steps=[{0: 5, 1: 5}], causal=False)


SMALL = {
    "vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "initializer_range": 0.1, "max_position_embeddings": 128,
}  # fmt: skip
MODELS = {
    "Llama": ("ANYATTN", {"num_key_value_heads": 2}),
    "DeepseekV3": ("ANYATTN_MLA", {"num_key_value_heads": 4, "q_lora_rank": 32, "v_head_dim": 16}),
}


@pytest.mark.parametrize("family", MODELS)
@torch.no_grad()
def test_a_whole_model_gives_what_transformers_does(configure, family):
    from vllm.model_executor.model_loader.utils import initialize_model

    backend, sizes = MODELS[family]
    name = f"{family}ForCausalLM"
    described = getattr(transformers, f"{family}Config")(architectures=[name], **SMALL, **sizes)
    config = configure(backend, model=described)
    torch.manual_seed(0)
    eager = transformers.AutoModelForCausalLM.from_config(described, attn_implementation="eager")
    with building(config):
        model = initialize_model(config)
        model.load_weights(eager.state_dict().items())
        for layer in config.compilation_config.static_forward_context.values():
            layer.process_weights_after_loading()
    tokens = torch.randint(128, (5, LENGTH))
    hidden = eager.model(tokens).last_hidden_state.double()
    arrays, worker = (tokens, torch.arange(LENGTH).expand(5, -1)), Worker(config)
    for counts in STEPS:
        with worker.step(counts):
            out = model(*new_tokens(worker, counts, arrays))
        assert_step(worker, counts, out, lambda request, first, end: hidden[request, first:end])


def either(configure, kind, dtype=torch.float32):
    if kind == "mla":
        mla = Latent(configure, dtype)
        return Worker(mla.config), mla, mla.arrays, mla.expected()
    config, arrays = configure(dtype=dtype), histories(dtype)
    layer = attention_layer(config)
    return Worker(config), layer, arrays, by_formula(*arrays)


def recorded(call):
    """Returns a CUDA graph's replay of the call, or without a GPU the call."""
    if DEVICE.type == "cpu":
        return call
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = call()
    return lambda: graph.replay() or out


@pytest.mark.parametrize(
    ("kind", "support", "steps"),
    [
        ("paged", AttentionCGSupport.ALWAYS, [{0: 1, 1: 9, 2: 2}, {1: 1, 2: 1}, {3: 12}]),
        ("mla", AttentionCGSupport.UNIFORM_BATCH, [{0: 3, 1: 3, 2: 3, 3: 3}, {1: 3, 3: 3}]),
    ],
)
def test_captured_metadata_follows_its_buffers(configure, kind, support, steps):
    """A CUDA graph's replay keeps the capture's Python values, and reads the tensors anew."""
    worker, layer, arrays, expected = either(configure, kind)
    assert worker.graphs.min_cg_support == support
    assert_serves(worker, layer, arrays, expected, steps=STEPS[:1])
    worker.schedule(dict.fromkeys("abcd", 3))
    captured = worker.metadata(4, 12, for_cudagraph_capture=True)
    given = [torch.zeros_like(x[0, :12], device=DEVICE) for x in arrays]
    with worker.running(*captured):
        replay = recorded(lambda: layer(*given))
        for counts in steps:
            worker.schedule(counts)
            for buffer, x in zip(given, new_tokens(worker, counts, arrays, 12), strict=True):
                buffer.copy_(x)
            assert_step(worker, counts, replay(), expected)


@pytest.mark.parametrize("kind", ["paged", "mla"])
def test_batch_invariance(configure, kind, monkeypatch, kernels_run):
    """Request 1 is one prefill by itself, or chunks and decoding steps among others."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    dtype = torch.float32 if DEVICE.type == "cpu" else torch.float16  # as a GPU's MLA needs
    results = []
    for steps in ([{1: 94}], STEPS):
        worker, layer, arrays, _ = either(configure, kind, dtype)
        if kind == "mla":  # the projections' invariance is vLLM's affair, and needs its kernels
            monkeypatch.setattr(torch, "bmm", lambda a, b, out: out.copy_(a.double() @ b.double()))
        rows = []
        for counts in steps:
            with worker.step(counts):
                out = layer(*new_tokens(worker, counts, arrays))
            rows.append(dict(zip(counts, out.split(list(counts.values())), strict=True))[1])
        results.append(torch.cat(rows))
    assert torch.equal(*results)
    assert all("batch_invariant" in x for x in kernels_run)


@pytest.mark.parametrize("kind", ["paged", "mla"])
def test_the_run_that_measures_memory(configure, kind):
    worker, layer, arrays, _ = either(configure, kind)
    with worker.running(None, {}):
        assert not layer(*(x[0].to(DEVICE) for x in arrays)).any()


def test_what_is_refused(configure):
    with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
        attention_layer(configure(cache="fp8_e5m2"))
    with pytest.raises(ValueError, match="non-MLA not supported"):
        attention_layer(configure("ANYATTN_MLA"))
    with pytest.raises(anyattn.UnsupportedError, match="only some requests are causal"):
        either(configure, "paged")[0].step({0: 2, 1: 2}, causal=torch.tensor([1, 0]))
    config = configure()
    attention_layer(config).doc_range_segments = True
    with pytest.raises(anyattn.UnsupportedError, match="prefix LM"):
        Worker(config)

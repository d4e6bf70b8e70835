"""What a vLLM worker does around its attention layers, by vLLM's own functions.

Only the scheduler's part is ours: which requests make a step, and which pages they get.
"""

import contextlib
import itertools
import random
import sys
import types

import torch
import transformers
from vllm.config import (
    AttentionConfig,
    CacheConfig,
    CompilationConfig,
    DeviceConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, plan_kv_cache
from vllm.v1.worker.gpu import attn_utils

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
REQUESTS, TOKENS, PAGES_EACH = 6, 128, 16


class UnusedPrefill(MLAPrefillBackend):
    """An MLA layer builds one of vLLM's prefill kernels, which need a GPU. Ours never calls it."""

    get_name = staticmethod(lambda: "UNUSED")
    run_prefill_new_tokens = run_prefill_context_chunk = None


def set_up_platform(patch):
    """One rank. vLLM's CPU platform ignores the backend's name, so CUDA's chooses."""
    patch.setattr(type(current_platform), "device_type", DEVICE.type)
    patch.setattr(type(current_platform), "get_mla_prefill_backend_cls", lambda *_: UnusedPrefill)
    alone = {"rank_in_group": 0, "world_size": 1, "is_first_rank": True, "is_last_rank": True}
    for group in ("_TP", "_PP"):
        patch.setattr(parallel_state, group, types.SimpleNamespace(**alone))
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and "PIN_MEMORY" in vars(module):
            patch.setattr(module, "PIN_MEMORY", False)
    patch.setitem(sys.modules, "vllm._C_stable_libtorch", types.ModuleType("compiled"))
    from vllm.platforms.cuda import CudaPlatformBase

    patch.setattr(CudaPlatformBase, "get_device_capability", lambda: DeviceCapability(9, 0))
    choose = CudaPlatformBase.get_attn_backend_cls
    patch.setattr(type(current_platform), "get_attn_backend_cls", choose)


def configuration(folder, backend, dtype, model=None, cache="auto", page_size=16, layout="LBNHC"):
    (model or transformers.LlamaConfig(architectures=["LlamaForCausalLM"])).save_pretrained(folder)
    config = VllmConfig(
        model_config=ModelConfig(
            str(folder), dtype=dtype, skip_tokenizer_init=True, max_model_len=TOKENS,
            enforce_eager=True,
        ),
        compilation_config=CompilationConfig(custom_ops=["none"]),  # which are CUDA kernels
        device_config=DeviceConfig(DEVICE.type),
        cache_config=CacheConfig(
            block_size=page_size, cache_dtype=cache, num_gpu_blocks_override=99
        ),
        scheduler_config=SchedulerConfig(
            max_model_len=TOKENS, is_encoder_decoder=False, max_num_seqs=REQUESTS,
            max_num_batched_tokens=TOKENS,
        ),
        attention_config=AttentionConfig(backend=backend),
    )  # fmt: skip
    config.cache_config.kv_cache_layout = layout
    return config


@contextlib.contextmanager
def building(config, device=DEVICE):
    dtype = config.model_config.dtype
    with set_current_vllm_config(config), set_default_torch_dtype(dtype), torch.device(device):
        yield


class Worker:
    """Allocates the caches of the layers that were built under `config`, and describes steps."""

    def __init__(self, config):
        self.config = config
        with building(config, "cpu"):
            layers = [attn_utils.get_kv_cache_layer_configs(config)]
            groups = get_global_kv_cache_groups(config, layers)
            _, (self.caches,) = plan_kv_cache(config, layers, [2**30], groups)
            self.groups, self.graphs, self.page_sizes = attn_utils.init_attn_backend(
                self.caches, config, DEVICE
            )
            attn_utils.init_kv_cache(
                config.compilation_config.static_forward_context, self.caches, DEVICE,
                self.page_sizes, config, attn_groups=itertools.chain(*self.groups),
            )  # fmt: skip
        self.free = random.Random(0).sample(range(1, 99), 98)  # page 0 is vLLM's null page
        self.pages, self.lengths = {}, {}
        groups = len(self.page_sizes)
        self.offsets = torch.zeros(REQUESTS + 1, dtype=torch.int32, device=DEVICE)
        self.seq_lens = torch.zeros(REQUESTS, dtype=torch.int32, device=DEVICE)
        self.tables = torch.zeros(groups, REQUESTS, PAGES_EACH, dtype=torch.int32, device=DEVICE)
        self.slots = torch.zeros(groups, TOKENS, dtype=torch.int64, device=DEVICE)

    def schedule(self, counts):
        """Fill the persistent buffers for these requests' new tokens. The rest is padding."""
        ends = list(itertools.accumulate(counts.values()))
        self.offsets[1:] = torch.tensor(ends + ends[-1:] * (REQUESTS - len(ends)))
        self.seq_lens.zero_()
        self.slots.fill_(-1)
        for row, (request, count) in enumerate(counts.items()):
            length = self.seq_lens[row] = self.lengths[request] = (
                self.lengths.get(request, 0) + count
            )
            place = torch.arange(length - count, length, device=DEVICE)
            for group, size in enumerate(self.page_sizes):
                pages = self.pages.setdefault((request, group), [])
                while len(pages) * size < length:
                    pages.append(self.free.pop())
                self.tables[group, row, : len(pages)] = torch.tensor(pages)
                slots = self.tables[group, row, place // size] * size + place % size
                self.slots[group, ends[row] - count : ends[row]] = slots

    def metadata(self, requests, tokens, **others):
        offsets, slots = self.offsets[: requests + 1], self.slots[:, :tokens]
        metadata = attn_utils.build_attn_metadata(
            self.groups, requests, tokens, offsets, offsets.cpu().clone(),
            int(offsets.diff().max()), self.seq_lens, int(self.seq_lens.max()),
            self.tables[:, :requests], slots, self.caches,
            seq_lens_cpu_upper_bound=self.seq_lens.cpu().clone(), **others,
        )  # fmt: skip
        return metadata, attn_utils.build_slot_mappings_by_layer(slots, self.caches)

    @contextlib.contextmanager
    def running(self, metadata, slots):
        with set_forward_context(metadata, self.config, slot_mapping=slots), torch.no_grad():
            yield

    def step(self, counts, **others):
        self.schedule(counts)
        return self.running(*self.metadata(len(counts), sum(counts.values()), **others))

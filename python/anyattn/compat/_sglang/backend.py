"""Each layer stores its tokens through SGLang's pool, then makes one call on the paged KV cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from ..._api import attention
from ..._core import UnsupportedError
from .._flash import Options

_FULL, _WINDOW = IdSpaceKind.FULL, IdSpaceKind.SLIDING_WINDOW
_CACHE_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn)


@dataclass
class Metadata:
    page_tables: dict[str, Tensor]  # sliding-window layers may have a pool of their own
    kv_lengths: Tensor
    cu_seqlens_q: Tensor | None = None  # None in decoding
    window_slots: Tensor | None = None


class Backend(AttentionBackend):
    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.req_to_token_pool, self.runner_ids = runner.req_to_token_pool, runner.runner_ids
        self.token_to_kv_pool, self.page_size = runner.token_to_kv_pool, runner.page_size
        self.chunk = runner.attention_chunk_size
        self.pools = [_FULL, _WINDOW] if self.kv_layers.routes_to(_WINDOW) else [_FULL]
        parallel = get_parallel()
        _refuse({
            "MLA": runner.use_mla_backend,
            "speculative decoding": runner.spec_algorithm.is_speculative(),
            "an encoder-decoder model": runner.model_config.is_encoder_decoder,
            "context parallelism": parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1,
            "unified memory": self.runner_ids.is_translating,
            f"a KV cache of {runner.kv_cache_dtype}": runner.kv_cache_dtype not in _CACHE_TYPES,
        })  # fmt: skip

    def _page_tables(self, batch: Any) -> dict[str, Tensor]:
        """SGLang lists each token's slot. A page's first token gives the page."""
        longest = None if batch.seq_lens_cpu is None else int(batch.seq_lens_cpu.max())
        slots = self.req_to_token_pool.req_to_token[:, : longest : self.page_size]
        slots = slots[batch.req_pool_indices]
        return {
            pool: (self.runner_ids.ids_in(pool, slots) if pool == _WINDOW else slots).int()
            // self.page_size
            for pool in self.pools
        }

    def init_forward_metadata(self, forward_batch: Any) -> None:
        batch, mode = forward_batch, forward_batch.forward_mode
        if mode.is_idle():
            return
        _refuse({
            f"the mode {mode.name}": mode.name not in ("EXTEND", "MIXED", "DECODE"),
            "bidirectional blocks in a decoder": batch.bidir_blocks is not None,
        })  # fmt: skip
        step = self.forward_metadata = Metadata(self._page_tables(batch), batch.seq_lens.int())
        if not mode.is_decode():
            ends = batch.extend_seq_lens.cumsum(0, dtype=torch.int32)
            step.cu_seqlens_q = torch.nn.functional.pad(ends, (1, 0))
        self.init_forward_metadata_in_graph(batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        like = self.req_to_token_pool.req_to_token[0, :: self.page_size].int()
        tables = {pool: like.new_zeros(max_bs, len(like)) for pool in self.pools}
        self.buffers = Metadata(tables, like.new_zeros(max_bs))

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """Fill the buffers that the CUDA graphs read."""
        batch, size = forward_batch, forward_batch.batch_size
        _refuse({"a full CUDA graph of prefills": not batch.forward_mode.is_decode_or_idle()})
        tables = {pool: x[:size] for pool, x in self.buffers.page_tables.items()}
        for pool, table in self._page_tables(batch).items():
            tables[pool][:, : table.shape[1]] = table
        lengths = self.buffers.kv_lengths[:size].copy_(batch.seq_lens)
        self.forward_metadata = Metadata(tables, lengths)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        if _WINDOW in self.pools:
            slots = self.runner_ids.ids_in(_WINDOW, forward_batch.out_cache_loc)
            self.forward_metadata.window_slots = slots

    def forward_extend(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, layer: Any, forward_batch: Any,
        save_kv_cache: bool = True, sinks: Tensor | None = None, **others: Any,
    ) -> Tensor:  # fmt: skip
        if others:
            _refuse({name: x is not None and x is not False for name, x in others.items()})
        step, options = self.forward_metadata, self._options(layer)
        if save_kv_cache and k is not None:
            windows = window_write_locs(self.runner_ids, step.window_slots)
            slots = KVWriteLoc.for_batch(forward_batch, window_locs=windows)
            stored = self.kv_layers.layer(layer.layer_id)
            stored.store(layer, slots, k, v, layer.k_scale, layer.v_scale)
        keys, values = self.kv_layers.read(layer.layer_id).kv()
        if keys.dim() != 3:
            _refuse({"a KV cache whose layout is not NHD": True})
        if keys.itemsize == 1:
            options.update(k_descale=layer.k_scale, v_descale=layer.v_scale)
        pool = _WINDOW if self.kv_layers.plays(layer.layer_id, _WINDOW) else _FULL
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        out: Tensor = attention(
            q[:, None] if step.cu_seqlens_q is None else q, self._pages(keys), self._pages(values),
            page_table=step.page_tables[pool], kv_lengths=step.kv_lengths,
            cu_seqlens_q=step.cu_seqlens_q, sinks=sinks, **options,
        )  # fmt: skip
        return out.reshape(len(q), layer.tp_q_head_num * layer.v_head_dim)

    forward_decode = forward_extend

    def _pages(self, slots: Tensor) -> Tensor:
        pages = len(slots) // self.page_size
        return slots[: pages * self.page_size].view(pages, self.page_size, *slots.shape[1:])

    def _options(self, layer: Any) -> Options:
        _refuse({
            "cross attention": layer.is_cross_attention,
            "a bidirectional decoder": layer.attn_type == AttentionType.DECODER_BIDIRECTIONAL,
            "window_anchor_at_start": layer.window_anchor_at_start,
            "xai_temperature_len": layer.xai_temperature_len > 0,
            "out_dtype": layer.out_dtype is not None,
        })  # fmt: skip
        causal = layer.attn_type == AttentionType.DECODER
        options: Options = {"scale": layer.scaling, "causal": causal}
        if layer.sliding_window_size >= 0:  # which does not count the query's own key
            options["window"] = layer.sliding_window_size, layer.sliding_window_size
        if layer.logit_cap > 0:
            options["softcap"] = layer.logit_cap
        if layer.use_irope:
            options["chunk"] = self.chunk
        return options


def _refuse(cases: dict[str, bool]) -> None:
    for what, applies in cases.items():
        if applies:
            raise UnsupportedError(
                f'attention: the SGLang backend "anyattn" does not support {what}. Choose another.'
            )

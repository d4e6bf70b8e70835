"""ANYATTN_MLA: multi-head latent attention, which vLLM's layer splits into two forms.

Short queries have the up-projection absorbed, and attend to the latent cache in place, with
`v_dim`. Long ones attend to up-projected keys and values, which takes a third of the FLOPs.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

from ..._api import attention
from ..._inference import append_kv, merge
from .._flash import Options
from .common import Capabilities, descale, is_float8, typed


class Backend(Capabilities, MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return "ANYATTN_MLA"

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder


class Builder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode = True
    reorder_batch_threshold = 16  # the most queries that are absorbed

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        if envs.VLLM_BATCH_INVARIANT:  # the two forms round differently
            self.reorder_batch_threshold = vllm_config.scheduler_config.max_num_batched_tokens
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)


class Impl(MLACommonImpl):
    supports_pcp = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False
        self.options: Options = {"scale": self.scale}
        if envs.VLLM_BATCH_INVARIANT:
            self.options["batch_invariant"] = True

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def do_kv_cache_update(
        self, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor,
        kv_cache_dtype: str, k_scale: Tensor, skip_scale: bool = False,
    ) -> None:  # fmt: skip
        """A token's latent and its rotated key lie side by side, and are written as k and v."""
        if not kv_cache.numel():
            return
        slots, pages = slot_mapping.flatten(), typed(kv_cache)[:, :, None]
        latents, rotated = pages.split_with_sizes((self.kv_lora_rank, self.qk_rope_head_dim), -1)
        k, scale = kv_c_normed[: len(slots), None], k_scale if is_float8(kv_cache) else None
        if self.qk_rope_head_dim:
            v = k_pe[: len(slots)]
            append_kv(latents, rotated, k, v, slots=slots, k_descale=scale, v_descale=scale)
        else:
            append_kv(latents, None, k, None, slots=slots, k_descale=scale)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any,
        layer: Any,
    ) -> tuple[Tensor, None]:  # fmt: skip
        step, k = attn_metadata, typed(kv_c_and_k_pe_cache)[:, :, None]
        scale = descale(layer, "k")["k_descale"] if is_float8(k) else None
        out = attention(
            torch.cat(q, -1) if isinstance(q, tuple) else q, k, None, v_dim=self.kv_lora_rank,
            cu_seqlens_q=step.query_start_loc[: step.num_decodes + 1], causal=step.causal,
            page_table=step.decode.block_table, kv_lengths=step.decode.seq_lens, k_descale=scale,
            **self.options,
        )  # fmt: skip
        return out, None

    def forward_mha(
        self, q: Tensor, kv_c_normed: Tensor, k_pe: Tensor, kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any, k_scale: Tensor, output: Tensor, output_scale: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Attend to the new tokens, then to the cached ones, in the chunks that vLLM planned."""
        step, out = attn_metadata.prefill, output.view(-1, self.num_heads, self.v_head_dim)
        offsets = step.query_start_loc
        _, lse = attention(
            q, *self._up_projected(kv_c_normed, k_pe), out=out, return_lse=True, causal=True,
            cu_seqlens_q=offsets, cu_seqlens_k=offsets, **self.options,
        )  # fmt: skip
        for chunk in step.chunked_context.chunks if step.chunked_context else ():
            cached = _gathered(kv_c_and_k_pe_cache, step.block_table, chunk).to(q.dtype)
            if is_float8(kv_c_and_k_pe_cache):
                cached *= k_scale
            rank, rows = self.kv_lora_rank, chunk.token_slice
            part, part_lse = attention(
                q[rows], *self._up_projected(cached[:, :rank], cached[:, None, rank:]),
                return_lse=True, cu_seqlens_q=chunk.query_start_loc,
                cu_seqlens_k=chunk.cu_seq_lens, **self.options,
            )  # fmt: skip
            _, lse[:, rows] = merge([out[rows], part], [lse[:, rows], part_lse], out=out[rows])

    def _up_projected(self, latents: Tensor, rotated: Tensor) -> tuple[Tensor, Tensor]:
        sizes = self.qk_nope_head_dim, self.v_head_dim
        both = self.kv_b_proj(latents.contiguous())[0].view(-1, self.num_heads, sum(sizes))
        k, v = both.split_with_sizes(sizes, -1)
        return torch.cat([k, rotated.expand(-1, self.num_heads, -1)], -1), v


def _gathered(cache: Tensor, block_table: Tensor, chunk: Any) -> Tensor:
    """Return a chunk's cached tokens, sequence after sequence."""
    tokens, page_size = chunk.num_context_tokens, cache.shape[1]
    sequence = chunk.token_to_seq[:tokens]
    place = torch.arange(tokens, device=cache.device)
    place += (chunk.starts - chunk.cu_seq_lens[:-1])[sequence]
    pages = block_table[chunk.request_slice][sequence, place // page_size]
    return typed(cache)[pages, place % page_size]

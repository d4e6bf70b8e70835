"""Other libraries' attention, in anyattn's conventions. Each is imported when first called."""

from __future__ import annotations

import functools
import importlib
import os
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from .machines import Thunk
from .workload import DeclinedError, Window

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from .batches import Step

WIDEST_FLASH_HEAD = 256
_LATENT_PAGE = 16
_FLEX_TILE = 128  # its tiles must be given for smaller blocks


class Packing(NamedTuple):
    """How q and k are both cut into sequences."""

    offsets: Any
    longest: int


def offsets_of(lengths: Sequence[int], like: Any) -> Any:
    import torch

    return torch.tensor([*accumulate(lengths, initial=0)], dtype=torch.int32, device=like.device)


@functools.cache
def try_import(name: str) -> Any:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX must share the GPU
    try:
        return importlib.import_module(name)
    except Exception:  # a peer built for another PyTorch fails in many ways
        return None


def _need(condition: object) -> None:
    if not condition:
        raise DeclinedError


def _module(name: str) -> Any:
    _need(try_import(name))
    return try_import(name)


def sdpa(
    backend: str, q: Any, k: Any, v: Any, causal: bool, bias: Any = None, dropout: float = 0.0
) -> Any:
    """It alone takes and returns [batch, heads, tokens, dim]."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    grouped = q.shape[1] != k.shape[1]
    try:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return scaled_dot_product_attention(q, k, v, bias, dropout, causal, enable_gqa=grouped)
    except RuntimeError as error:
        _need(not str(error).startswith(("No available kernel", "No viable backend")))
        raise


def fa2_packed(q: Any, k: Any, v: Any, causal: bool, window: Window, packing: Packing) -> Any:
    """PyTorch's copy of FlashAttention-2."""
    import torch

    (offsets, longest), (left, right) = packing, window or (None, None)
    return torch.ops.aten._flash_attention_forward(
        q, k, v, offsets, offsets, longest, longest, 0.0, causal, False,
        window_size_left=left, window_size_right=right,
    )[0]  # fmt: skip


def _sgl_fa3(q: Any, v: Any) -> Any:
    """Builds leave variants out, and to launch one ends the process. So these alone are tried."""
    import torch

    sizes = (64, 96, 128, 192, 256)
    dims = tuple(next((size for size in sizes if x.shape[-1] <= size), 0) for x in (q, v))
    common = [(64, 64), (128, 128), (256, 256)]
    built = {torch.bfloat16: [*common, (96, 96), (192, 128)], torch.float8_e4m3fn: common}
    _need(dims in built.get(q.dtype, []))
    return _module("sgl_kernel.flash_attn")


def fa3(
    q: Any, k: Any, v: Any, causal: bool,
    window: Window = None, packing: Packing | None = None, sinks: Any = None,
) -> Any:  # fmt: skip
    """FlashAttention-3 as SGLang builds it, with no backward pass."""
    module, options = _sgl_fa3(q, v), {"causal": causal, "window_size": window or (-1, -1)}
    if packing is None:
        return module.flash_attn_with_kvcache(q, k, v, sinks=sinks, **options)
    _need(sinks is None)
    offsets, longest = packing
    return module.flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, **options)


def fa4(
    q: Any, k: Any, v: Any, causal: bool,
    window: Window = None, packing: Packing | None = None, sinks: Any = None,
) -> Any:  # fmt: skip
    _need(q.element_size() == 2 and q.shape[-1] <= WIDEST_FLASH_HEAD)
    module = _module("flash_attn.cute")
    options = {"causal": causal, "window_size": window or (None, None), "learnable_sink": sinks}
    if packing is None:
        return module.flash_attn_func(q, k, v, **options)[0]
    offsets, longest = packing
    return module.flash_attn_varlen_func(
        q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets,
        max_seqlen_q=longest, max_seqlen_k=longest, **options,
    )[0]  # fmt: skip


def compiled_flex() -> Callable[..., Any]:
    import torch
    import torch._functorch.config
    from torch.nn.attention.flex_attention import flex_attention

    torch.compiler.reset()  # past a few recompilations it would run uncompiled
    torch._functorch.config.donated_buffer = False  # the backward pass runs many times
    return torch.compile(flex_attention, dynamic=False)


def flex_blocks(indices: Any, size: int, tokens: int) -> Callable[..., Any]:
    """Return FlexAttention on full lists of square blocks. Its block mask is made here."""
    import torch
    from torch.nn.attention.flex_attention import BlockMask

    lists = indices.transpose(1, 2)
    counts = torch.full_like(lists[..., 0], lists.shape[-1]).contiguous()
    padded = torch.nn.functional.pad(lists, (0, lists.shape[-2] - lists.shape[-1])).contiguous()
    mask = BlockMask.from_kv_blocks(
        0 * counts, padded, counts, padded, size, seq_lengths=(tokens, tokens)
    )
    tiles = {f"BLOCK_{side}": size for side in ("M", "N", "M1", "N1", "M2", "N2")}
    flex = functools.partial(
        compiled_flex(), block_mask=mask, kernel_options=tiles if size < _FLEX_TILE else None
    )
    return lambda *inputs: flex(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)


def flash_mla_sparse(indices: Any, latent: int | None, q: Any, cache: Any) -> Any:
    """Its prefill kernel, which takes one sequence of DeepSeek's sizes."""
    _need((len(q), q.shape[-1], latent) == (1, 576, 512))
    prefill = _module("sgl_kernel.flash_mla").flash_mla_sparse_fwd
    return prefill(q[0], cache[0], indices[0], q.shape[-1] ** -0.5, latent)[0][None]


# Those below take a serving step. They make their schedule, and return the call that is timed.


def _fa3_scheduled(
    module: Any, step: Step, q: Any, k: Any, v: Any, table: Any, **own: Any
) -> Thunk:
    longest, page = max(step.batch.q_lengths), k.shape[1]
    window = step.batch.window or (-1, -1)
    shared = {"cu_seqlens_q": step.offsets, "causal": True, "window_size": window}
    schedule = module.get_scheduler_metadata(
        len(table), longest, table.shape[1] * page, q.shape[1], k.shape[2], q.shape[2],
        step.lengths, qkv_dtype=q.dtype, headdim_v=v.shape[3], page_size=page, **shared,
    )  # fmt: skip
    return functools.partial(
        module.flash_attn_with_kvcache, q, k, v, cache_seqlens=step.lengths, page_table=table,
        max_seqlen_q=longest, scheduler_metadata=schedule, **shared, **own,
    )  # fmt: skip


def fa3_paged(step: Step) -> Thunk:
    q = step.q.to(step.k.dtype)  # a float8 cache needs a float8 q
    return _fa3_scheduled(_sgl_fa3(q, step.v), step, q, step.k, step.v, step.table)


def _latent_parts(step: Step) -> tuple[Any, Any]:
    """Return q's latent and rotary parts. The peers' kernels have DeepSeek's sizes alone."""
    import torch

    _need((step.batch.dim, step.batch.latent, step.batch.page_size) == (576, 512, 64))
    _need(step.q.dtype == step.k.dtype == torch.bfloat16)
    return step.q[..., :512].contiguous(), step.q[..., 512:].contiguous()


def fa3_latent(step: Step) -> Thunk:
    """It gets the same memory as smaller pages: its kernel for whole ones may not be built."""
    latent, rotary = _latent_parts(step)
    parts = step.batch.page_size // _LATENT_PAGE
    table = (step.table[..., None] * parts + step.table.new_tensor(range(parts))).flatten(1)
    cache = step.k.view(-1, _LATENT_PAGE, *step.k.shape[2:])
    return _fa3_scheduled(
        _module("sgl_kernel.flash_attn"), step, rotary, cache[..., 512:], cache[..., :512], table,
        qv=latent, softmax_scale=step.batch.dim**-0.5,
    )  # fmt: skip


def flash_mla(step: Step) -> Thunk:
    _latent_parts(step)
    module, q = _module("sgl_kernel.flash_mla"), step.unpacked_q
    schedule, _ = module.get_mla_metadata()  # which the first call fills
    arguments = q, step.k, step.table, step.lengths, step.batch.latent, schedule
    return lambda: module.flash_mla_with_kvcache(*arguments, causal=True)[0].flatten(0, 1)


@functools.cache
def _flashinfer_workspace(device: Any) -> Any:
    import torch

    return torch.zeros(512 << 20, dtype=torch.uint8, device=device)


def _flashinfer_pages(step: Step) -> tuple[Any, Any, Any]:
    """Return the page table as offsets, a list of pages, and the last pages' lengths."""
    last = (step.lengths - 1) % step.batch.page_size + 1
    return offsets_of(step.batch.page_counts, step.q), step.pages, last


def flashinfer_paged(step: Step) -> Thunk:
    """Its tensor-core decoder for one query a sequence, and otherwise its prefill kernel."""
    module, batch = _module("flashinfer"), step.batch
    workspace = _flashinfer_workspace(step.q.device)
    shape = *_flashinfer_pages(step), batch.heads, batch.kv_heads, batch.dim, batch.page_size
    left = batch.window[0] if batch.window else -1
    options = {"window_left": left, "q_data_type": step.q.dtype, "kv_data_type": step.k.dtype}
    if max(batch.q_lengths) == 1:
        wrapper = module.BatchDecodeWithPagedKVCacheWrapper(
            workspace, "NHD", use_tensor_cores=True, backend="fa2"
        )
        wrapper.plan(*shape, **options)
    else:
        backend = "fa2" if batch.float8 else "fa3"
        wrapper = module.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend=backend)
        wrapper.plan(step.offsets, *shape, head_dim_vo=batch.dim, causal=True, **options)
    return functools.partial(wrapper.run, step.q, (step.k, step.v))


def flashinfer_latent(step: Step) -> Thunk:
    (latent, rotary), module = _latent_parts(step), _module("flashinfer")
    offsets, pages, _ = _flashinfer_pages(step)
    workspace, cache = _flashinfer_workspace(step.q.device), step.k[:, :, 0]
    wrapper = module.mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
    wrapper.plan(
        qo_indptr=step.offsets, kv_indptr=offsets, kv_indices=pages, kv_len_arr=step.lengths,
        num_heads=step.batch.heads, head_dim_ckv=512, head_dim_kpe=64,
        page_size=step.batch.page_size, causal=True, sm_scale=step.batch.dim**-0.5,
        q_data_type=latent.dtype, kv_data_type=cache.dtype,
    )  # fmt: skip
    return functools.partial(
        wrapper.run, q_nope=latent, q_pe=rotary,
        ckv_cache=cache[..., :512], kpe_cache=cache[..., 512:],
    )  # fmt: skip

"""Who is timed. Each binds a case's inputs into a call that returns out, or the gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .._api import attention, attention_backward, triangle_attention
from . import libraries
from .libraries import WIDEST_FLASH_HEAD, Packing, offsets_of, try_import
from .machines import Machine, OffStream, Thunk
from .scores import Options
from .workload import OURS, Passes

if TYPE_CHECKING:
    from .dense import Case

Binder = Callable[..., Thunk]  # takes a case and its inputs
# Each one's name in PyTorch, and the scores that it is raced on.
_PYTORCH_BACKENDS = {
    "cuDNN": ("CUDNN_ATTENTION", (None, "bias", "dropout")),
    "FA2": ("FLASH_ATTENTION", (None, "dropout")),
    "Efficient": ("EFFICIENT_ATTENTION", ("bias gradient",)),
    "Math": ("MATH", ("bias gradient",)),
}


def _ours(scores: Options, case: Case, q: Any, k: Any, v: Any, dout: Any = None) -> Thunk:
    options = case.options | scores
    if case.packed:
        offsets = offsets_of(case.packed, q)
        options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
        return lambda: attention(q[0], k[0], v[0], **options)[None]
    if case.page_size:
        (k, v), paging = in_pages(case.page_size, k, v)
        options |= paging
    if dout is None:
        return functools.partial(attention, q, k, v, **options)
    if hasattr(q, "requires_grad"):
        return through_autograd(
            case.passes,
            functools.partial(attention, **options),
            q,
            k,
            v,
            dout,
            also=_learned(case, scores),
        )
    return lambda: attention_backward(
        dout, q, k, v, *attention(q, k, v, return_lse=True, **options), **options
    )[:3]


def _ours_widened(case: Case, q: Any, k: Any, v: Any) -> Thunk:
    return _ours({}, case, q, k.to(q.dtype), v.to(q.dtype))


def in_pages(size: int, *arrays: Any) -> tuple[list[Any], Options]:
    """Return k and any v as a paged cache, and its options. The pages lie in random order."""
    import torch

    batch, length = arrays[0].shape[:2]
    order = torch.randperm(batch * length // size, device=arrays[0].device)
    caches = [
        x.view(torch.uint8).reshape(len(order), size, x.shape[2], -1)[order].view(x.dtype)
        for x in arrays
    ]
    table = order.argsort().int().reshape(batch, -1)
    return caches, {"page_table": table, "kv_lengths": table.new_full((batch,), length)}


def through_autograd(
    passes: Passes, forward: Callable[..., Any], *inputs: Any, also: Sequence[Any] = ()
) -> Thunk:
    """The last input is dout, or None. `also` has the other arrays that get a gradient."""
    import torch

    *given, dout = inputs
    if dout is None:
        return functools.partial(forward, *given)
    leaves = [x.detach().requires_grad_() for x in given]
    wanted = [*leaves, *also]
    if passes == "both":
        return lambda: torch.autograd.grad(forward(*leaves), wanted, dout)
    return functools.partial(torch.autograd.grad, forward(*leaves), wanted, dout, retain_graph=True)


def _learned(case: Case, scores: Options) -> list[Any]:
    return [scores["bias"]] if case.has_dbias else []


def _heads_first(forward: Callable[..., Any], scores: Options, case: Case, *inputs: Any) -> Thunk:
    """For a peer that takes [batch, heads, tokens, dim]."""
    q, k, v, *dout = (x.transpose(1, 2) for x in inputs)
    if not dout:
        return lambda: forward(q, k, v).transpose(1, 2)
    call = through_autograd(case.passes, forward, q, k, v, *dout, also=_learned(case, scores))
    return lambda: [x.transpose(1, 2) if i < 3 else x for i, x in enumerate(call())]


def _pytorch(backend: str, scores: Options, case: Case, *inputs: Any) -> Thunk:
    forward = functools.partial(
        libraries.sdpa,
        backend,
        causal=case.causal,
        bias=scores.get("bias"),
        dropout=scores.get("dropout", 0.0),
    )
    return _heads_first(forward, scores, case, *inputs)


def _flex(scores: Options, case: Case, *inputs: Any) -> Thunk:
    """Its block mask is made here, and so is not timed."""
    import torch
    from torch.nn.attention.flex_attention import create_block_mask

    def change(x: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        if "softcap" in scores:
            return scores["softcap"] * torch.tanh(x / scores["softcap"])
        if "bias" in scores:
            return x + scores["bias"][b, h, i, j]
        return x - scores["alibi_slopes"][h] * (i - j).abs()

    def keeps(b: Any, h: Any, i: Any, j: Any) -> Any:
        return (
            scores["mask"][i, j]
            if "mask" in scores
            else (scores["key_range"][0][i] <= j) & (j <= i)
        )

    options: Options = {"score_mod": change}
    if case.scores in ("documents", "blocks"):
        options = {
            "block_mask": create_block_mask(
                keeps, None, None, case.length, case.length, inputs[0].device
            )
        }
    return _heads_first(
        functools.partial(libraries.compiled_flex(), **options), scores, case, *inputs
    )


def _triangle(function: Callable[..., Any], scores: Options, case: Case, *inputs: Any) -> Thunk:
    def forward(*given: Any) -> Any:
        return function(*(x[None] for x in (*given, scores["bias"], scores["mask"]))).squeeze(0)

    return _heads_first(forward, scores, case, *inputs)


def _flash_attention_3(module: Any, case: Case, q: Any, k: Any, v: Any, dout: Any = None) -> Thunk:
    if not case.packed:
        splits = {"num_splits": 0} if case.queries else {}  # 0 lets it choose
        forward = functools.partial(module.flash_attn_func, causal=case.causal, **splits)
        return through_autograd(case.passes, forward, q, k, v, dout)
    packing = [offsets_of(case.packed, q)] * 2 + [max(case.packed)] * 2
    return lambda: module.flash_attn_varlen_func(q[0], k[0], v[0], *packing, causal=case.causal)[
        None
    ]


def _flash_attention_3_in_jax(module: Any, case: Case, *inputs: Any) -> Thunk:
    import jax

    *given, dout = (jax.numpy.from_dlpack(x) for x in inputs)
    _, pull = jax.vjp(functools.partial(module.flash_mha, is_causal=case.causal), *given)
    apply = jax.jit(lambda function, argument: function(argument))
    return OffStream(functools.partial(apply, pull, dout), jax.block_until_ready)


def _flash(
    function: Callable[..., Any], case: Case, q: Any, k: Any, v: Any, dout: Any = None
) -> Thunk:
    forward = functools.partial(function, causal=case.causal)
    if not case.packed:
        return through_autograd(case.passes, forward, q, k, v, dout)
    packing = Packing(offsets_of(case.packed, q), max(case.packed))
    return lambda: forward(q[0], k[0], v[0], packing=packing)[None]


def peers(case: Case, machine: Machine, scores: Options) -> dict[str, Binder]:
    if machine.torch is None:
        return {}
    if machine.device == "cpu":
        return {"PyTorch": functools.partial(_pytorch, "FLASH_ATTENTION", scores)}
    if case.dtype == "float32" or case.dim > WIDEST_FLASH_HEAD:
        return {"Efficient": functools.partial(_pytorch, "EFFICIENT_ATTENTION", scores)}
    found: dict[str, Binder] = {
        name: functools.partial(_pytorch, backend, scores)
        for name, (backend, takes) in _PYTORCH_BACKENDS.items()
        if case.scores in takes and not case.packed and not case.float8
    }
    if case.scores is not None:
        return found | ({} if "dropout" in scores else {"Flex": functools.partial(_flex, scores)})
    forward_only = case.passes == "forward" and try_import("fa3_fwd_interface")
    if module := try_import("flash_attn_interface") or forward_only:
        found["FA3"] = functools.partial(_flash_attention_3, module)
    elif case.passes == "backward" and case.dim == 128 and try_import("flash_attn3_jax"):
        found["FA3"] = functools.partial(_flash_attention_3_in_jax, try_import("flash_attn3_jax"))
    elif case.passes == "forward":
        found["FA3"] = functools.partial(_flash, libraries.fa3)
    return found | {"FA4": functools.partial(_flash, libraries.fa4)}


def contenders(case: Case, machine: Machine, scores: Options) -> dict[str, tuple[Binder, Case]]:
    """Return each contender, and the case that it computes. Some race our own plain call."""
    if case.triangle:
        functions: dict[str, Callable[..., Any]] = {OURS: triangle_attention}
        if module := try_import("cuequivariance_ops_torch"):
            functions["cuEquivariance"] = module.triangle_attention
        return {n: (functools.partial(_triangle, f, scores), case) for n, f in functions.items()}
    bind = functools.partial(_ours, scores)
    ours: dict[str, tuple[Binder, Case]] = {OURS: (bind, case)}
    if case.window:
        return ours | {"anyattn causal": (bind, replace(case, window=None))}
    if case.float8 == "cache":
        return ours | {"anyattn bfloat16": (_ours_widened, case)}
    if case.page_size:
        together = replace(case, page_size=None)
        ours["anyattn contiguous"] = bind, together
        if case.queries:
            lengths = machine.torch.full((case.batch,), case.length, device=machine.device)
            ours["with kv_lengths"] = functools.partial(_ours, {"kv_lengths": lengths}), together
        return ours
    if case.latent:
        return ours
    if case.deterministic:
        return ours | {"anyattn default": (bind, replace(case, deterministic=False))}
    return ours | {name: (peer, case) for name, peer in peers(case, machine, scores).items()}

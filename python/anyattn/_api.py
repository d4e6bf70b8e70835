"""The public functions."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, overload

from . import _frameworks, _options, _values
from ._core import Plan
from ._frameworks.base import TANGENTS, Call, Framework, every_gradient
from ._options import Options, Precision

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")
_SWAPPED = (
    "(triangle_attention takes q, k and v as [B, N, H, S, D], and passes on [B, N, S, H, D].)"
)


class Gradients(NamedTuple):
    """Each has its input's shape and type, or is None if the call has no such input."""

    q: Any
    k: Any
    v: Any
    bias: Any = None
    sinks: Any = None


@overload
def attention(
    q: Array, k: Array, v: Array | None, *, return_lse: Literal[False] = False,
    out: Array | None = None, out_dtype: Any = None, return_max: Literal[False] = False,
    **options: Unpack[Options],
) -> Array: ...  # fmt: skip
@overload
def attention(
    q: Array, k: Array, v: Array | None, *, return_lse: Literal[True],
    out: Array | None = None, out_dtype: Any = None, return_max: Literal[False] = False,
    **options: Unpack[Options],
) -> tuple[Array, Array]: ...  # fmt: skip
@overload
def attention(
    q: Array, k: Array, v: Array | None, *, return_lse: bool,
    out: Array | None = None, out_dtype: Any = None, return_max: Literal[False] = False,
    **options: Unpack[Options],
) -> Array | tuple[Array, Array]: ...  # fmt: skip
@overload
def attention(
    q: Array, k: Array, v: Array | None, *, return_lse: bool = False,
    out: Array | None = None, out_dtype: Any = None, return_max: bool, **options: Unpack[Options],
) -> Any: ...  # fmt: skip
@_options.shows_options
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    return_lse: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    return_max: bool = False,
    **options: Unpack[Options],
) -> Any:
    """Compute softmax(scale * q k^T) v exactly, in memory linear in the tokens.

    The arrays come from one framework and lie on one device, with any strides. Query head h reads
    key head h // (H / Hk), which is GQA. A query that sees no key gives out = 0 and lse = -inf.
    PyTorch and JAX can differentiate both results.

    Args:
        q: `[*batch, Sq, H, D]`, of float16, bfloat16, float32, float64 or float8 e4m3.
        k: `[*batch, Sk, Hk, D]`, of q's type, or float8 under a 16-bit q. A batch axis of size 1
            broadcasts.
        v: `[*batch, Sk, Hk, Dv]`, likewise. None with `v_dim`.
        return_lse: Also return each row's log-sum-exp, `[*batch, H, Sq]`, in float32 (float64 for
            float64 inputs).
        out: An array to write the result into. Not for JAX, nor under autodiff.
        out_dtype: float32, to keep the result from being rounded to q's type.
        return_max: Also return each row's largest score, after the softcap, the bias and the
            masks, and without the sink. It is like lse, comes last, and has no gradient.
        scale: Any finite number; `D ** -0.5` by default.
        causal: A query at position p sees the keys j <= p.
        q_offset: Query i is at position p = i + q_offset. An integer, or integers `[*batch]`. The
            default, `Sk - Sq`, lines the last query up with the last key; 0 gives PyTorch's
            `is_causal`.
        window: A sliding window, `(left, right)`: a query sees the keys p - left <= j <= p + right.
            `None` on a side is no limit.
        q_lengths, kv_lengths: Integers `[*batch]`: where each sequence's queries and keys end.
            They replace Sq and Sk above. What lies past them has no effect, and may be NaN.
        kv_starts: Integers `[*batch]`: the keys before it are padding.
        cu_seqlens_q, cu_seqlens_k: n + 1 offsets: that side is packed (varlen),
            `[total, heads, dim]`. `*batch` is then `[n]` elsewhere, and a packed q's lse is
            `[H, total]`.
        max_seqlen_q, max_seqlen_k: Hints. Any value gives the right result, and a true
            `max_seqlen_q` can shorten a call on a KV cache.
        deterministic: Promises gradients that are bit-identical from run to run.
        chunk: A query sees the keys in the same chunk as p, counting from `kv_starts`.
        key_range: `(start, end)`, integers that broadcast to `[*batch, Sq]`: a query sees the keys
            start <= j < end. With a packed q they are `[total]`, and count within each sequence.
        mask: Booleans that broadcast to `[*batch, H, Sq, Sk]`. True keeps.
        bias: Floats that broadcast likewise, added to the scores. At or below -2^29 it is -inf.
        softcap: A score x becomes c * tanh(x / c), before the bias.
        alibi_slopes: `[H]` or `[*batch, H]`: adds -slope * abs(p - j).
        sinks: `[H]`: one more logit for each query, whose value is zero. It is counted in lse.
        dropout: The share of the weights to drop.
        seed: Dropout's: an integer, a JAX key, or two 32-bit words on the device. Only PyTorch may
            leave it out, and draws from its generator.
        dropout_offset: `(batch, head, query, key)`: where this shard lies in the whole problem.
        precision: How a GPU multiplies float32: "float32", or "tf32", which is faster and as
            accurate as float16. By default the framework's switch for matrix products decides.
        page_table: Integers `[*batch, pages_per_sequence]`. k and v are then a paged KV cache,
            `[pages, page_size, Hk, D]`. It needs `kv_lengths`, and has no backward pass.
        num_splits: The KV splits into which a GPU's split-KV kernel cuts each sequence's keys.
            Given, it also makes a sequence's result batch-invariant.
        q_descale, k_descale, v_descale: A float8 element stands for itself times this: a number, or
            floats that broadcast to `[*batch, Hk]`. float8 has no backward pass, and a float8 q
            gives bfloat16.
        batch_invariant: A row's out and lse have the same bits whatever else is in the call: other
            sequences and queries, packing, left padding, pages, and other heads. It excludes
            `num_splits` and dropout, and does nothing to the backward pass.
        draft_mask: Booleans that broadcast to `[*batch, Sq, m]`, or with a packed q to
            `[total, m]`: which of its sequence's last m keys each query sees, as in a tree of draft
            tokens. It has no backward pass.
        v_dim: With `v=None`: v is `k[..., :v_dim]`, as in MLA. Its gradient is added into k's. A
            float8 v takes `k_descale`.
        indices: Integers `[*batch, ceil(Sq / bq), Hi, n]`, where Hi is 1, Hk or H: the blocks of
            keys that each block of queries sees. Entry e names the keys from e * bk up to
            (e + 1) * bk. One that is negative or past the keys is empty, and no other may repeat in
            a list. With a packed q the shape is `[total, Hi, n]`.
        block_size: `(bq, bk)`, the tokens in a block of queries and of keys. With a packed q, bq
            is 1.
        sm_margin: A GPU's multiprocessors to leave free for other streams' kernels, such as
            NCCL's. Default: `ANYATTN_SM_MARGIN`, else 0.

    Returns:
        out, `[*batch, Sq, H, Dv]`, with its axes in q's order in memory; or a tuple of out, any lse
        and any max.

    Raises:
        ValueError, TypeError: An argument is wrong. Nothing has been launched.
        UnsupportedError: The call is valid, but this build has no kernel for it.
    """
    framework, call = _describe_forward(q, k, v, return_lse, return_max, out, out_dtype, options)
    results = framework.run(call)
    return _in_order(results, call)


@_options.shows_options
def attention_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    *,
    dlse: Any = None,
    **options: Unpack[Options],
) -> Gradients:
    """Compute the gradients of `out, lse = attention(q, k, v, return_lse=True, **options)`.

    `dout` and `dlse` are the gradients that arrive at out and lse. If out and lse cover more keys
    than k, as when they were merged from shards, the result is k's part of the gradients. Dropout
    needs the forward call's seed. With `v_dim`, v's gradient is part of k's.
    """
    arrays = {"q": q, "k": k, "v": v, "dout": dout, "out": out, "lse": lse}
    if dlse is not None:
        arrays["dlse"] = dlse
    framework, settings = _describe(arrays, options)
    results = framework.run(Call(arrays, settings, every_gradient(arrays)))
    return Gradients(*(results.get(f"d{name}") for name in Gradients._fields))


@_options.shows_options
def attention_jvp(
    q: Any,
    k: Any,
    v: Any,
    *,
    tangents: Sequence[Any],
    return_lse: bool = False,
    out_dtype: Any = None,
    **options: Unpack[Options],
) -> tuple[Any, Any]:
    """Compute `attention(q, k, v, **options)` and its tangent: forward mode, in linear memory.

    `tangents` is `(tq, tk, tv)`, each with its input's shape and type, or None for zeros. With
    `v_dim`, tv is None. Dropout needs a seed. `page_table`, `draft_mask`, `indices` and float8 are
    refused.

    Returns:
        `(out, tout)`, or with `return_lse` `((out, lse), (tout, tlse))`.
    """
    if not isinstance(tangents, (tuple, list)) or len(tangents) != len(TANGENTS):
        raise TypeError("attention: tangents must be (tq, tk, tv), each an array or None.")
    return_lse = _values.flag("return_lse", return_lse)
    framework, call = _describe_forward(q, k, v, True, False, None, out_dtype, options)
    if call.drops and options.get("seed") is None:
        raise ValueError("attention: dropout needs a seed here, which out and its tangent share.")
    given = {n: x for n, x in zip(TANGENTS, tangents, strict=True) if x is not None}
    arrays = call.arrays | (given or {"tq": q * 0})
    _frameworks.require_same(framework, arrays)
    primal = framework.run(call)
    tangent = framework.run(Call(arrays | primal, call.settings, ("tout", "tlse")))
    if not return_lse:
        return primal["out"], tangent["tout"]
    return (primal["out"], primal["lse"]), (tangent["tout"], tangent["tlse"])


@overload
def triangle_attention(
    q: Array, k: Array, v: Array, bias: Array | None, mask: Array | None = None,
    scale: float | None = None, *, return_lse: Literal[False] = False,
    deterministic: bool = False, precision: Precision | None = None,
    return_max: Literal[False] = False,
) -> Array: ...  # fmt: skip
@overload
def triangle_attention(
    q: Array, k: Array, v: Array, bias: Array | None, mask: Array | None = None,
    scale: float | None = None, *, return_lse: Literal[True],
    deterministic: bool = False, precision: Precision | None = None,
    return_max: Literal[False] = False,
) -> tuple[Array, Array]: ...  # fmt: skip
@overload
def triangle_attention(
    q: Array, k: Array, v: Array, bias: Array | None, mask: Array | None = None,
    scale: float | None = None, *, return_lse: bool,
    deterministic: bool = False, precision: Precision | None = None,
    return_max: Literal[False] = False,
) -> Array | tuple[Array, Array]: ...  # fmt: skip
@overload
def triangle_attention(
    q: Array, k: Array, v: Array, bias: Array | None, mask: Array | None = None,
    scale: float | None = None, *, return_lse: bool = False,
    deterministic: bool = False, precision: Precision | None = None, return_max: bool,
) -> Any: ...  # fmt: skip
def triangle_attention(
    q: Any,
    k: Any,
    v: Any,
    bias: Any,
    mask: Any = None,
    scale: float | None = None,
    *,
    return_lse: bool = False,
    deterministic: bool = False,
    precision: Precision | None = None,
    return_max: bool = False,
) -> Any:
    """Compute AlphaFold's triangle attention: N rows of attention that share one bias.

    It is `attention` with the heads before the tokens, as cuEquivariance has them. A row whose keys
    are all masked gives out = 0 and lse = -inf. PyTorch and JAX can differentiate it.

    Args:
        q: `[B, N, H, Sq, D]`, with any strides. There may be more or fewer axes before H.
        k, v: `[B, N, H, Sk, D]`.
        bias: `[B, 1, H, Sq, Sk]`, of any float type and layout.
        mask: Booleans `[B, N, 1, 1, Sk]`. True keeps.
        scale: Multiplies q k^T but not the bias; `D ** -0.5` by default.
        return_lse: Also return each row's log-sum-exp, `[B, N, H, Sq]`.
        deterministic: Promises gradients that are bit-identical from run to run.
        precision, return_max: As in `attention`.

    Returns:
        out, `[B, N, H, Sq, D]`, with its axes in q's order in memory; or a tuple of out, any lse
        and any max.
    """
    options = {"bias": bias, "mask": mask, "scale": scale}
    options.update({"deterministic": deterministic, "precision": precision})
    framework, call = _describe_forward(q, k, v, return_lse, return_max, None, None, options)
    _check_triangle(call)
    try:
        results = framework.run_heads_first(call)
    except ValueError as error:
        raise _in_triangle_layout(error) from None
    return _in_order(results, call)


def _check_triangle(call: Call) -> None:
    q = call.arrays["q"]
    for name, array in call.arrays.items():
        # With fewer axes, a pair mask [B, N, S] would broadcast as [H, Sq, Sk].
        if array.ndim != q.ndim or q.ndim < 3:
            raise ValueError(
                f"attention: {name} has shape {tuple(array.shape)}, and q {tuple(q.shape)}. "
                "triangle_attention takes q, k and v as [B, N, H, S, D], the bias as "
                "[B, 1, H, Sq, Sk] and the mask as [B, N, 1, 1, Sk], all with as many axes."
            )


def _in_triangle_layout(error: ValueError) -> ValueError:
    fault = str(error).partition(" If your layout is")[0]
    return ValueError(f"{fault} {_SWAPPED}")


@_options.shows_options
def explain(
    q: Any,
    k: Any,
    v: Any,
    *bias_mask_scale: Any,
    target: str | None = None,
    backward: bool = False,
    triangle: bool = False,
    return_lse: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    return_max: bool = False,
    **options: Unpack[Options],
) -> Plan:
    """Return what `attention` would run for these arguments, and launch nothing.

    The plan prints well, and has `kernel`, `target`, `tile`, `shared_bytes`, `workspace_bytes`,
    `launches` and `copies`, the inputs that would be copied first. `target`, such as "sm90" or
    "avx2", plans for hardware that need not be present, from arrays on any device. `backward`
    plans the call's backward pass instead.

    `explain(q, k, v, bias, mask)`, with a fourth positional argument, explains that call of
    `triangle_attention`, whose heads come before its tokens. So does `triangle=True`.
    """
    if target is not None and not isinstance(target, str):
        raise TypeError(f'attention: target is {target!r}; it must be a name such as "sm90".')
    backward = _values.flag("backward", backward)
    if not (_values.flag("triangle", triangle) or bias_mask_scale):
        framework, call = _describe_forward(
            q, k, v, return_lse, return_max, out, out_dtype, options
        )
        return framework.explain(call, target or "", backward)

    named = {name: x for name, x in (("out", out), ("out_dtype", out_dtype)) if x is not None}
    try:
        signature = inspect.signature(triangle_attention)
        given = signature.bind_partial(q, k, v, *bias_mask_scale, **named, **options).arguments
    except TypeError as error:
        raise TypeError(f"attention: explaining triangle_attention: {error}.") from None
    given = {name: x for name, x in given.items() if name in _options.KINDS}
    framework, call = _describe_forward(q, k, v, return_lse, return_max, None, None, given)
    _check_triangle(call)
    try:
        return framework.explain_heads_first(call, target or "", backward)
    except ValueError as error:
        raise _in_triangle_layout(error) from None


def _describe_forward(
    q: Any, k: Any, v: Any, return_lse: bool, return_max: bool, out: Any, out_dtype: Any,
    options: Mapping[str, Any],
) -> tuple[Framework, Call]:  # fmt: skip
    arrays = {"q": q, "k": k, "v": v}
    if out is not None:
        arrays["out"] = out
    framework, settings = _describe(arrays, options)
    results: tuple[str, ...] = (
        ("out", "lse") if _values.flag("return_lse", return_lse) else ("out",)
    )
    if return_max is not False and _values.flag("return_max", return_max):
        results += ("max",)
    dtype = None if out_dtype is None else framework.dtype_name(out_dtype, q)
    return framework, Call(arrays, settings, results, dtype)


def _in_order(results: dict[str, Any], call: Call) -> Any:
    return results["out"] if len(call.results) == 1 else tuple([results[x] for x in call.results])


def _describe(
    arrays: dict[str, Any], options: Mapping[str, Any]
) -> tuple[Framework, dict[str, Any]]:
    """Add the options that are arrays to `arrays`, and return the others."""
    q = arrays["q"]
    framework = _frameworks.of("q", q)
    settings, extra = _options.split(options)
    if arrays["v"] is None:
        if "v_dim" not in settings:
            raise TypeError(
                "attention: v is None; it must be an array. If v is the start of k, as in MLA, "
                "give its head size as v_dim."
            )
        del arrays["v"]
    for name, value in extra.items():
        arrays[name] = value if hasattr(value, "shape") else framework.constant(name, value, q)
    _frameworks.require_same(framework, arrays)
    return framework, settings

"""The public functions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from . import _frameworks, _options
from ._core import Plan
from ._frameworks.base import Call, Framework
from ._options import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack

Array = TypeVar("Array")


@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[False] = False,
    out: Array | None = None, out_dtype: Any = None, **options: Unpack[Options],
) -> Array: ...  # fmt: skip
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[True],
    out: Array | None = None, out_dtype: Any = None, **options: Unpack[Options],
) -> tuple[Array, Array]: ...  # fmt: skip
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool,
    out: Array | None = None, out_dtype: Any = None, **options: Unpack[Options],
) -> Array | tuple[Array, Array]: ...  # fmt: skip
@_options.shows_options
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    return_lse: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    **options: Unpack[Options],
) -> Any:
    """Compute softmax(scale * q k^T) v exactly, in memory linear in the tokens.

    The arrays come from one framework and lie on one device, with any strides. Query head h reads
    key head h // (H / Hk). A query that sees no key gives out = 0 and lse = -inf.

    Args:
        q: `[*batch, Sq, H, D]`, of float16, bfloat16, float32 or float64.
        k: `[*batch, Sk, Hk, D]`. A batch axis of size 1 broadcasts.
        v: `[*batch, Sk, Hk, Dv]`, likewise.
        return_lse: Also return each row's log-sum-exp, `[*batch, H, Sq]`, in float32 (float64 for
            float64 inputs).
        out: An array to write the result into. Not for JAX.
        out_dtype: float32, to keep the result from being rounded to q's type.
        scale: Any finite number; `D ** -0.5` by default.
        causal: A query at position p sees the keys j <= p.
        q_offset: Query i is at position p = i + q_offset. An integer, or integers `[*batch]`. The
            default, `Sk - Sq`, lines the last query up with the last key; 0 gives PyTorch's
            `is_causal`.
        window: `(left, right)`: a query sees the keys p - left <= j <= p + right. `None` on a side
            is no limit.

    Returns:
        out, `[*batch, Sq, H, Dv]`, with its axes in q's order in memory; or `(out, lse)`.

    Raises:
        ValueError, TypeError: An argument is wrong. Nothing has been launched.
        UnsupportedError: The call is valid, but this build has no kernel for it.
    """
    framework, call = _describe(q, k, v, return_lse, out, out_dtype, options)
    result = framework.forward(call)
    return result if call.return_lse else result[0]


@_options.shows_options
def explain(
    q: Any,
    k: Any,
    v: Any,
    *,
    target: str | None = None,
    return_lse: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    **options: Unpack[Options],
) -> Plan:
    """Return what `attention` would run for these arguments, and launch nothing.

    The plan prints well, and has `kernel`, `target`, `tile`, `shared_bytes`, `workspace_bytes`,
    `launches` and `copies`, the inputs that would be copied first. `target`, such as "sm90" or
    "avx2", plans for hardware that need not be present, from arrays on any device.
    """
    if target is not None and not isinstance(target, str):
        raise TypeError(f'attention: target is {target!r}; it must be a name such as "sm90".')
    framework, call = _describe(q, k, v, return_lse, out, out_dtype, options)
    return framework.explain(call, target or "")


def _describe(
    q: Any, k: Any, v: Any, return_lse: bool, out: Any, out_dtype: Any, options: Mapping[str, Any]
) -> tuple[Framework, Call]:
    framework = _frameworks.of("q", q)
    settings, extra = _options.split(options)
    arrays = {"q": q, "k": k, "v": v}
    for name, value in extra.items():
        is_list = isinstance(value, (list, tuple))
        arrays[name] = framework.integers(name, value, q) if is_list else value
    if out is not None:
        arrays["out"] = out
    _frameworks.require_same(framework, arrays)
    dtype = None if out_dtype is None else framework.dtype_name(out_dtype, q)
    return framework, Call(arrays, settings, _options.flag("return_lse", return_lse), dtype)

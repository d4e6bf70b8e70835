"""The options' Python types. Their values are checked in the C++ core, for every caller."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypedDict, TypeVar

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])
Integers = int | Sequence[Any] | Any  # the last is an array


class Options(TypedDict, total=False):
    scale: float | None
    causal: bool
    q_offset: Integers | None
    window: tuple[int | None, int | None] | None
    q_lengths: Integers | None
    kv_lengths: Integers | None
    kv_starts: Integers | None
    cu_seqlens_q: Integers | None
    cu_seqlens_k: Integers | None
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    deterministic: bool


PER_SEQUENCE = ("q_offset", "q_lengths", "kv_lengths", "kv_starts")  # broadcast to [*batch]
OFFSETS = ("cu_seqlens_q", "cu_seqlens_k")
_FLAGS = ("causal", "deterministic")
_HINTS = ("max_seqlen_q", "max_seqlen_k")
_DEFAULTS = dict.fromkeys(Options.__annotations__) | dict.fromkeys(_FLAGS, False)
_FOREIGN_NAMES = {
    "is_causal": "causal=True, q_offset=0",
    "softmax_scale": "scale",
    "sm_scale": "scale",
    "window_size": "window",
    "local_window_size": "window",
    "query_seq_lengths": "q_lengths",
    "key_value_seq_lengths": "kv_lengths",
    "seqused_q": "q_lengths",
    "seqused_k": "kv_lengths",
    "cache_seqlens": "kv_lengths",
    "cache_leftpad": "kv_starts",
}


def shows_options(function: Function) -> Function:
    """Spell `**options` out in the signature that `help` and notebooks show."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    for name, default in _DEFAULTS.items():
        named.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
    function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
    return function


def split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options that were set: the plain numbers, and those that are to be arrays."""
    settings: dict[str, Any] = {}
    arrays: dict[str, Any] = {}
    for name, value in options.items():
        if name not in _DEFAULTS:
            _refuse_name(name)
        if value is None:
            continue
        if name in _FLAGS:
            settings[name] = flag(name, value)
        elif name == "scale":
            settings[name] = _number(name, value)
        elif name == "window":
            settings |= _window(value)
        elif name in _HINTS:
            if not is_array(value):  # reading one would wait for the device
                settings[name] = _integer(name, value)
        elif isinstance(value, (list, tuple)) or is_array(value):
            arrays[name] = value
        else:
            (settings if name == "q_offset" else arrays)[name] = _integer(name, value)
    return settings, arrays


def flag(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)) and not (type(value) is int and value in (0, 1)):
        raise _wrong_type(name, value, "True or False")
    return bool(value)


def integer_list(name: str, values: Sequence[Any]) -> np.ndarray[Any, Any]:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise ValueError(f"attention: {name} must be a regular list of integers: {error}") from None
    if array.size > 0 and array.dtype.kind != "i":
        raise _wrong_type(name, values, "64-bit integers")
    return array.astype(np.int64)


def is_array(value: object) -> bool:
    """Whether it has a shape. A NumPy scalar, or a NumPy array of no axes, is a number."""
    if isinstance(value, (int, float, list, tuple, np.generic)):
        return False
    return hasattr(value, "shape") and not (isinstance(value, np.ndarray) and value.ndim == 0)


def _number(name: str, value: Any) -> float:
    if isinstance(value, (float, int)) and not isinstance(value, bool):
        return float(value)
    if not isinstance(value, (bool, str, bytes)) and not getattr(value, "requires_grad", False):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # traced, or not one number
            return float(value)
    raise _wrong_type(name, value, "a number. For a learned or traced one, multiply q by it")


def _integer(name: str, value: Any) -> int:
    if not isinstance(value, int) and type(value).__name__ == "SymInt":  # must stay symbolic
        return value  # type: ignore[no-any-return]
    try:
        number = value if isinstance(value, int) else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise _wrong_type(name, value, "an integer")
    torch = sys.modules.get("torch")
    may_be_symbolic = torch is not None and torch.compiler.is_compiling()
    if not may_be_symbolic and not -(2**63) <= number < 2**63:
        raise ValueError(f"attention: {name} is {number}; it must fit in 64 bits.")
    return number


def _window(value: object) -> dict[str, int]:
    rule = "a pair (left, right), with None for no limit. The last n keys are (n - 1, 0)"
    if not isinstance(value, (tuple, list)):
        raise _wrong_type("window", value, rule)
    if len(value) != 2:
        raise ValueError(f"attention: window is {value!r}; it must be {rule}.")
    return {
        f"window_{side}": _integer(f"window's {side} side", reach)
        for side, reach in zip(("left", "right"), value, strict=True)
        if reach is not None
    }


def _wrong_type(name: str, value: object, rule: str) -> TypeError:
    return TypeError(f"attention: {name} is {value!r}; it must be {rule}.")


def _refuse_name(name: str) -> NoReturn:
    close = difflib.get_close_matches(name, _DEFAULTS, n=1)
    meant = _FOREIGN_NAMES.get(name, close[0] if close else None)
    advice = f"Did you mean {meant}?" if meant else f"The options are {', '.join(_DEFAULTS)}."
    raise TypeError(f"attention: unexpected keyword argument {name!r}. {advice}")

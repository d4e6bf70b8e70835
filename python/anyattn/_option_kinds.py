"""The kinds of option: how each becomes the fields that the layers below pass by name.

A field is a setting, which is a plain number, or an array. A name may be both, as `q_offset` is.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from . import _values
from ._values import integer, is_array, sequence

Fields = dict[str, Any]
DROPOUT_OFFSETS = ("dropout_batch", "dropout_head", "dropout_query", "dropout_key")


class Field(NamedTuple):
    type: Literal["bool", "SymInt", "float", "Tensor"]  # as PyTorch's schemas spell it
    name: str = ""  # if not the option's
    after_batch: tuple[str, ...] | None = None  # an array's last axes, if the rest are [*batch]


class Kind(NamedTuple):
    # parse(name, value, settings, arrays) adds the fields of a value that is not None. A list or
    # an integer among the arrays is still to be put on the device.
    parse: Callable[[str, Any, Fields, Fields], None]
    fields: tuple[Field, ...]
    default: Any = None


def _flag(name: str, value: Any, settings: Fields, arrays: Fields) -> None:
    settings[name] = _values.flag(name, value)


def _number(name: str, value: Any, settings: Fields, arrays: Fields) -> None:
    settings[name] = _values.number(name, value)


def _integer(name: str, value: Any, settings: Fields, arrays: Fields) -> None:
    settings[name] = integer(name, value)


def _hint(name: str, value: Any, settings: Fields, arrays: Fields) -> None:
    if not is_array(value):  # reading one would wait for the device
        settings[name] = integer(name, value)


def _array(name: str, value: Any, settings: Fields, arrays: Fields) -> None:
    if not isinstance(value, np.ndarray) and not is_array(value):
        raise TypeError(f"attention: {name} is a {type(value).__name__}; it must be an array.")
    arrays[name] = value


def _reals(name: str, value: Any, settings: Fields, arrays: Fields) -> None:
    if isinstance(value, (list, tuple)):
        arrays[name] = value
    else:
        _array(name, value, settings, arrays)


def _integers(name: str, value: Any, settings: Fields, arrays: Fields) -> None:
    is_many = is_array(value) or isinstance(value, (list, tuple))
    arrays[name] = value if is_many else integer(name, value)


def _integer_or_array(name: str, value: Any, settings: Fields, arrays: Fields) -> None:
    if isinstance(value, (list, tuple)) or is_array(value):
        arrays[name] = value
    else:
        settings[name] = integer(name, value)


def _descale(name: str, value: Any, settings: Fields, arrays: Fields) -> None:
    if is_array(value):
        arrays[name] = value
    else:
        settings[name] = _values.number(name, value)


def _window(name: str, value: Any, settings: Fields, arrays: Fields) -> None:
    rule = "a pair (left, right), with None for no limit. The last n keys are (n - 1, 0)"
    left, right = sequence(name, value, 2, rule)
    if left is not None:
        settings["window_left"] = integer("window's left side", left)
    if right is not None:
        settings["window_right"] = integer("window's right side", right)


def _block_size(name: str, value: Any, settings: Fields, arrays: Fields) -> None:
    queries, keys = sequence(name, value, 2, "a pair (queries, keys), such as (1, 128)")
    settings["block_queries"] = integer(name, queries)
    settings["block_keys"] = integer(name, keys)


def _key_range(name: str, value: Any, settings: Fields, arrays: Fields) -> None:
    pair = sequence(name, value, 2, "a pair (start, end), with None for no limit")
    for side, x in zip(("start", "end"), pair, strict=True):
        if x is not None:
            is_many = is_array(x) or isinstance(x, (list, tuple))
            arrays[f"key_range_{side}"] = x if is_many else integer(f"key_range's {side}", x)


def _seed(name: str, value: Any, settings: Fields, arrays: Fields) -> None:
    if is_array(value):
        arrays[name] = value
    else:
        settings[name] = _values.seed(value)


def _dropout_offset(name: str, value: Any, settings: Fields, arrays: Fields) -> None:
    rule = "(batch, head, query, key)"
    if is_array(value) or any(is_array(x) for x in sequence(name, value, 4, rule)):
        arrays[name] = value
    else:
        settings.update({n: integer(name, x) for n, x in zip(DROPOUT_OFFSETS, value, strict=True)})


def _precision(name: str, value: Any, settings: Fields, arrays: Fields) -> None:
    if not isinstance(value, str) or value not in ("float32", "tf32"):
        raise ValueError(f'attention: precision is {value!r}; it must be "float32" or "tf32".')
    settings["tf32"] = value == "tf32"


def array(*after_batch: str) -> Kind:
    """An array whose first axes broadcast to `[*batch]`, and whose last are those named."""
    return Kind(_array, (Field("Tensor", after_batch=after_batch),))


def integers(*after_batch: str) -> Kind:
    """Like `array`, of integers. It may also be given as a list, or as one integer."""
    return array(*after_batch)._replace(parse=_integers)


FLAG = Kind(_flag, (Field("bool"),), default=False)
NUMBER = Kind(_number, (Field("float"),))
RATE = NUMBER._replace(default=0.0)
INTEGER = Kind(_integer, (Field("SymInt"),))
HINT = Kind(_hint, (Field("SymInt"),))  # any value gives the right result
INTEGER_OR_ARRAY = Kind(_integer_or_array, (Field("SymInt"), Field("Tensor", after_batch=())))
CU_SEQLENS = Kind(_integers, (Field("Tensor"),))
REAL_PER_HEAD = array("heads")._replace(parse=_reals)
DESCALE = Kind(_descale, (Field("float"), Field("Tensor", after_batch=("key heads",))))
WINDOW = Kind(_window, (Field("SymInt", "window_left"), Field("SymInt", "window_right")))
BLOCK_SIZE = Kind(
    _block_size, (Field("SymInt", "block_queries"), Field("SymInt", "block_keys")), default=(1, 1)
)
KEY_RANGE = Kind(
    _key_range, tuple(Field("Tensor", f"key_range_{x}", ("queries",)) for x in ("start", "end"))
)
SEED = Kind(_seed, (Field("SymInt"), Field("Tensor")))
DROPOUT_OFFSET = Kind(
    _dropout_offset,
    (*(Field("SymInt", x) for x in DROPOUT_OFFSETS), Field("Tensor", after_batch=("four",))),
)
PRECISION = Kind(_precision, (Field("bool", "tf32"),))

"""Refusing the transformers models that would accept the name "anyattn" and not honour it.

transformers lets any model take any registered name, and has no hook for the name's owner. So some
of a model's methods are wrapped. They do nothing more for a model that names another.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NoReturn

import transformers
from torch.nn import Module
from transformers import AttentionInterface, PreTrainedModel

from .._core import UnsupportedError
from . import _continuous, _indexers, _recurrences, _towers
from ._patches import NAME, wrap


@functools.cache
def wrap_methods() -> None:
    wrap(PreTrainedModel, "get_correct_attn_implementation", _before_layers)
    wrap(PreTrainedModel, "post_init", _after_layers)
    wrap(PreTrainedModel, "set_attn_implementation", _when_set)
    wrap(transformers.GenerationMixin, "init_continuous_batching", _continuous.when_started)


def _before_layers(method: Any, model: Module, *args: Any, **kwargs: Any) -> Any:
    chosen = method(model, *args, **kwargs)
    if chosen == NAME and int(transformers.__version__.split(".")[0]) < 5:
        _refuse(f"that needs transformers 5, and this is {transformers.__version__}", "Upgrade it")
    if any(map(_names_us, _configs(model.config))):
        for kind in type(model).__mro__:
            for table in getattr(sys.modules.get(kind.__module__), "__dict__", {}).values():
                _extend_table(table)
    return chosen


def _extend_table(table: Any) -> None:
    """Some models look their layer's class up by the name, and would raise a bare KeyError."""
    layer = table.get("eager") if type(table) is dict else None
    if isinstance(layer, type) and issubclass(layer, Module):
        cause = f"{layer.__name__} has its own attention, and does not call AttentionInterface"
        advice = "Leave attn_implementation out, or give it by sub-config for the other parts"
        table.setdefault(NAME, lambda *_, **__: _refuse(cause, advice))


def _after_layers(method: Any, model: Module, *args: Any, **kwargs: Any) -> Any:
    if any(map(_names_us, _configs(model.config))) and not _is_part_of_another(model):
        _adopt(model)
    return method(model, *args, **kwargs)


def _is_part_of_another(model: Module) -> bool:
    """A part may keep its own attention, or have none, as a detector's backbone does."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model:
            return True
    return False


def _when_set(
    method: Any, model: Module, attn_implementation: Any, *args: Any, **kwargs: Any
) -> Any:
    if not _asks_for_us(attn_implementation):
        return method(model, attn_implementation, *args, **kwargs)
    parts = (x for x in model.modules() if isinstance(x, PreTrainedModel))
    before = [(x, x._attn_implementation) for part in parts for x in _configs(part.config)]
    try:
        result = method(model, attn_implementation, *args, **kwargs)
        _adopt(model)
    except UnsupportedError:
        for config, name in before:
            config._attn_implementation_internal = name
        raise
    return result


def _asks_for_us(request: Any) -> bool:
    return (
        any(map(_asks_for_us, request.values())) if isinstance(request, dict) else request == NAME
    )


def _names_us(config: Any) -> bool:
    return bool(getattr(config, "_attn_implementation", NAME) == NAME)


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            yield from _configs(part)


def _adopt(model: Module) -> None:
    _recurrences.find_readers_of_padding(model, _checked_callers(model))
    _towers.pack_windows(model)


def _checked_callers(model: Module) -> list[Module]:
    name = type(model).__name__
    callers = [x for x in model.modules() if _calls_interface(type(x))]  # type: ignore[arg-type]
    if not callers:
        _refuse(f"{name} has its own attention, or none: no layer calls AttentionInterface")
    callers = [x for x in callers if _names_us(getattr(x, "config", None))]
    if not callers:
        _refuse(f"{name} passes that name to no layer that calls AttentionInterface")
    _indexers.adopt(callers)
    return callers


@functools.cache
def _calls_interface(kind: type) -> bool:
    """Whether the class's methods, or their helpers in its file, use an AttentionInterface."""
    owners = [x for x in kind.__mro__ if x not in PreTrainedModel.__mro__]
    pending = [x for owner in owners for x in vars(owner).values() if isinstance(x, FunctionType)]
    seen = set(pending)
    while pending:
        function = inspect.unwrap(pending.pop())
        for name in _names(function.__code__):
            value = function.__globals__.get(name)
            if (
                name == "ALL_ATTENTION_FUNCTIONS"
                or value is AttentionInterface
                or isinstance(value, AttentionInterface)
            ):
                return True
            if (
                isinstance(value, FunctionType)
                and value.__module__ == function.__module__
                and value not in seen
            ):
                seen.add(value)
                pending.append(value)
    return False


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _refuse(cause: str, advice: str = "Leave attn_implementation out") -> NoReturn:
    raise UnsupportedError(f'attention: attn_implementation is "{NAME}", but {cause}. {advice}.')

"""Changing transformers where it has no hook. Nothing changes for another implementation's name."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

NAME = "anyattn"


def keywords_of(code: CodeType) -> list[Any]:
    """Return its constants, among which are the keywords that it passes."""
    return [y for x in code.co_consts for y in (x if isinstance(x, tuple) else (x,))]


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a class's method, or a module's function, by `wrapper`, which is passed it first."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    setattr(owner, name, wrapped)

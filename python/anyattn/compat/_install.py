"""Putting a drop-in where an unmodified program looks for the original."""

from __future__ import annotations

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

# The modules that hold cuEquivariance's function, by framework.
_CUEQUIVARIANCE = {"torch": ("", ".primitives.triangle"), "jax": ("", ".triangle")}


def install(name: str) -> None:
    """Make this process use anyattn in place of another library. Call it before importing that.

    Args:
        name: "flash_attn" or "flash_attn_interface" takes over that package's imports.
            "cuequivariance_torch" or "cuequivariance_jax" replaces the real package's
            `triangle_attention` and nothing else, and "cuequivariance" does so for those present.
            "torch" becomes the flash back end of PyTorch's `scaled_dot_product_attention`.
            "transformers" adds `attn_implementation="anyattn"`.
    """
    if name not in _INSTALLERS:
        raise ValueError(f"install: name is {name!r}; it must be one of {', '.join(_INSTALLERS)}.")
    _INSTALLERS[name]()


def _ours(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


def _flash_attention_2() -> None:
    parts = ("", ".flash_attn_interface", ".bert_padding", ".layers", ".layers.rotary")
    modules = {f"flash_attn{part}": _ours(f"flash_attn{part}") for part in parts}
    _alias("flash_attn", modules["flash_attn"].__version__, modules)


def _flash_attention_3() -> None:
    interface = _ours("flash_attn_interface")
    modules = {
        "flash_attn_interface": interface,
        "flash_attn_3": _ours("_flash_attn_3"),
        "flash_attn_3.flash_attn_interface": interface,
    }
    _alias("flash_attn_3", interface.__version__, modules)


def _alias(distribution: str, version: str, modules: dict[str, ModuleType]) -> None:
    for name, module in modules.items():
        if sys.modules.get(name) not in (None, module):
            raise RuntimeError(
                f"install: the real {name} is already imported, so some callers would keep it. "
                "Call install before anything imports it."
            )
    if any(sys.modules.get(name) is None for name in modules):
        sys.modules.update(modules)
        sys.meta_path.insert(0, _Listing(distribution, version, list(modules)))


class _Listing(metadata.Distribution, metadata.DistributionFinder):
    """Programs ask importlib.metadata whether a package is installed before they import it."""

    def __init__(self, name: str, version: str, modules: list[str]) -> None:
        self._name = name
        self._files = {
            "METADATA": f"Name: {name}\nVersion: {version}\nSummary: anyattn's drop-in\n",
            "top_level.txt": "\n".join(module for module in modules if "." not in module),
        }

    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        wanted = getattr(context, "name", None)
        if wanted is None or re.sub("[-.]", "_", wanted).lower() == self._name:
            yield self

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


def _patch_cuequivariance(*frameworks: str) -> None:
    """A stand-in for the whole package would promise its other operations too."""
    packages = {f"cuequivariance_{framework}": framework for framework in frameworks}
    present = [name for name in packages if name in sys.modules or importlib.util.find_spec(name)]
    if not present:
        raise ImportError(
            f"install: there is no {' or '.join(packages)} to patch. Install it, or import "
            "triangle_attention from anyattn.compat.cuequivariance."
        )
    for package in present:
        ours = _ours(f"cuequivariance.{packages[package]}").triangle_attention
        for part in _CUEQUIVARIANCE[packages[package]]:
            vars(importlib.import_module(package + part))["triangle_attention"] = ours


_INSTALLERS: dict[str, Callable[[], object]] = {
    "flash_attn": _flash_attention_2,
    "flash_attn_interface": _flash_attention_3,
    "flash_attn_3": _flash_attention_3,
    "cuequivariance": partial(_patch_cuequivariance, *_CUEQUIVARIANCE),
    **{f"cuequivariance_{x}": partial(_patch_cuequivariance, x) for x in _CUEQUIVARIANCE},
    "torch": lambda: _ours("_aten").activate(),
    "transformers": lambda: _ours("transformers").register(),
}

"""Putting a drop-in where an unmodified program looks for the original.

The launcher loads this file before anyattn itself, so its drop-ins are imported only by name.
"""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType

from ._imports import after_import, alias

# Those of FlashAttention's interfaces. Programs compare them to learn which arguments exist.
VERSIONS = {2: "2.8.3", 3: "3.0.0", 4: "4.0.0b43"}
FLASH_MLA_VERSION = "1.0.0"
# The modules that hold cuEquivariance's function, by framework.
_CUEQUIVARIANCE = {"torch": ("", ".primitives.triangle"), "jax": ("", ".triangle")}


def install(name: str) -> None:
    """Make this process use anyattn in place of another library. Call it before importing that.

    Args:
        name: "flash_attn", "flash_attn_3" (or "flash_attn_interface") or "flash_attn_4" takes over
            that package's attention, as does "flash_mla". Its other parts come from the real
            package, if installed.
            "cuequivariance_torch" or "cuequivariance_jax" replaces the real package's
            `triangle_attention` and nothing else, and "cuequivariance" does so for those present.
            "sdpa" replaces `torch.nn.functional.scaled_dot_product_attention`, and leaves to
            PyTorch's function the calls that anyattn refuses.
            "torch" becomes the flash back end of PyTorch's `scaled_dot_product_attention`.
            "transformers" adds `attn_implementation="anyattn"`.
    """
    require_known(name)
    _INSTALLERS[name]()


def require_known(name: str) -> None:
    if name not in _INSTALLERS:
        raise ValueError(f"install: name is {name!r}; it must be one of {', '.join(_INSTALLERS)}.")


def _ours(name: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


def _flash_attention_2() -> None:
    parts = ["", ".flash_attn_interface", ".bert_padding", ".layers", ".layers.rotary"]
    parts += [".ops", ".ops.triton", ".ops.triton.rotary"]
    modules = {f"flash_attn{part}": f"flash_attn{part}" for part in parts}
    alias("flash_attn", VERSIONS[2], {**modules, "flash_attn_2_cuda": "flash_attn._extension"})


def _flash_attention_3() -> None:
    modules = {
        "flash_attn_interface": "flash_attn_interface",
        "flash_attn_3": "_flash_attn_3",
        "flash_attn_3.flash_attn_interface": "flash_attn_interface",
    }
    alias("flash_attn_3", VERSIONS[3], modules)
    _stand_in_for_pytorchs("FA3")


def _flash_attention_4() -> None:
    _flash_attention_2()  # whose package it lives in
    names = ("flash_attn.cute", "flash_attn.cute.interface")
    alias("flash_attn_4", VERSIONS[4], {name: name for name in names})
    _stand_in_for_pytorchs("FA4")


def _flash_mla() -> None:
    names = ("flash_mla", "flash_mla.flash_mla_interface")
    alias("flash_mla", FLASH_MLA_VERSION, {name: name for name in names})


def _stand_in_for_pytorchs(name: str) -> None:
    """A program may activate that version as PyTorch's flash back end, as torchtitan does."""

    def register() -> None:
        sys.modules["torch.nn.attention._registry"].register_flash_attention_impl(
            name, register_fn=lambda: _ours("_aten").Overrides()
        )

    after_import(f"torch.nn.attention._{name.lower()}", register)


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
    "flash_attn_4": _flash_attention_4,
    "flash_mla": _flash_mla,
    "cuequivariance": partial(_patch_cuequivariance, *_CUEQUIVARIANCE),
    **{f"cuequivariance_{x}": partial(_patch_cuequivariance, x) for x in _CUEQUIVARIANCE},
    "sdpa": lambda: _ours("_every_sdpa").activate(),
    "torch": lambda: _ours("_aten").activate(),
    "transformers": lambda: _ours("transformers").register(),
}

"""Moves NumPy arrays to a device and back, through whichever framework reaches it."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

import numpy as np

from .._info import Device
from .formula import Array


class NumPy:
    """A constructor raises ImportError or LookupError if its framework cannot reach the device."""

    def __init__(self, kind: str, index: int) -> None:
        with contextlib.suppress(ImportError):
            importlib.import_module("ml_dtypes")  # which teaches NumPy bfloat16 and float8

    def has(self, dtype: str) -> bool:
        return dtype in np.sctypeDict

    def put(self, values: Array, dtype: str) -> Any:
        return values.astype(dtype)

    def get(self, array: Any) -> Array:
        return np.asarray(array).astype(np.float64)


class CuPy(NumPy):
    def __init__(self, kind: str, index: int) -> None:
        super().__init__(kind, index)
        self._cupy = importlib.import_module("cupy")
        if not self._cupy.cuda.is_available():
            raise LookupError
        self._cupy.cuda.Device(index).use()

    def put(self, values: Array, dtype: str) -> Any:
        narrow = values.astype(dtype)
        return self._cupy.asarray(narrow.view(f"u{narrow.itemsize}")).view(narrow.dtype)

    def get(self, array: Any) -> Array:
        return super().get(array.view(f"u{array.itemsize}").get().view(array.dtype))


class JAX(NumPy):
    def __init__(self, kind: str, index: int) -> None:
        self._jax = importlib.import_module("jax")
        try:
            self._device = self._jax.local_devices(backend=kind)[index]
        except RuntimeError:
            raise LookupError from None

    def put(self, values: Array, dtype: str) -> Any:
        return self._jax.device_put(values.astype(dtype), self._device)


class PyTorch(NumPy):
    def __init__(self, kind: str, index: int) -> None:
        self._torch = importlib.import_module("torch")
        self._device = "cpu" if kind == "cpu" else f"cuda:{index}"
        if kind != "cpu" and not self._torch.cuda.is_available():
            raise LookupError

    def has(self, dtype: str) -> bool:
        return hasattr(self._torch, dtype)

    def put(self, values: Array, dtype: str) -> Any:
        return self._torch.tensor(values).to(getattr(self._torch, dtype)).to(self._device)

    def get(self, array: Any) -> Array:
        return np.asarray(array.cpu().double())


Arrays = NumPy


def reaching(device: Device) -> Arrays:
    kind, _, index = device.label.partition(":")
    for framework in (PyTorch, JAX, NumPy) if kind == "cpu" else (PyTorch, JAX, CuPy):
        with contextlib.suppress(ImportError, LookupError):
            return framework(kind, int(index or 0))
    raise ValueError(
        f"no installed framework reaches {device.label}. Install PyTorch, JAX or CuPy for that "
        "GPU, or pass --device cpu."
    )

"""With EMULATOR_BUILD set to such a build, this process has two AMD GPUs: see tests/emulator.

Import it before anyattn, whose extension it replaces.
"""

import ctypes
import importlib.util
import os
import sys
from pathlib import Path

import numpy as np

BUILD = os.environ.get("EMULATOR_BUILD")
CARDS = ["gfx942", "gfx90a", "gfx950"]  # in the order of their devices
_ROCM, _DEVICE_OFFSET = 10, 40  # kDLROCM, and where a DLManagedTensorVersioned has its device

if BUILD:
    (_file,) = Path(BUILD, "bindings").resolve().glob("_core*.so")
    _spec = importlib.util.spec_from_file_location("anyattn._core", _file)
    sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules[_spec.name])

_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def array_type(card):
    """Returns a kind of NumPy array that says it is on the card, and has an adapter."""
    from anyattn import _frameworks
    from anyattn._frameworks.numpy import NumPy

    class OnCard(np.ndarray):
        def __dlpack__(self, **request):
            capsule = super().__dlpack__(**request)
            address = _pointer_of(capsule, b"dltensor_versioned") + _DEVICE_OFFSET
            (ctypes.c_int32 * 2).from_address(address)[:] = _ROCM, CARDS.index(card)
            return capsule

    class Adapter(NumPy):
        def constant(self, name, values, like):
            return super().constant(name, values, like).view(OnCard)

        def empty(self, layout, like):
            return super().empty(layout, like).view(OnCard)

    _frameworks._by_type[OnCard] = Adapter()
    return OnCard

"""The public signatures, as released. After adding to them, run this file to record them."""

import dataclasses
import importlib
import inspect
import pkgutil
from pathlib import Path

import anyattn
import pytest

RECORD = Path(__file__).with_name("public_api.txt")


def public_modules(module=anyattn):
    yield module
    for found in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if not found.name.startswith(("_", "libanyattn")):
            yield from public_modules(importlib.import_module(f"{module.__name__}.{found.name}"))


def public_names(module):
    own = (n for n, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__)
    return getattr(module, "__all__", [name for name in own if not name.startswith("_")])


def describe(value):
    """Without annotations, which no program depends on."""
    if inspect.isfunction(value):
        parameters = inspect.signature(value).parameters.values()
        return str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters]))
    if dataclasses.is_dataclass(value):
        return ": " + " ".join(field.name for field in dataclasses.fields(value))
    if inspect.isclass(value):
        names = getattr(value, "_fields", sorted(x for x in vars(value) if not x.startswith("_")))
        return ": " + " ".join([f"({value.__base__.__name__})", *names])
    return ""


def signatures():
    return sorted(
        f"{module.__name__}.{name}{describe(getattr(module, name))}"
        for module in public_modules()
        for name in public_names(module)
    )


def test_the_python_signatures_are_those_recorded():
    for framework in ("torch", "jax"):
        pytest.importorskip(framework)
    assert signatures() == RECORD.read_text().splitlines()


if __name__ == "__main__":
    RECORD.write_text("\n".join(signatures()) + "\n")

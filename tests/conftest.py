import os
import random

# JAX shares the GPU with PyTorch and CuPy here, and gets four CPU devices to shard over.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# Inductor keeps its compiled C++ between runs, but not its graphs: their keys would not notice a
# change to our operators' shapes or gradients.
os.environ.setdefault("TORCHINDUCTOR_FX_GRAPH_CACHE", "0")
os.environ.setdefault("TORCHINDUCTOR_AUTOGRAD_CACHE", "0")

import emulation  # isort: skip

import backends
import hypothesis
import numpy as np
import pytest
from anyattn._frameworks.base import EagerFramework

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)  # fmt: skip
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("seeded"), derandomize=False, max_examples=1000,
    print_blob=True,
)  # fmt: skip
hypothesis.settings.load_profile("seeded")

# The CPU kernels of each instruction set, and the GPU's: what a test of the kernels should cover.
KERNELS = ["amx", "avx512", "avx2", "baseline", "torch-cuda"]


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption("--large", action="store_true", help="also run the cases of tens of gigabytes")
    parser.addoption("--shuffle", type=int, metavar="SEED", help="run the tests in random order")


def pytest_collection_modifyitems(config, items):
    if (seed := config.getoption("--shuffle")) is not None:
        random.Random(seed).shuffle(items)
    for item in items:
        if item.get_closest_marker("large") and not config.getoption("--large"):
            item.add_marker(pytest.mark.skip(reason="needs --large"))


def _params(*names, emulable=False):
    if emulable and emulation.BUILD:
        # The third has the first's code, and a test of its own.
        return [pytest.param(card, marks=pytest.mark.emulated) for card in emulation.CARDS[:2]]
    return [pytest.param(n, marks=[pytest.mark.gpu] * (n in backends.GPU)) for n in names]


def _backend(request, name):
    found = backends.find(name)
    if isinstance(found, str):
        required = name in backends.GPU and request.config.getoption("--require-gpu")
        (pytest.fail if required else pytest.skip)(found)
    return found


def _backend_fixture(*names, emulable=False):
    @pytest.fixture(params=_params(*names, emulable=emulable))
    def fixture(request):
        return _backend(request, request.param)

    return fixture


backend = _backend_fixture(*backends.CPU, *backends.GPU, emulable=True)
viewing_backend = _backend_fixture("numpy", "torch-cpu", "torch-cuda", "cupy", emulable=True)
torch_backend = _backend_fixture("torch-cpu", "torch-cuda")
jax_backend = _backend_fixture("jax-cpu", "jax-cuda")
gpu_backend = _backend_fixture(*backends.GPU)
gpu = _backend_fixture("torch-cuda", emulable=True)  # for what needs nothing of PyTorch's
torch_cuda = _backend_fixture("torch-cuda")
cupy_backend = _backend_fixture("cupy")


def _kernels(request, monkeypatch):
    if request.param in (*backends.GPU, *emulation.CARDS):
        return _backend(request, request.param)
    import anyattn

    monkeypatch.setenv("ANYATTN_TARGET", request.param)
    if anyattn.explain(*[np.zeros((1, 1, 1))] * 3).target != request.param:
        pytest.skip(f"this CPU has no {request.param}")
    return _backend(request, "amx" if request.param == "amx" else "numpy")


@pytest.fixture(params=_params(*KERNELS, emulable=True))
def kernels(request, monkeypatch):
    return _kernels(request, monkeypatch)


@pytest.fixture(params=[pytest.param("amx", marks=[pytest.mark.emulated] * bool(emulation.BUILD))])
def amx(request, monkeypatch):
    return _kernels(request, monkeypatch)


@pytest.fixture(params=[""] if emulation.BUILD else ["", "sm80", "sm86", "sm80-64k"])
def card(request, gpu, monkeypatch):
    """The GPU, with its own plans and with those of other cards."""
    import anyattn

    if request.param:
        if all(x == "sm90a" for x in anyattn.build_info().targets if x.startswith("sm")):
            pytest.skip("built without NVIDIA's portable kernels")
        monkeypatch.setenv("ANYATTN_TARGET", request.param)
    return gpu


@pytest.fixture
def kernels_run(monkeypatch):
    """Lists the eager calls that reach the kernels, by the names of inputs, options and results."""
    from anyattn import _core

    seen, launch = [], _core.launch
    monkeypatch.setattr(
        _core, "launch", lambda *x: seen.append({*x[1], *x[2], *x[3]}) or launch(*x)
    )
    return seen


@pytest.fixture(autouse=True)
def poisoned_allocations(monkeypatch):
    """Outputs and workspaces start as NaN, so that nothing unwritten goes unseen."""
    for name in ("launch", "merge"):
        monkeypatch.setattr(EagerFramework, name, _poisoning(getattr(EagerFramework, name)))


def _poisoning(method):
    def poisoned(self, *arguments):
        class Poisoning(type(self)):
            def empty(self, layout, like):
                array = super().empty(layout, like)
                array[...] = 255 if layout[2] == "uint8" else float("nan")
                return array

        return method(Poisoning(), *arguments)

    return poisoned

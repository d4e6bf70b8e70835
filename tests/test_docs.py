"""The manual's Python runs, its signatures are the real ones, and its links and paths exist."""

import ast
import inspect
import re
from pathlib import Path

import anyattn
import backends
import ml_dtypes
import numpy as np
import pytest
from backends import inputs

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks():
    for page in PAGES:
        for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)):
            marks = [pytest.mark.gpu] * ("cupy" in code)
            marks += [pytest.mark.slow] * ("from_pretrained" in code)
            yield pytest.param(code, id=f"{page.stem}-{index}", marks=marks)


def surroundings(code):
    """Returns what a fragment takes for granted."""
    names = dict(zip("qkv", inputs("float32", 20, batch=() if "offsets" in code else (2,))))  # noqa: B905
    names |= {"anyattn": anyattn, "lengths": np.array([20, 7]), "per_head": np.float32([1, 2])}
    names |= {"is_token": np.ones((2, 20), bool), "document_start": np.zeros((2, 20), int)}
    if "k_cache" in code:
        names |= dict(zip("qkv", inputs("float16", 1), strict=True))
        dtype = ml_dtypes.float8_e4m3fn if "descale" in code else np.float16
        names |= {x: np.zeros((2, 32, 2, 64), dtype) for x in ("k_cache", "v_cache")}
        names |= {"table": np.array([[1], [0]]), "tree": np.ones((2, 1, 1), bool)}
        if "offsets" in code:
            names |= {"q": names["q"][:, 0], "offsets": [0, 1, 2], "longest": 1}
    if "cache, None" in code:
        names["q"], names["cache"], _ = inputs("float32", 1, 20, kv_heads=1, dim=576)
    names["dout"] = np.ones_like(names["q"])
    if "ring_attention" in code:
        torch = pytest.importorskip("torch")
        names |= {x: torch.from_numpy(names[x]) for x in "qkv"}
        names |= {"tokens": torch.zeros(2, 20), "ranks": 1, "rank": 0, "group": None}
    if "flax" in code:
        names["flax"] = pytest.importorskip("flax")
        names["dot_product_attention"] = anyattn.compat.dot_product_attention
    if "AutoModel" in code:
        names["AutoModelForCausalLM"] = pytest.importorskip("transformers").AutoModelForCausalLM
        names["name"] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return names


@pytest.fixture
def one_rank(tmp_path):
    distributed = pytest.importorskip("torch.distributed")
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def check_signatures(code):
    for name, listed in re.findall(r"^([\w.]+)\((.*?)\)(?:\s*#.*?)?$", code, re.S | re.M):
        module = anyattn if name.startswith("anyattn.") else anyattn.distributed
        function = getattr(module, name.removeprefix("anyattn."))
        real = inspect.signature(function).parameters
        for word in (x.strip() for x in listed.split(",")):
            if word and word[0] not in "*.":
                parameter, _, default = word.partition("=")
                assert real[parameter].default == (
                    ast.literal_eval(default) if default else inspect.Parameter.empty
                )


@pytest.mark.parametrize("code", list(blocks()))
def test_python(code, request):
    if ", *," in code:
        check_signatures(code)
        return
    if "cupy" in code and isinstance(reason := backends.find("cupy"), str):
        pytest.skip(reason)
    if "ring_attention" in code:
        request.getfixturevalue("one_rank")
    if "sm87" in code and "sm80" not in anyattn.build_info().targets:
        pytest.skip("needs a build for sm80")
    exec(code, surroundings(code))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_source_files_that_are_named_exist(page):
    folders = ("bindings", "cmake", "cpp", "cuda", "examples", "python", "tests", "tools")
    paths = [f"/{x.relative_to(ROOT)}" for folder in folders for x in (ROOT / folder).rglob("*")]
    named = re.findall(r"`([\w/]+\.(?:h|cpp|cuh?|py|cmake)|[\w/]+/\w+(?=/`))/?`", page.read_text())
    missing = {name for name in named if not any(x.endswith(f"/{name}") for x in paths)}
    assert missing <= {"dlpack.h", "dlpack/dlpack.h"}

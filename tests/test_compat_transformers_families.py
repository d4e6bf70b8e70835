"""Each family in transformers calls anyattn and gives what "eager" does, or is refused when built.

A family that will not run under "eager" when tiny is skipped, with its error. A check that "eager"
cannot do for a family is left out, with a warning.
"""

import contextlib
import inspect
import warnings

import anyattn
import pytest
import tiny_models
import torch
from tiny_models import TOKENS
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface

anyattn.compat.transformers.register()
pytestmark = pytest.mark.filterwarnings("ignore", "always:eager cannot")

SAMPLE = [
    "deepseek_v4", "deepseek_v32", "inkling2_text", "diffusion_gemma", "bridgetower", "modernbert",
    "t5gemma2", "qwen2_5_vl_vision", "mpt",
]  # fmt: skip
SPARSE = [
    "qwen4_text", "axk2", "deepseek_v32", "glm5_next_text", "glm_moe_dsa", "hy_v4",
    "hy_v4_vl_text", "mistral_large4_text", "qwen4_moe_text",
]  # fmt: skip
LEFT = (torch.arange(TOKENS) >= torch.tensor([[0], [3]])).long()
PACKED = torch.tensor([[*range(7), *range(TOKENS - 7)]])


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Some default configurations would fetch a backbone's, or a kernel."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def result(model, given):
    """Return the model's first result, less its padding."""
    torch.manual_seed(0)
    out = next(
        x for x in tree_leaves(model(**given)) if torch.is_tensor(x) and x.is_floating_point()
    )
    kept = given.get("attention_mask", given.get("decoder_attention_mask"))
    if kept is None or out.shape[1:2] != (TOKENS,):
        return out
    return out[kept.bool().repeat_interleave(len(out) // len(kept), 0)]  # a row for each codebook


def padded(given, mask):
    names = {"input_ids": "attention_mask", "inputs_embeds": "attention_mask",
             "decoder_input_ids": "decoder_attention_mask"}  # fmt: skip
    return given | {names[name]: mask for name in given if name in names}


@torch.no_grad()
def alone(model, given):
    if not any(name.endswith("grid_thw") for name in given):  # which has no batch
        given = {name: x[:1] for name, x in given.items()}
    return result(model, given)


@torch.no_grad()
def left_padding(model, given):
    return result(model, padded(given, LEFT))


def right_padding_and_gradients(model, given):
    out = result(model, padded(given, LEFT.flip(1)))
    weights = [x for x in model.parameters() if x.requires_grad]
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(out, weights, dout, allow_unused=True)
    return out.detach(), torch.cat([x.flatten() for x in gradients if x is not None])


def offers_flash(layer):
    kinds = (x for x in vars(inspect.getmodule(layer)).values() if isinstance(x, type))
    return any(getattr(x, "_supports_flash_attn", False) for x in kinds)


@contextlib.contextmanager
def corrected_eager():
    """Every attention but "eager" masks by a model's own booleans, and does not add them.

    And "flash_attention_2" keeps documents apart in each layer that is handed the position ids.
    """
    document = (PACKED[0] == 0).cumsum(0)
    apart = torch.where(document[:, None] == document, 0, -torch.inf)[None, None]
    get = AttentionInterface.get_interface

    def get_interface(self, name, eager):
        def attend(module, query, key, value, attention_mask=None, *more, **others):
            positions = others.get("position_ids")
            told = torch.is_tensor(positions) and torch.equal(positions, PACKED)
            if attention_mask is not None and attention_mask.dtype == torch.bool:
                attention_mask = torch.where(attention_mask, 0, torch.finfo(query.dtype).min)
            if told and offers_flash(module) and query.shape[2] == key.shape[2] == TOKENS:
                attention_mask = apart if attention_mask is None else attention_mask + apart
            return eager(module, query, key, value, attention_mask, *more, **others)

        return attend if name == "eager" else get(self, name, eager)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AttentionInterface, "get_interface", get_interface)
        yield


@torch.no_grad()
def packed(model, given):
    given = {name: x[:1] for name, x in given.items()} | {"position_ids": PACKED}
    return result(model, given), result(model, given | {"use_cache": False})


def generation(model, given):
    given = {name: x for name, x in padded(given, LEFT).items() if "decoder" not in name}
    start = {"decoder_start_token_id": 1} if model.config.is_encoder_decoder else {}
    out = model.generate(
        **given, max_new_tokens=3, do_sample=False, num_beams=1, output_logits=True,
        return_dict_in_generate=True, **start,
    )  # fmt: skip
    return out.logits


@torch.no_grad()
def compiled(model, given):
    if model.is_ours:
        torch.compiler.reset()
        model = torch.compile(model, backend="eager")
    return result(model, padded(given, LEFT))


def checks_for(model, given):
    checks = [alone, right_padding_and_gradients]
    if padded(given, LEFT).keys() != given.keys():
        checks.append(left_padding)
    if "input_ids" in given and "position_ids" in inspect.signature(model.forward).parameters:
        checks.append(packed)
    return checks + [generation] * model.can_generate()


def inputs_that_run(model):
    problems = []
    for given in tiny_models.candidate_inputs(model):
        try:
            if alone(model, given).isfinite().all():
                return given
        except Exception as error:
            problems.append(f"{error!r:.100}")
    raise LookupError(f"no inputs are known that give a finite result: {problems}")


def tiny(family):
    """Return a model with our attention, the same with "eager", and inputs. Skip if none runs."""
    errors = []
    for way in tiny_models.WAYS:
        try:
            config = tiny_models.shrunk(tiny_models.default_config(family), *way)
            model = tiny_models.build(family, config, "eager")
            given = inputs_that_run(model)
        except Exception as error:
            errors.append(error)
            continue
        with contextlib.suppress(anyattn.UnsupportedError):  # it has lost its layers that attend
            return tiny_models.build(family, config, "anyattn"), model, given
    pytest.skip(f'{family} does not run tiny under "eager": {errors!r:.500}')


def refusal(family):
    """Build it without weights, and return why it was refused, if it was."""
    for shrinks in (True, False):
        try:
            config = tiny_models.default_config(family)
            config = tiny_models.shrunk(config, "heads", False, True) if shrinks else config
            with torch.device("meta"):
                tiny_models.class_of(family)._from_config(config, attn_implementation="anyattn")
        except anyattn.UnsupportedError as error:
            return str(error)
        except Exception:
            continue
        return None
    return None


def compare(family, kernels_run, only=None):
    """Return "refused" or "matches"."""
    if why := refusal(family):
        assert "AttentionInterface" in why
        return "refused"
    ours, eager, given = tiny(family)
    ours.is_ours, eager.is_ours = True, False
    for check in only or checks_for(eager, given):
        try:
            with corrected_eager():
                wanted = check(eager, given)
        except Exception as error:
            if check is alone:  # which ran a moment ago
                raise
            if only:
                pytest.skip(f'{family} does not run padded under "eager": {error!r:.200}')
            warnings.warn(f"eager cannot do {check.__name__}: {error!r:.200}", stacklevel=1)
            continue
        kernels_run.clear()
        for got, right in zip(tree_leaves(check(ours, given)), tree_leaves(wanted), strict=True):
            finite = right.isfinite()
            error = (got - right)[finite].norm() / right[finite].norm()
            assert error < 1e-3, f"{check.__name__} is off by {error:.2g}"
        assert kernels_run, f"{check.__name__} never called anyattn"
    return "matches"


def families(sample):
    return [
        pytest.param(x, marks=[pytest.mark.slow] * (x not in sample)) for x in tiny_models.FAMILIES
    ]


@pytest.mark.parametrize("family", families(SAMPLE))
def test_eager(family, kernels_run, record_property):
    outcome = compare(family, kernels_run)
    record_property("outcome", outcome)
    assert family not in SAMPLE or outcome == ("refused" if family == "mpt" else "matches")


@pytest.mark.parametrize(
    "family", [pytest.param(x, marks=[pytest.mark.slow] * (x not in SPARSE[:1])) for x in SPARSE]
)
def test_an_indexers_lists_reach_indices(family, kernels_run):
    assert compare(family, kernels_run) == "matches"
    sparse = [call for call in kernels_run if "indices" in call]
    assert sparse
    assert not any("bias" in call for call in sparse)


@pytest.mark.parametrize("family", families(SAMPLE[:1]))
def test_compiled(family, kernels_run, record_property):
    try:
        record_property("outcome", compare(family, kernels_run, [compiled]))
    except torch._dynamo.exc.TorchRuntimeError:
        _, eager, given = tiny(family)
        eager.is_ours = True  # so that it is compiled
        with pytest.raises(torch._dynamo.exc.TorchRuntimeError):
            compiled(eager, given)
        pytest.skip(f'Dynamo fails in the code of {family}, under "eager" too')

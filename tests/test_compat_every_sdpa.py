"""`install("sdpa")`: calls reach anyattn, or get what PyTorch's function gives."""

import contextlib
import pickle

import anyattn
import pytest
import torch
from anyattn.compat import _every_sdpa
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

THEIRS = torch._C._nn.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def reasons(monkeypatch):
    """Installs it for one test, and lists why calls were left to PyTorch."""
    monkeypatch.setattr(functional, "scaled_dot_product_attention", THEIRS)
    anyattn.compat.install("sdpa")
    seen = []
    monkeypatch.setattr(_every_sdpa, "passed_on", seen.append)
    return seen


def randn(*shape, **named):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(**named)


def attend(q: torch.Tensor, mask: torch.Tensor | None = None):
    return functional.scaled_dot_product_attention(q, q, q, mask)


class Layer(torch.nn.Module):
    def forward(self, q):
        return functional.scaled_dot_product_attention(q, q, q, is_causal=True)


@pytest.mark.parametrize("kind", ["plain", "boolean", "additive", "causal", "grouped"])
def test_masked_and_float32_calls_are_taken(torch_backend, kernels_run, reasons, kind):
    device = torch_backend.device
    q = randn(2, 4, 9, 16, device=device).requires_grad_()
    k = randn(2, 2 if kind == "grouped" else 4, 12, 16, device=device)
    bias = randn(2, 1, 9, 12, device=device)
    options = {
        "boolean": {"attn_mask": bias > -1},
        "additive": {"attn_mask": bias, "scale": 0.4},
        "causal": {"is_causal": True},
        "grouped": {"enable_gqa": True},
    }.get(kind, {})
    out = functional.scaled_dot_product_attention(query=q, key=k, value=k, **options)
    wanted = THEIRS(q, k, k, **options)
    gradients = [torch.autograd.grad(x.square().sum(), q) for x in (out, wanted)]
    torch.testing.assert_close((out, gradients[0]), (wanted, gradients[1]), atol=1e-4, rtol=1e-4)
    assert (len(kernels_run), reasons) == (2, [])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float64, 16), (torch.float16, 576)])
def test_what_a_gpu_has_no_kernel_for_is_passed_on(torch_cuda, reasons, dtype, dim, compiled):
    q = randn(1, 2, 8, dim, device="cuda", dtype=dtype).requires_grad_()
    out = (torch.compile(attend, backend="eager", fullgraph=True) if compiled else attend)(q)
    out.sum().backward()
    torch.testing.assert_close(out, THEIRS(q, q, q))
    assert len(reasons) == 1


@pytest.mark.slow
def test_the_planner_is_asked_before_the_call(reasons):
    q = randn(1, 2, 8, 4, dtype=torch.complex64)
    with pytest.raises(RuntimeError, match="Complex"):
        attend(q)
    assert attend(torch.empty(1, 2, 8, 4, device="meta")).is_meta
    assert "complex64" in reasons[0]
    assert reasons[1:] == ["the device is meta"]


def test_a_wrong_call_gets_pytorchs_error():
    q = randn(1, 2, 8, 4)
    with pytest.raises(RuntimeError, match="size of tensor"):
        attend(q, randn(3, 3))
    with pytest.raises(TypeError, match="must be Tensor, not list"):
        attend([1.0])


def test_the_math_back_end_has_a_second_derivative(kernels_run):
    q = randn(1, 1, 3, 2, dtype=torch.float64).requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        assert torch.autograd.gradgradcheck(attend, q)
    assert not kernels_run


def test_forward_mode_is_taken(reasons):
    q = randn(2, 5, 4)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q, q)
        ours, theirs = map(forward_ad.unpack_dual, (attend(dual), THEIRS(*[dual] * 3)))
    torch.testing.assert_close(ours.tangent, theirs.tangent)
    assert not reasons


def test_a_masks_tangent_is_passed_on(reasons):
    q, bias = randn(2, 5, 4), randn(5, 5)
    ours = torch.func.jvp(lambda x: attend(q, x), (bias,), (bias,))
    torch.testing.assert_close(ours, torch.func.jvp(lambda x: THEIRS(q, q, q, x), (bias,), (bias,)))
    assert "bias has a tangent" in reasons[0]


@pytest.mark.slow
@pytest.mark.parametrize("refused", [False, True])
def test_a_causal_bias_keeps_its_meaning(kernels_run, refused):
    from torch.nn.attention.bias import causal_lower_right

    q, k = randn(1, 2, 3, 4), randn(1, 2, 7, 4)
    with sdpa_kernel([SDPBackend.MATH] + [SDPBackend.FLASH_ATTENTION] * (not refused)):
        out = functional.scaled_dot_product_attention(q, k, k, causal_lower_right(3, 7))
    torch.testing.assert_close(out, THEIRS(q, k, k, torch.ones(3, 7, dtype=bool).tril(4)))
    assert len(kernels_run) == (not refused)


@pytest.mark.slow
def test_nested_tensors_are_passed_on(reasons):
    rows = [randn(3, 2, 8), randn(5, 2, 8)]
    q = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    torch.testing.assert_close(attend(q).values(), THEIRS(q, q, q).values())
    assert reasons == ["an argument is a NestedTensor"]


def test_modes_and_subclasses_still_see_the_call(kernels_run):
    seen = []

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), named=None):
            seen.append(function)
            return function(*arguments, **named or {})

    class Subclass(torch.Tensor):
        pass

    q = randn(1, 2, 8, 4)
    with Mode():
        attend(q)
    assert (seen[-1], len(kernels_run)) == (functional.scaled_dot_product_attention, 1)
    out = attend(q.as_subclass(Subclass))
    assert type(out) is Subclass
    assert torch.equal(out, THEIRS(q, q, q))


def test_multihead_attention_and_fx_reach_us(kernels_run):
    x = randn(5, 1, 8)
    torch.nn.MultiheadAttention(8, 2)(x, x, x, need_weights=False)
    torch.fx.symbolic_trace(Layer())(x)
    assert len(kernels_run) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "save",
    [
        pytest.param(lambda q: torch.jit.script(Layer()), id="script"),
        pytest.param(lambda q: torch.jit.trace(Layer(), q, check_trace=False), id="trace"),
        *(
            pytest.param(
                lambda q, strict=strict: torch.export.export(Layer(), (q,), strict=strict).module(),
                id=f"export-{strict}",
                marks=pytest.mark.slow,
            )
            for strict in (False, True)
        ),
    ],
)
def test_a_saved_program_does_not_need_anyattn(kernels_run, save):
    q = randn(1, 2, 8, 4)
    assert torch.equal(save(q)(q), THEIRS(q, q, q, is_causal=True))
    assert not kernels_run


@pytest.mark.slow
@pytest.mark.parametrize(("dynamic", "default_device"), [(False, True), (True, False)])
def test_compiled_calls_are_taken(torch_backend, kernels_run, reasons, dynamic, default_device):
    device = torch_backend.device
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for tokens in (8, 11):
        q = randn(2, 3, tokens, 16, device=device).requires_grad_()
        mask = randn(tokens, tokens, device=device) > -1
        with torch.device(device) if default_device else contextlib.nullcontext():
            out = compiled(q, mask)
        wanted = THEIRS(q, q, q, mask)
        gradients = [torch.autograd.grad(x.square().sum(), q) for x in (out, wanted)]
        torch.testing.assert_close((out, gradients[0]), (wanted, gradients[1]), atol=1e-3, rtol=0)
    assert (len(kernels_run), reasons) == (4, [])


@pytest.mark.slow
def test_a_compiled_call_with_no_kernel_is_passed_on(kernels_run, reasons, monkeypatch):
    kind = torch.device("cpu"), torch.float32, 6, 6, False
    monkeypatch.setitem(_every_sdpa._REFUSALS, kind, "as on a GPU")
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for dim in (4, 6):
        q = randn(2, 3, 8, dim)
        torch.testing.assert_close(compiled(q), THEIRS(q, q, q))
    assert (len(kernels_run), reasons) == (1, ["as on a GPU"])


@pytest.mark.slow
def test_context_parallel_gets_pytorchs_function(tmp_path, kernels_run, reasons):
    from torch.distributed.tensor.experimental import context_parallel

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        q = randn(1, 2, 8, 4)
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (1,))
        with context_parallel(mesh, buffers=[q.clone()], buffer_seq_dims=[2]):
            out = attend(q)
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(out, attend(q))
    assert (len(kernels_run), reasons) == (1, ["an argument is a DTensor"])


def test_a_mode_sees_the_arguments_as_they_were_passed():
    class Recording(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is functional.scaled_dot_product_attention:
                return len(args), kwargs
            return function(*args, **kwargs or {})

    q = randn(1, 2, 4, 8)
    with Recording():
        seen = functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    assert seen == (3, {"is_causal": True})


@pytest.mark.parametrize(("rank", "value_dim", "dropout"), [(4, 16, 0.1), (4, 8, 0), (3, 16, 0)])
def test_what_the_math_back_end_would_return_can_be_viewed_and_written(rank, value_dim, dropout):
    q = randn(*(2, 8, 4, 16)[-rank:]).requires_grad_()
    heads_first = q.transpose(-3, -2)
    given = heads_first, heads_first, heads_first[..., :value_dim], None, dropout
    out = functional.scaled_dot_product_attention(*given)
    assert out.stride() == THEIRS(*given).stride()
    out += 1
    out.sum().backward()
    assert q.grad.any()


def test_a_pickle_names_pytorchs_function():
    assert b"anyattn" not in pickle.dumps(functional.scaled_dot_product_attention)

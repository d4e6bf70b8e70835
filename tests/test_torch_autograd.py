"""Gradients through PyTorch's autograd, compilers and transforms."""

import functools
import io

import anyattn
import numpy as np
import pytest
import reference
from backends import arriving, inputs, randn

torch = pytest.importorskip("torch")
same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def leaves(backend, *arguments, dtype=None, **sizes):
    given = inputs(dtype or backend.dtype, *arguments, **sizes)
    return [backend.put(x).requires_grad_() for x in given]


def with_gradients(function, *given):
    """Returns the results, and the gradients of a loss that uses them all."""
    results = function(*given)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum(x.float().nan_to_num(neginf=0).sin().sum() for x in results)
    return results, torch.autograd.grad(loss, [x for x in given if x.requires_grad])


def causal(q, k, v, **options):
    return anyattn.attention(q, k, v, causal=True, **options)


@pytest.mark.parametrize("wanted", ["qkv", "q", "k", "v", "qv"])
def test_only_the_wanted_gradients(torch_backend, wanted):
    q, k, v = inputs(torch_backend.dtype, 70, 90, 4, 2)
    dout, dlse = arriving(q, v), randn((2, 4, 70), "float32")
    every = torch_backend.check_both(q, k, v, dout, dlse, causal=True)[2:]
    given = [
        torch_backend.put(x).requires_grad_(n in wanted)
        for n, x in zip("qkv", (q, k, v), strict=True)
    ]
    results = causal(*given, return_lse=True)
    torch.autograd.backward(results, [torch_backend.put(x) for x in (dout, dlse)])
    for name, leaf, want in zip("qkv", given, every, strict=True):
        assert (leaf.grad is not None) == (name in wanted)
        if name in wanted:
            np.testing.assert_array_equal(torch_backend.get(leaf.grad), want)


def test_against_finite_differences():
    given = [
        torch.tensor(x, requires_grad=True) for x in inputs("float64", 7, 9, 2, 1, 3, batch=())
    ]
    options = {"cu_seqlens_q": [0, 3, 7], "cu_seqlens_k": [0, 4, 9], "return_lse": True}
    assert torch.autograd.gradcheck(functools.partial(causal, **options), given)


def test_a_sum_and_one_tensor_three_times(torch_backend):
    x = inputs(torch_backend.dtype, 50)[0]
    leaf = torch_backend.put(x).requires_grad_()
    anyattn.attention(leaf, leaf, leaf).sum().backward()
    exact, plain = (
        sum(reference.gradients(np.ones_like(x), x, x, x, working=t)) for t in (float, x.dtype)
    )
    reference.assert_accurate(torch_backend.get(leaf.grad), exact, plain, x.dtype.name, factor=3)


def test_autocast(torch_backend):
    given = leaves(torch_backend, 40, dtype="float32")
    want = with_gradients(lambda *x: causal(*(t.bfloat16() for t in x)), *given)
    with torch.autocast(torch_backend.device, torch.bfloat16):
        same(with_gradients(causal, *given), want)
        assert "bfloat16" in anyattn.explain(*given).kernel
        torch.compiler.reset()
        same(
            with_gradients(torch.compile(causal, fullgraph=True, backend="aot_eager"), *given), want
        )


def test_use_deterministic_algorithms_reaches_the_kernels(torch_backend, kernels_run):
    out = causal(*leaves(torch_backend, 8))
    torch.use_deterministic_algorithms(True)
    try:
        out.sum().backward()
    finally:
        torch.use_deterministic_algorithms(False)
    assert ["deterministic" in names for names in kernels_run] == [False, True]


@pytest.mark.parametrize("packed", [False, True])
def test_compiles_whole_with_token_major_views_and_dynamic_shapes(torch_backend, packed):
    def layer(q, k, v, offsets):
        views = [x.transpose(-3, -2) for x in (q * 2, k, v)]
        packing = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": q.shape[-2]}
        out, lse = causal(*views, window=(30, None), scale=0.1, q_offset=k.shape[-2] - 50,
                          return_lse=True, **(packing if packed else {}))  # fmt: skip
        return out.transpose(-3, -2) * 2, lse

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for offsets, stance in ([0, 9, 9, 70], "default"), ([0, 5, 30, 31, 90], "fail_on_recompile"):
        given = leaves(
            torch_backend, offsets[-1], heads=3, value_dim=32, batch=() if packed else (2,)
        )
        given = [x.detach().transpose(-3, -2).contiguous().requires_grad_() for x in given]
        given.append(torch.tensor(offsets, device=torch_backend.device))
        with torch.compiler.set_stance(stance):
            same(with_gradients(compiled, *given), with_gradients(layer, *given))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_loaded_and_trained(torch_backend, strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, lengths):
            return causal(q, k, v, q_lengths=lengths, kv_lengths=lengths)

    lengths = torch.tensor([11, 20], device=torch_backend.device)
    shapes = [{1: torch.export.Dim("tokens")}] * 3 + [None]
    example = (*(x.detach() for x in leaves(torch_backend, 20)), lengths)
    saved = io.BytesIO()
    torch.export.save(
        torch.export.export(Layer(), example, dynamic_shapes=shapes, strict=strict), saved
    )
    given = *leaves(torch_backend, 33), lengths
    same(with_gradients(torch.export.load(saved).module(), *given), with_gradients(Layer(), *given))


@pytest.mark.parametrize("packed", [False, True])
def test_opcheck(torch_backend, packed):
    q, k, v = (
        x.transpose(-2, -3)
        for x in leaves(torch_backend, 6, heads=6, value_dim=8, batch=() if packed else (2,))
    )
    offsets = torch.tensor([0, 2, 6], device=q.device) if packed else None
    options = {"causal": True, "cu_seqlens_q_array": offsets, "cu_seqlens_k_array": offsets}
    out, lse = causal(q, k, v, cu_seqlens_q=offsets, cu_seqlens_k=offsets, return_lse=True)
    torch.library.opcheck(torch.ops.anyattn.forward.default, (q, k, v, None), options)
    given = [x.detach() for x in (out, q, k, v, out, lse, lse)]
    torch.library.opcheck(torch.ops.anyattn.backward.default, (*given, "dq dv"), options)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("axes", [(0, 0, 0, 0), (0, None, None, None), (None, 0, None, 0)], ids=str)
def test_vmap_and_func_grad(torch_backend, axes, packed):
    def loss(q, k, v, index):
        options = (
            {"cu_seqlens_q": index, "cu_seqlens_k": index} if packed else {"kv_starts": index[1]}
        )
        out = causal(q, k, v, **options)
        return out.float().sin().sum(), out

    whole = [x.detach() for x in leaves(torch_backend, 20, batch=(3,) if packed else (3, 2))]
    whole.append(torch.tensor([[0, 5, 20], [0, 0, 18], [2, 9, 20]], device=torch_backend.device))
    given = [x if axis == 0 else x[0] for x, axis in zip(whole, axes, strict=True)]
    each = torch.func.grad(loss, (0, 1, 2), has_aux=True)
    gradients, outs = torch.func.vmap(each, axes)(*given)
    for i in range(3):
        row = [x[i if axis == 0 else 0] for x, axis in zip(whole, axes, strict=True)]
        row[:3] = [x.clone().requires_grad_() for x in row[:3]]
        value, out = loss(*row)
        same((outs[i], *(x[i] for x in gradients)), (out, *torch.autograd.grad(value, row[:3])))

    given[0] = given[0].clone().requires_grad_()
    torch.func.vmap(loss, axes)(*given)[0].sum().backward()
    want = gradients[0] if axes[0] == 0 else gradients[0].sum(0)
    torch.testing.assert_close(given[0].grad, want)


def test_vmap_does_not_take_its_axis_for_tokens():
    x = torch.zeros(5, 2, 8)
    with pytest.raises(ValueError, match="q has 2 axes"):
        torch.func.vmap(anyattn.attention)(x, x, x)


def test_compiled_func_grad_of_parameters():
    q, k, v = (torch.tensor(x, requires_grad=True) for x in inputs("float32", 20))
    each = torch.func.grad(lambda q: causal(q, k, v).sin().sum())
    torch.compiler.reset()
    gradient = torch.compile(each, fullgraph=True, backend="aot_eager")(q)
    same(gradient, each(q))
    with pytest.raises(anyattn.UnsupportedError, match="no second derivative"):
        gradient.sum().backward()


def test_a_hint_read_from_a_tensor_compiles():
    def layer(x, offsets):
        longest = offsets.diff().max().item()
        return causal(x, x, x, cu_seqlens_q=offsets, cu_seqlens_k=offsets, max_seqlen_q=longest)

    given = torch.tensor(inputs("float32", 20, batch=())[0]), torch.tensor([0, 3, 20])
    torch.compiler.reset()
    same(torch.compile(layer, fullgraph=True, backend="aot_eager")(*given), layer(*given))


def test_jit_trace():
    given = [torch.tensor(x, requires_grad=True) for x in inputs("float32", 20)]
    traced = torch.jit.trace(lambda q, k, v: causal(q, k, v), given)
    same(with_gradients(traced, *given), with_gradients(causal, *given))


def test_a_gradient_of_zeros_that_has_no_memory(torch_backend):
    given = leaves(torch_backend, 8)
    causal(*given).sgn().sum().backward()
    assert not any(x.grad.any() for x in given)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(torch_backend, reentrant):
    from torch.utils.checkpoint import checkpoint

    given = leaves(torch_backend, 40)
    checkpoint(causal, *given, use_reentrant=reentrant).float().sin().sum().backward()
    same([x.grad for x in given], with_gradients(causal, *given)[1])


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_training_step_in_a_cuda_graph_follows_its_offsets(torch_cuda, deterministic):
    offsets = torch.tensor([0, 100, 150, 900], device="cuda")

    def step(given):
        options = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "deterministic": deterministic}
        return with_gradients(functools.partial(causal, **options), *given)

    given = leaves(torch_cuda, 900, heads=8, kv_heads=1, batch=())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # in which any wait for the device would fail
        captured = step(given)
    for _ in range(3):
        given[0].data.normal_()
        offsets[1:3] += 170
        graph.replay()
        eager = step([x.detach().requires_grad_() for x in given])
        if deterministic:
            same(captured, eager)
        else:  # the order of dq's sum may vary
            torch.testing.assert_close(captured, eager, rtol=1 / 64, atol=1e-4)


def test_other_derivatives_are_refused(torch_backend):
    q, k, v = leaves(torch_backend, 8)
    (dq,) = torch.autograd.grad(causal(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(anyattn.UnsupportedError, match="no second derivative"):
        dq.sum().backward()
    first = torch.func.grad(lambda q: causal(q, k, v).sum())
    with pytest.raises(anyattn.UnsupportedError, match="no second derivative"):
        torch.func.grad(lambda q: first(q).sum())(q)
    out, lse = causal(q, k, v, return_lse=True)
    with pytest.raises(anyattn.UnsupportedError, match="no second derivative"):
        anyattn.attention_backward(out, q, k, v, out, lse).q.sum().backward()


def test_out_is_refused_under_autodiff(torch_backend):
    q, k, v = leaves(torch_backend, 8)
    with pytest.raises(ValueError, match="out cannot be used under autodiff, and q needs"):
        causal(q, k, v, out=torch.empty_like(q))
    with torch.no_grad():
        same(causal(q, k, v, out=torch.empty_like(q)), causal(q, k, v))


def test_a_changed_input_is_noticed(torch_backend):
    q, k, v = leaves(torch_backend, 8)
    lengths = torch.tensor([3, 8], device=q.device)
    out = anyattn.attention(q, k, v, kv_lengths=lengths)
    lengths += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()

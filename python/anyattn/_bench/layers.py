"""A layer of a model in training, forward or backward. It needs PyTorch."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, ClassVar

from .._api import attention, attention_jvp
from . import libraries
from .contenders import through_autograd
from .formula import TOLERANCE, attend, compare, hidden_keys, require_shape
from .machines import Machine
from .scores import Options
from .workload import (
    FORWARD_PASSES_OF_WORK,
    OURS,
    QUICK,
    Entry,
    Pace,
    Passes,
    Window,
    h100_floor,
    visible_scores,
)

Forward = Callable[..., Any]  # of q, k and v
_SCORES_AT_ONCE = 2**27  # in the check
_SDPA = {"cuDNN": "CUDNN_ATTENTION", "FA2": "FLASH_ATTENTION", "Efficient": "EFFICIENT_ATTENTION"}


@dataclass(frozen=True)
class Layer:
    """Its sequences are of one length."""

    name: str
    q_lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    dim: int
    causal: bool = False
    window: Window = None
    kv_lengths: tuple[int, ...] = ()  # if not `q_lengths`
    v_dim: int | None = None
    latent: int | None = None  # the first elements of a key, which are its value
    sinks: bool = False
    bias: bool = False  # which the batch shares
    reshape_scores: Callable[[Any, Any], object] | None = None  # changes q and k in place
    passes: Passes = "forward"

    pace: ClassVar[Pace] = QUICK
    sets_of_inputs: ClassVar[int] = 1
    tf32: ClassVar[bool] = False

    def __str__(self) -> str:
        return self.name

    @property
    def _keys(self) -> tuple[int, ...]:
        return self.kv_lengths or self.q_lengths

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        """Those of q, k, v unless it is latent, and out."""
        queries, keys = self._token_axes(self.q_lengths), self._token_axes(self._keys)
        q, k = (*queries, self.heads, self.dim), (*keys, self.kv_heads, self.dim)
        v, out = ((*x[:-1], self._value_dim) for x in (k, q))
        return [q, k, out] if self.latent else [q, k, v, out]

    @property
    def _value_dim(self) -> int:
        return self.latent or self.v_dim or self.dim

    @property
    def flops(self) -> float:
        sequences = zip(self.q_lengths, self._keys, strict=True)
        scores = self.heads * sum(visible_scores(*x, self.causal, self.window) for x in sequences)
        width = self.dim + self._value_dim
        return 2 * scores * width * FORWARD_PASSES_OF_WORK[self.passes]

    @property
    def floor(self) -> float:
        traffic = 2 * sum(map(math.prod, self._shapes))
        return h100_floor(self.flops, traffic * (1 if self.passes == "forward" else 2))

    def entries(self, machine: Machine) -> dict[str, Entry]:
        dtype = "float32" if self.tf32 else machine.dtype
        inputs = [machine.randn(shape, dtype) for shape in self._shapes[:-1]]
        dout = None if self.passes == "forward" else machine.randn(self._shapes[-1], dtype)
        if self.reshape_scores:
            self.reshape_scores(*inputs[:2])
        options: Options = {"causal": self.causal, "window": self.window}
        if self.sinks:
            options["sinks"] = machine.randn((self.heads,), dtype)
        if self.bias:
            shape = 1, self.heads, self.q_lengths[0], self._keys[0]
            options["bias"] = machine.randn(shape, dtype)
        expected = functools.cache(functools.partial(self._expected, inputs, dout, options))
        check = functools.partial(self._check, expected, TOLERANCE[machine.dtype])
        given = *inputs, dout
        found = self._contenders(inputs[0], options)
        if self.latent:
            found = {name: functools.partial(self._on_a_view, x) for name, x in found.items()}
            found[OURS] = functools.partial(attention, v=None, v_dim=self.latent, **options)
        return {
            name: Entry(functools.partial(through_autograd, self.passes, forward, *given), check)
            for name, forward in found.items()
        }

    def _on_a_view(self, forward: Forward, q: Any, k: Any) -> Any:
        return forward(q, k, k[..., : self.latent])

    def _token_axes(self, lengths: tuple[int, ...]) -> tuple[int, ...]:
        return len(lengths), max(lengths)

    def _tokens(self, lengths: tuple[int, ...], sequence: int) -> tuple[int | slice, ...]:
        """Return the index of one sequence in an array."""
        return sequence, slice(lengths[sequence])

    def _contenders(self, q: Any, options: Options) -> dict[str, Forward]:
        def sdpa(backend: str, *inputs: Any) -> Any:
            q, k, v = (x.transpose(1, 2) for x in inputs)
            out = libraries.sdpa(backend, q, k, v, self.causal, options.get("bias"))
            return out.transpose(1, 2)

        found: dict[str, Forward] = {OURS: functools.partial(attention, **options)}
        if not self.window and not self.sinks:
            found |= {name: functools.partial(sdpa, backend) for name, backend in _SDPA.items()}
        return found if self.bias else found | self._flash_peers(options)

    def _flash_peers(self, options: Options) -> dict[str, Forward]:
        found = {"FA3": libraries.fa3} if self.passes == "forward" else {}
        found["FA4"] = libraries.fa4
        return {name: functools.partial(peer, **options) for name, peer in found.items()}

    def _expected(
        self, inputs: list[Any], dout: Any, options: Options
    ) -> list[tuple[int, Any, Any]]:
        """Return (which result, index, values) for a key head at each end of the batch."""
        import torch

        found, group = [], self.heads // self.kv_heads
        for sequence, head in (0, 0), (len(self.q_lengths) - 1, self.kv_heads - 1):
            heads = slice(head * group, (head + 1) * group)
            at_q = *self._tokens(self.q_lengths, sequence), heads
            at_k = *self._tokens(self._keys, sequence), slice(head, head + 1)
            places = at_q, at_k, at_k
            leaves = [
                x[at].double().requires_grad_(self.passes != "forward")
                for x, at in zip(inputs, places, strict=False)
            ]
            q, k = leaves[:2]
            sinks, outs = options["sinks"][heads] if self.sinks else None, []
            together = max(1, _SCORES_AT_ONCE // (group * len(k)))
            for rows in torch.arange(len(q), device=q.device).split(together):
                hidden = hidden_keys(rows + len(k) - len(q), len(k), self.causal, self.window)
                bias = options["bias"][0, heads][:, rows] if self.bias else 0
                out = attend(q[rows], k, leaves[-1][..., : self.latent], hidden, bias, sinks)
                if out.requires_grad:
                    out.backward(dout[at_q][rows].double())
                outs.append(out.detach())
            wanted = [torch.cat(outs)] if self.passes == "forward" else [x.grad for x in leaves]
            found += [(i, places[i], want) for i, want in enumerate(wanted)]
        return found

    def _check(self, expected: Callable[[], Any], tolerance: float, result: Any) -> float:
        """A gradient is compared as a whole: with few keys or one large score, a row is noise."""
        errors = []
        for i, at, want in expected():
            if self.passes == "forward":
                require_shape(result, self._shapes[-1])
                errors.append(compare(result[at], want, tolerance))
            else:
                require_shape(result[i], self._shapes[i])
                errors.append(compare(result[i][at].flatten(), want.flatten(), 2 * tolerance))
        return sum(errors) / len(errors)


class Packed(Layer):
    """Its sequences lie end to end."""

    def _token_axes(self, lengths: tuple[int, ...]) -> tuple[int, ...]:
        return (sum(lengths),)

    def _tokens(self, lengths: tuple[int, ...], sequence: int) -> tuple[int | slice, ...]:
        return (slice(*list(pairwise(accumulate(lengths, initial=0)))[sequence]),)

    def _contenders(self, q: Any, options: Options) -> dict[str, Forward]:
        offsets = libraries.offsets_of(self.q_lengths, q)
        theirs: Options = {**options, "packing": libraries.Packing(offsets, max(self.q_lengths))}
        ours = options | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
        ours |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(self.q_lengths))
        return {
            OURS: functools.partial(attention, **ours),
            "FA2": functools.partial(libraries.fa2_packed, **theirs),
            **self._flash_peers(theirs),
        }


class Documents(Packed):
    """Causal documents kept apart by `key_range`, beside the same ones packed."""

    def _contenders(self, q: Any, options: Options) -> dict[str, Forward]:
        offsets = libraries.offsets_of(self.q_lengths, q)
        ranges = offsets[:-1].repeat_interleave(offsets.diff())[None], None

        def ours(q: Any, k: Any, v: Any) -> Any:
            return attention(q[None], k[None], v[None], key_range=ranges, **options).squeeze(0)

        return {OURS: ours, "anyattn packed": super()._contenders(q, options)[OURS]}


class Padded(Layer):
    """Keys whose padding a `mask` hides, beside the same ones with `kv_lengths`."""

    def _contenders(self, q: Any, options: Options) -> dict[str, Forward]:
        import torch

        lengths = libraries.offsets_of(self._keys, q).diff()
        mask = torch.arange(max(self._keys), device=q.device) < lengths[:, None, None, None]
        return {
            OURS: functools.partial(attention, mask=mask, **options),
            "anyattn kv_lengths": functools.partial(attention, kv_lengths=lengths, **options),
        }


class Tf32(Layer):
    """In float32, with TF32 allowed and without."""

    tf32 = True

    def _contenders(self, q: Any, options: Options) -> dict[str, Forward]:
        return {
            OURS: functools.partial(attention, precision="tf32", **options),
            "anyattn float32": functools.partial(attention, precision="float32", **options),
        }


class Jvp(Layer):
    """Forward mode with its primal, beside the forward pass alone."""

    def entries(self, machine: Machine) -> dict[str, Entry]:
        inputs, tangents = (
            [machine.randn(shape, machine.dtype) for shape in self._shapes[:-1]] for _ in range(2)
        )

        def moved(step: float) -> list[tuple[int, Any, Any]]:
            given = [x.double() + step * t.double() for x, t in zip(inputs, tangents, strict=True)]
            return self._expected(given, None, {})

        def differences(step: float = 1e-5) -> list[tuple[int, Any, Any]]:
            pairs = zip(moved(step), moved(-step), strict=True)
            return [(i, at, (a - b) / (2 * step)) for (i, at, a), (_, _, b) in pairs]

        def entry(call: Callable[[], Any], expected: Callable[[], Any]) -> Entry:
            return Entry(
                lambda: call, functools.partial(self._check, expected, TOLERANCE[machine.dtype])
            )

        q, k, v = inputs
        return {
            OURS: entry(
                lambda: attention_jvp(q, k, v, tangents=tangents, causal=self.causal)[1],
                differences,
            ),
            "anyattn forward": entry(
                lambda: attention(q, k, v, causal=self.causal), lambda: moved(0)
            ),
        }

"""JAX, eagerly and under its transformations."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from ... import _core
from ..._info import CPU
from ..._options import DESCALES, FIELDS, from_list
from .. import mapping
from ..base import DIFFERENTIABLE, NO_SLOPE_GRADIENT, NO_TANGENT, Call, Framework, plan_either
from ..layouts import check_out_dtype
from ..merging import Parts, merge_formula, plan_merge
from . import ffi, sharding
from .linear import Linear
from .marker import marked

Arrays = dict[str, Any]

_IMMUTABLE = "attention: out cannot be used with JAX, whose arrays are immutable. Use the result."

# What may be a NumPy array beside JAX's: the options of `attention` and of `append_kv`.
_OPTIONS = (*(field.name for field in FIELDS), "starts", "slots", "cu_seqlens", "cos", "sin")

# The values of JAX's switch that ask for no more than TF32. Left unset, it asks for nothing.
ALLOW_TF32 = (
    *("default", "high", "bfloat16", "tensorfloat32"),
    *("F16_F16_F16", "F16_F16_F32", "BF16_BF16_BF16", "BF16_BF16_F32", "TF32_TF32_F32"),
)


def refuse_learned_slopes(*_: Any) -> NoReturn:
    raise _core.UnsupportedError(NO_SLOPE_GRADIENT.format("Call jax.lax.stop_gradient on"))


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise _core.UnsupportedError(
        "attention: there is no second derivative. Pass the inputs of the inner jax.grad, or the "
        "tangent of jax.jvp, through jax.lax.stop_gradient, or use the plain formula for this term."
    )


def named_for_remat(results: Any) -> Any:
    """A policy that saves this name spares the backward pass from running the forward again."""
    return jax.tree.map(lambda x: checkpoint_name(x, "anyattn"), results)


def _launch(call: Call) -> Arrays:
    """Run any pass, with a rule for vmap and no derivative."""
    ffi.check(call)
    template = call.changed(arrays={})

    @jax.custom_batching.custom_vmap
    def mappable(arrays: Arrays) -> Arrays:
        return sharding.run(template.changed(arrays=arrays))

    @mappable.def_vmap
    def batched(size: int, is_mapped: list[dict[str, bool]], arrays: Arrays) -> tuple[Arrays, Any]:
        mapped = {name: x for name, x in arrays.items() if is_mapped[0][name]}
        if mapping.needs_a_loop(template.changed(arrays=arrays)):
            results = jax.lax.map(lambda x: _launch(template.changed(arrays=arrays | x)), mapped)
        else:
            whole = template.changed(arrays={name: x[None] for name, x in arrays.items()} | mapped)
            results = mapping.run_batched(whole, size, FRAMEWORK, jax.numpy.broadcast_to, _launch)
        return results, dict.fromkeys(results, True)

    final = jax.custom_jvp(lambda arrays: mappable(marked(template.changed(arrays=arrays))))
    final.defjvp(_refuse_second_derivative)
    return dict(final(call.arrays))


def _derivative(settings: dict[str, Any]) -> Linear:
    def forward_mode(saved: Arrays, tangents: Arrays) -> Arrays:
        for name in sorted(tangents.keys() - set("qkv")):
            raise _core.UnsupportedError(NO_TANGENT.format(name))
        given = {f"t{name}": x for name, x in tangents.items()}
        results = _launch(Call(saved | given, settings, ("tout", "tlse")))
        return {name[1:]: x for name, x in results.items()}

    def backward(saved: Arrays, cotangents: Arrays, wanted: tuple[str, ...]) -> Arrays:
        given = {f"d{name}": x for name, x in cotangents.items()}
        arrays = {"dout": jax.numpy.zeros_like(saved["out"])} | saved | given
        results = _launch(Call(arrays, settings, tuple(f"d{name}" for name in wanted)))
        return {name[1:]: x for name, x in results.items()}

    return Linear(("out", "lse"), forward_mode, backward, _refuse_second_derivative)


def _differentiable(call: Call) -> Arrays:
    template = call.changed(arrays={})
    swap = functools.partial(ffi.swapped_if_heads_first, call.settings)

    def differentiate(primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Arrays, Arrays]:
        (arrays,), (given,) = primals, tangents
        perturbed = {name for name, x in given.items() if not isinstance(x, SymbolicZero)}
        if "alibi_slopes" in perturbed:
            refuse_learned_slopes()
        for name in perturbed.intersection(DESCALES):
            raise _core.UnsupportedError(
                f"attention: {name} has no gradient. Call jax.lax.stop_gradient on it."
            )
        results = _differentiable(template.changed(arrays=arrays, results=template.recorded))
        results = swap(named_for_remat(swap(results)))  # as they lie in memory
        found = {name: zero_from_primal(x, symbolic_zeros=True) for name, x in results.items()}
        if given := {name: given[name] for name in DIFFERENTIABLE if name in perturbed}:
            saved = arrays | {name: results[name] for name in ("out", "lse")}
            found |= _derivative(template.settings)(saved, given)
        return {n: results[n] for n in template.results}, {n: found[n] for n in template.results}

    attend = jax.custom_jvp(lambda arrays: _launch(template.changed(arrays=arrays)))
    attend.defjvp(differentiate, symbolic_zeros=True)
    return dict(attend(call.arrays))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def attention(
    arrays: Arrays, settings: tuple[Any, ...], results: tuple[str, ...], out_dtype: str | None
) -> Arrays:
    swap = functools.partial(ffi.swapped_if_heads_first, dict(settings))
    call = Call(swap(sharding.varying_alike(arrays)), dict(settings), results, out_dtype)
    return swap(_launch(call) if call.is_derivative else _differentiable(call))


@functools.partial(jax.jit, static_argnums=1)
def append_kv(arrays: Arrays, settings: tuple[Any, ...]) -> Arrays:
    arrays = sharding.varying_alike(arrays)
    caches = ffi.append(arrays, dict(settings))
    alike = sharding.varying_alike(caches | {"k": arrays["k"]})
    return {name: alike[name] for name in caches}


class Jax(Framework):
    name = "JAX"

    def constant(self, name: str, values: int | Sequence[Any], like: Any) -> Any:
        if isinstance(values, (list, tuple)) and any(
            isinstance(x, jax.core.Tracer) for x in values
        ):
            return jax.numpy.asarray(values)
        return _narrowed(name, from_list(name, values))

    def takes_foreign(self, name: str, array: Any) -> bool:
        return name in _OPTIONS and isinstance(array, np.ndarray)

    def segment_bounds(self, ids: Any) -> tuple[Any, Any]:
        """Unlike a search, a scan takes symbolic sizes, and leaves a sharded batch so."""
        axis, tokens = ids.ndim - 1, ids.shape[-1]
        index = jax.numpy.arange(tokens, dtype="int32")
        starts = jax.numpy.where(ids != jax.numpy.roll(ids, 1, axis), index, 0)
        ends = jax.numpy.where(ids != jax.numpy.roll(ids, -1, axis), index + 1, tokens)
        return jax.lax.cummax(starts, axis), jax.lax.cummin(ends, axis, reverse=True)

    def explain(
        self, call: Call, target: str, backward: bool, heads_first: bool = False
    ) -> _core.Plan:
        call = _prepared(call)
        q = call.arrays["q"]
        device = min(q.devices(), key=lambda d: d.id) if _is_concrete(q) else jax.local_devices()[0]
        where = (CPU, 0) if target else ffi.dlpack_device(device.platform, device.local_hardware_id)
        arguments = ffi.stand_ins(call, where)
        if heads_first:
            arguments |= {name: ffi.swapped_stand_in(call.arrays[name], where) for name in "qkv"}
        return plan_either(arguments, call, target, backward)

    def explain_heads_first(self, call: Call, target: str, backward: bool) -> _core.Plan:
        return self.explain(call, target, backward, heads_first=True)

    def run(self, call: Call) -> Arrays:
        call = _prepared(call)
        if jax.default_matmul_precision.value in ALLOW_TF32:
            call = call.allowing_tf32()
        settings = tuple(call.settings.items())
        return dict(attention(call.arrays, settings, call.results, call.out_dtype))

    def append(self, arrays: Arrays, settings: dict[str, Any]) -> Arrays:
        return dict(append_kv(_from_numpy(arrays), tuple(settings.items())))

    def merge(self, parts: Parts, out: Any, out_dtype: str | None) -> tuple[Any, Any]:
        """XLA fuses the formula, and can differentiate and shard it."""
        if out is not None:
            raise ValueError(_IMMUTABLE)
        usual = parts.outs[0].dtype.name
        if ffi.are_static(parts.by_name().values()):
            plan_merge(parts.mapped(lambda _, x: ffi.stand_in(x, (CPU, 0))), None, out_dtype)
        check_out_dtype(out_dtype, usual)
        out, lse = merge_formula(parts, jax.numpy)
        return out.astype(out_dtype or usual), lse

    def run_heads_first(self, call: Call) -> Arrays:
        """JAX has no views. The axes are swapped under jit, and again at the custom call."""
        return self.run(call.changed(settings=call.settings | {ffi.HEADS_FIRST: True}))


def _narrowed(name: str, wide: np.ndarray[Any, Any]) -> Any:
    """JAX itself would wrap an integer round."""
    narrowed = wide.astype(jax.dtypes.canonicalize_dtype(wide.dtype), copy=False)
    if wide.dtype.kind in "iu" and (narrowed != wide).any():
        raise ValueError(
            f"attention: {name} is {wide.tolist()}; it must fit in {narrowed.dtype}, JAX's widest "
            "integer unless jax_enable_x64 is set."
        )
    return jax.numpy.asarray(narrowed)


def _from_numpy(arrays: Arrays) -> Arrays:
    return {n: _narrowed(n, x) if isinstance(x, np.ndarray) else x for n, x in arrays.items()}


def _prepared(call: Call) -> Call:
    if any(isinstance(x, np.ndarray) for x in call.arrays.values()):
        call = call.changed(arrays=_from_numpy(call.arrays))
    call = _with_seed_in_words(call)
    _check_placement(call)
    return call


def _with_seed_in_words(call: Call) -> Call:
    """A key, or an integer that is an array, becomes two 32-bit words."""
    seed = call.arrays.get("seed")
    if seed is None:
        return call
    if jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        words = jax.random.key_data(seed)
        seed = words if words.shape[-1] == 2 else jax.random.bits(seed, (2,), "uint32")
    elif seed.ndim == 0 and seed.dtype.kind in "iu":
        seed = jax.numpy.stack([seed >> 16 >> 16, seed]).astype("uint32")
    return call.changed(arrays=call.arrays | {"seed": seed})


def _is_concrete(array: Any) -> bool:
    return not isinstance(array, (jax.core.Tracer, jax.ShapeDtypeStruct))


def _check_placement(call: Call) -> None:
    if call.given_out is not None:
        raise ValueError(_IMMUTABLE)
    placed = [(n, x.devices()) for n, x in call.arrays.items() if _is_concrete(x) and x.committed]
    for name, devices in placed[1:]:
        if devices != placed[0][1]:
            raise ValueError(
                f"attention: {name} is on {devices} but {placed[0][0]} is on {placed[0][1]}; all "
                f"arrays must be on one device. Move {name} with jax.device_put."
            )


FRAMEWORK = Jax()

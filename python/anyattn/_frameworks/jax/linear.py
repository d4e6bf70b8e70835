"""A linear function with a transpose of its own, which gives JAX both modes from one rule.

A `custom_vjp` has no forward mode, and JAX can transpose only its own primitives.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

Arrays = dict[str, Any]


@dataclasses.dataclass(eq=False)  # a primitive's parameter must be hashable
class Linear:
    """From tangents of some inputs to those of the results, which are like their residuals."""

    results: tuple[str, ...]
    # Of the residuals and the tangents.
    apply: Callable[[Arrays, Arrays], Arrays] = dataclasses.field(repr=False)
    # Of the residuals, the cotangents that are not zero, and the inputs whose are wanted.
    transpose: Callable[[Arrays, Arrays, tuple[str, ...]], Arrays] = dataclasses.field(repr=False)
    # Stands in for both in any further derivative.
    refuse: Callable[..., Any] = dataclasses.field(repr=False)

    def __call__(self, residuals: Arrays, tangents: Arrays) -> Arrays:
        names = tuple(residuals), tuple(tangents)
        operands = *residuals.values(), *tangents.values()
        values = _linear.bind(*operands, linear=self, names=names, sample=_partitioned_sample())
        return dict(zip(self.results, values, strict=True))


Names = tuple[tuple[str, ...], tuple[str, ...]]


@functools.cache
def _partitioned_sample() -> Any:
    """`apply` is traced only as it is lowered, and its `custom_partitioning` needs the devices.

    JAX supplies those only if it has found such a call beforehand, as it does in this parameter.
    """
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(lambda *_: None, sharding_rule="i -> i")
    return jax.make_jaxpr(identity)(jax.ShapeDtypeStruct((1,), "float32"))


def _named(operands: Sequence[Any], names: Names) -> tuple[Arrays, Arrays]:
    count = len(names[0])
    residuals = dict(zip(names[0], operands[:count], strict=True))
    return residuals, dict(zip(names[1], operands[count:], strict=True))


def _apply(*operands: Any, linear: Linear, names: Names, sample: Any) -> list[Any]:
    results = linear.apply(*_named(operands, names))
    return [results[name] for name in linear.results]


def _types(*operands: Any, linear: Linear, names: Names, sample: Any) -> list[Any]:
    return [_named(operands, names)[0][name] for name in linear.results]


def _transpose(
    cotangents: Any, *operands: Any, linear: Linear, names: Names, sample: Any
) -> list[Any]:
    residuals, tangents = _named(operands, names)
    given = _nonzero(linear.results, cotangents)
    wanted = tuple(name for name, x in tangents.items() if ad.is_undefined_primal(x))
    found = linear.transpose(residuals, given, wanted) if given else {}
    return [*(None for _ in residuals), *(found.get(name) for name in tangents)]


def _nonzero(names: Sequence[str], values: Sequence[Any]) -> Arrays:
    return {n: x for n, x in zip(names, values, strict=True) if type(x) is not ad.Zero}


def _differentiate(
    primals: Any, tangents: Any, *, linear: Linear, names: Names, sample: Any
) -> Any:
    """JAX asks for this even under a stop_gradient, so only its use is refused."""
    results = _linear.bind(*primals, linear=linear, names=names, sample=sample)
    refusal = dataclasses.replace(linear, apply=linear.refuse, transpose=linear.refuse)
    given = _nonzero([str(index) for index in range(len(tangents))], tangents)
    return results, list(refusal(dict(zip(linear.results, results, strict=True)), given).values())


def _batch(
    context: Any, operands: Any, axes: Any, *, linear: Linear, names: Names, sample: Any
) -> Any:
    """The results are all mapped, and so are the residuals that they are like."""
    residuals, tangents = _named(operands, names)
    residual_axes, tangent_axes = _named(axes, names)
    for name in linear.results:
        residuals[name] = batching.bdim_at_front(residuals[name], residual_axes[name], context.size)
        residual_axes[name] = 0

    def transpose(residuals: Arrays, cotangents: Arrays, wanted: tuple[str, ...]) -> Arrays:
        each = jax.vmap(lambda *x: linear.transpose(*x, wanted), (residual_axes, 0))  # type: ignore[call-arg]
        # Unlike a broadcast's transpose, `sum` adds 16-bit numbers in float32.
        return {
            name: x.sum(0)
            if tangent_axes[name] is None
            else jax.numpy.moveaxis(x, 0, tangent_axes[name])
            for name, x in each(residuals, cotangents).items()  # type: ignore[no-untyped-call]
        }

    apply = jax.vmap(linear.apply, (residual_axes, tangent_axes))
    results = dataclasses.replace(linear, apply=apply, transpose=transpose)(residuals, tangents)
    return list(results.values()), [0] * len(results)


_linear = Primitive("anyattn_linear")
_linear.multiple_results = True
_linear.def_impl(_apply)
_linear.def_abstract_eval(_types)
mlir.register_lowering(_linear, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_transposes[_linear] = _transpose
ad.primitive_jvps[_linear] = _differentiate
batching.fancy_primitive_batchers[_linear] = _batch

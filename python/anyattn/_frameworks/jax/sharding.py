"""Calls on sharded arrays."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..._option_kinds import DROPOUT_OFFSETS
from .. import splitting
from ..base import Call
from ..splitting import HEADS, KEY_HEADS, Labels, Split, choose_split, label_axes
from . import ffi


def _rule(labels: Mapping[str, Labels], call: Call) -> str:
    """Return the einsum-like rule by which XLA propagates shardings."""

    def terms(names: Any) -> str:
        return ", ".join(
            " ".join(label or f"{name}{axis}" for axis, label in enumerate(labels[name]))
            for name in sorted(names)  # as JAX flattens a dict
        )

    return f"{terms(call.arrays)} -> {terms(call.results)}"


def _with_shards_offset(call: Call, split: Split) -> Call:
    """Make a shard drop what the whole call would."""
    *batch, _, heads, _ = call.arrays["q"].shape
    first = splitting.first_numbered(call)

    def before(label: str, each: int) -> Any:
        return jax.lax.axis_index(split[label]) * each if split.get(label) else 0

    settings = dict(call.settings)
    given = call.arrays.get(
        "dropout_offset", jax.numpy.asarray([settings.pop(n, 0) for n in DROPOUT_OFFSETS])
    )
    mine = jax.numpy.asarray(
        [before(f"b{first}", math.prod(batch[first:])), before(HEADS, heads), 0, 0]
    )
    return call.changed(arrays=call.arrays | {"dropout_offset": given + mine}, settings=settings)


def _run_shard(labels: Mapping[str, Labels], call: Call, split: Split, mesh: Any) -> dict[str, Any]:
    if call.drops and any(split.values()):
        call = _with_shards_offset(call, split)
    if KEY_HEADS in split:
        results = ffi.custom_call(call)
    else:  # several devices share each key head, and each holds them all
        sharers = splitting.devices(mesh.shape, split[HEADS]) // call.arrays["k"].shape[-2]
        head = jax.lax.axis_index(split[HEADS]) // sharers
        mine = {
            name: jax.lax.dynamic_slice_in_dim(call.arrays[name], head, 1, axis)
            for name, axis in splitting.key_head_axes(labels).items()
        }
        results = ffi.custom_call(call.changed(arrays=call.arrays | mine))
        for name in results.keys() & {"dk", "dv"}:
            zeros = jax.numpy.zeros_like(call.arrays[name[1:]])
            results[name] = jax.lax.dynamic_update_slice_in_dim(zeros, results[name], head, -2)
    for name in sorted(results.keys() & {"dk", "dv", "dbias", "dsinks"}):
        own = {axis for label in labels[name] for axis in split.get(label, ())}
        if shared := tuple(sorted(set(splitting.splitting_axes(split)) - own)):
            results[name] = jax.lax.psum(results[name], shared)
    return results


def _shardings(
    labels: Mapping[str, Labels], names: Any, split: Split, mesh: Any
) -> dict[str, NamedSharding]:
    return {
        name: NamedSharding(mesh, PartitionSpec(*(split.get(x) or None for x in labels[name])))
        for name in names
    }


def _decoded(array: Any, context: Any) -> NamedSharding:
    """Name the mesh axes of an operand that XLA describes only by its devices.

    JAX tells `partition` of no mesh if none of the program's arguments is on one. A misread spec
    would cost only a reshard.
    """
    shards = array.sharding.devices_indices_map(array.shape)
    sizes = {"devices": len(shards)} if context.empty else context.shape
    mesh = Mesh(np.array(list(shards)).reshape(*sizes.values()), tuple(sizes))
    spec: list[list[tuple[int, str]]] = [[] for _ in array.shape]
    for name in (name for name, size in sizes.items() if size > 1):
        neighbour = mesh.devices[tuple(int(other == name) for other in sizes)]
        for axes, part in zip(spec, shards[neighbour], strict=True):
            if part.start:
                axes.append((-part.start, name))  # the longest step is the major axis
                break
    return NamedSharding(mesh, PartitionSpec(*(tuple(n for _, n in sorted(x)) for x in spec)))


def _partitioned(call: Call) -> dict[str, Any]:
    labels = label_axes(call)
    template = call.changed(arrays={})  # the compiler keeps these callbacks, so they hold no tracer
    context = jax.sharding.get_abstract_mesh()

    def partition(mesh: Any, operands: tuple[dict[str, Any]], results: Any) -> Any:
        (arrays,) = operands
        given = {
            n: _decoded(arrays[n], context) if mesh.empty else arrays[n].sharding for n in "qk"
        }
        mesh, specs = given["q"].mesh, {name: tuple(x.spec) for name, x in given.items()}
        split = choose_split(labels, template.changed(arrays=arrays), specs, mesh.shape)
        return (
            mesh,
            lambda shards: _run_shard(labels, template.changed(arrays=shards), split, mesh),
            _shardings(labels, results, split, mesh),
            (_shardings(labels, arrays, split, mesh),),
        )

    def whole(arrays: dict[str, Any]) -> dict[str, Any]:
        return ffi.custom_call(template.changed(arrays=arrays))

    launch: Any = whole
    if not context.manual_axes:  # under shard_map, XLA names no mesh
        launch = custom_partitioning(whole)
        launch.def_partition(
            partition,
            sharding_rule=_rule(labels, call),
            infer_sharding_from_operands=lambda *x: partition(*x)[2],  # the same, for GSPMD
        )

    # A mesh's explicit axes are part of an array's type, so the results' must be given.
    typed = {name: jax.typeof(x).sharding for name, x in call.arrays.items()}
    mesh = next((x.mesh for x in typed.values() if x.mesh.explicit_axes), None)
    if mesh is None:
        return dict(launch(call.arrays))
    if call.is_derivative:
        wanted = {name: NamedSharding(mesh, typed[name[1:]].spec) for name in call.results}
    else:
        usual = label_axes(call.changed(settings=call.settings | {"dropout": 0.0}))
        split = choose_split(usual, call, {name: x.spec for name, x in typed.items()}, mesh.shape)
        wanted = _shardings(usual, call.results, split, mesh)
    automatic = jax.sharding.auto_axes(launch, axes=mesh.explicit_axes, out_sharding=wanted)
    return dict(automatic(call.arrays))


def run(call: Call) -> dict[str, Any]:
    """Run a call that XLA may split between devices. Its arrays must vary alike."""
    results = varying_alike(_partitioned(call) | {"q": call.arrays["q"]})
    return {name: results[name] for name in call.results}


def varying_alike(arrays: dict[str, Any]) -> dict[str, Any]:
    """Under shard_map, make all the arrays vary along the same mesh axes.

    JAX then sums the gradient of one that several devices share.
    """
    varying = {name: _varying_axes(x) for name, x in arrays.items()}
    everywhere = frozenset().union(*varying.values())
    return {name: _vary(x, tuple(sorted(everywhere - varying[name]))) for name, x in arrays.items()}


def _varying_axes(array: Any) -> frozenset[str]:
    kind = jax.typeof(array)
    return frozenset(
        kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma
    )


def _vary(array: Any, axes: tuple[str, ...]) -> Any:
    if not axes:
        return array
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(array, axes, to="varying")
    return jax.lax.pvary(array, axes)  # type: ignore[attr-defined]  # an older JAX's name

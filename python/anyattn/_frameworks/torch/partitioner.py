"""What `torch.compile`'s min-cut partitioner must know of the forward operators.

Under an `activation_memory_budget` below 1, the partitioner recomputes in the backward pass
whatever is not on its lists of costly and of random operators. Attention is on neither, nor is
`randint`, and a seed that is drawn again gives the backward pass another dropout mask.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy

from . import flops, ops

_OPERATORS = ops.forward, ops.forward_with_max


def _trace_forward(mode: Any, operator: Any, *arguments: Any) -> Any:
    results = mode.__torch_dispatch__(operator, *arguments)
    flops.declare()
    if not mode.pre_dispatch:  # an exported program is traced again when it is compiled
        _declare_cost()
        node = next(x for x in reversed(mode.tracer.graph.nodes) if x.target is operator)
        if seed := ops.forward_call(*node.args).arrays.get("seed"):
            for draw in _random_sources(seed):
                _draw_once(draw)
    return results


@functools.cache
def _declare_cost() -> None:
    """List the operator beside PyTorch's own attention. The import loads the compiler."""
    from torch._functorch import partitioners

    usual_lists = partitioners.get_default_op_list

    def lists() -> Any:
        found = usual_lists()
        found.compute_intensive_ops.update(x.overloadpacket for x in _OPERATORS)
        return found

    partitioners.get_default_op_list = lists


def _random_sources(seed: Node) -> list[Node]:
    """Return the nearest random operators that the seed comes from, ours or the caller's."""
    draws, seen, waiting = [], {seed}, [seed]
    while waiting:
        node = waiting.pop()
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            draws.append(node)
        else:
            waiting += [x for x in node.all_input_nodes if x not in seen]
            seen.update(node.all_input_nodes)
    return draws


def _draw_once(draw: Node) -> None:
    annotations = draw.meta.get("custom", {})
    budget = torch._functorch.config.activation_memory_budget
    if annotations.get("_region_activation_memory_budget", budget) > 0:
        draw.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return
    # A budget of 0 saves nothing but the generator's state at each draw that is marked like this.
    draw.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
    if draw.target is torch.ops.aten.randint.low:  # Inductor's replacement would lose the mark
        draw.target = torch.ops.aten.randint.low_generator
        draw.update_kwarg("generator", None)


for _operator in _OPERATORS:
    torch.library.register_torch_dispatch(_operator, ProxyTorchDispatchMode, _trace_forward)

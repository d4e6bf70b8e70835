"""Models whose tokens depend on attention's results at left padding, as RecurrentGemma's do.

A query there sees no key. anyattn gives it zeros, and "eager" the mean of the values. That matters
only if a layer beside attention runs along the tokens without being told of the padding. In
transformers each such layer, a recurrence too, has a convolution over the tokens.
"""

from __future__ import annotations

import dis
import functools
import inspect

from torch.nn import Conv1d, Module, ModuleList

ATTENTION_LAYERS: set[type] = set()  # the classes that must give what "eager" does at padding


def find_readers_of_padding(model: Module, attention_layers: list[Module]) -> None:
    attending = set(attention_layers)
    for stack in model.modules():
        if isinstance(stack, ModuleList) and any(map(_mixes_in_padding, stack.modules())):
            ATTENTION_LAYERS.update(type(x) for x in stack.modules() if x in attending)


def _mixes_in_padding(layer: Module) -> bool:
    convolves = any(isinstance(x, Conv1d) and x.kernel_size[0] > 1 for x in layer.children())
    return convolves and not _reads_a_mask(type(layer))  # type: ignore[arg-type]


@functools.cache
def _reads_a_mask(kind: type[Module]) -> bool:
    steps = dis.get_instructions(inspect.unwrap(kind.forward))
    return any(x.opname.startswith("LOAD_") and "mask" in x.argrepr for x in steps)

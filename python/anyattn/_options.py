"""The table of `attention`'s options, and what is derived from it."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NoReturn, TypedDict, TypeVar, get_type_hints

import numpy as np

from . import _option_kinds as kinds
from ._values import wrong_type

Function = TypeVar("Function", bound=Callable[..., Any])
Integers = int | Sequence[Any] | Any  # the last is an array
Precision = Literal["float32", "tf32"]


class Options(TypedDict, total=False):
    """Each option's type and kind. A new one goes last: exported programs store this order."""

    scale: Annotated[float | None, kinds.NUMBER]
    causal: Annotated[bool, kinds.FLAG]
    q_offset: Annotated[Integers | None, kinds.INTEGER_OR_ARRAY]
    window: Annotated[tuple[int | None, int | None] | None, kinds.WINDOW]
    q_lengths: Annotated[Integers | None, kinds.integers()]
    kv_lengths: Annotated[Integers | None, kinds.integers()]
    kv_starts: Annotated[Integers | None, kinds.integers()]
    cu_seqlens_q: Annotated[Integers | None, kinds.CU_SEQLENS]
    cu_seqlens_k: Annotated[Integers | None, kinds.CU_SEQLENS]
    max_seqlen_q: Annotated[int | None, kinds.HINT]
    max_seqlen_k: Annotated[int | None, kinds.HINT]
    deterministic: Annotated[bool, kinds.FLAG]
    chunk: Annotated[int | None, kinds.INTEGER]
    key_range: Annotated[tuple[Integers | None, Integers | None] | None, kinds.KEY_RANGE]
    bias: Annotated[Any, kinds.array("heads", "queries", "keys")]
    mask: Annotated[Any, kinds.array("heads", "queries", "keys")]
    softcap: Annotated[float | None, kinds.NUMBER]
    alibi_slopes: Annotated[Sequence[float] | Any, kinds.REAL_PER_HEAD]
    sinks: Annotated[Sequence[float] | Any, kinds.REAL_PER_HEAD]
    dropout: Annotated[float, kinds.RATE]
    seed: Annotated[int | Any, kinds.SEED]
    dropout_offset: Annotated[Sequence[int] | Any, kinds.DROPOUT_OFFSET]
    precision: Annotated[Precision | None, kinds.PRECISION]
    page_table: Annotated[Integers | None, kinds.integers("pages")]
    num_splits: Annotated[int | None, kinds.INTEGER]
    q_descale: Annotated[float | Any, kinds.DESCALE]
    k_descale: Annotated[float | Any, kinds.DESCALE]
    v_descale: Annotated[float | Any, kinds.DESCALE]
    batch_invariant: Annotated[bool, kinds.FLAG]
    draft_mask: Annotated[Any, kinds.array("queries", "last keys")]
    v_dim: Annotated[int | None, kinds.INTEGER]
    indices: Annotated[Integers | None, kinds.integers("query blocks", "lists", "entries")]
    block_size: Annotated[tuple[int, int], kinds.BLOCK_SIZE]
    sm_margin: Annotated[int | None, kinds.INTEGER]


KINDS: dict[str, kinds.Kind] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Options, include_extras=True).items()
}
# What the adapters and the bindings pass by name, in the order of PyTorch's schema.
FIELDS = tuple(
    field._replace(name=field.name or name) for name, kind in KINDS.items() for field in kind.fields
)
# The arrays whose first axes broadcast to [*batch], and the axes that follow those.
AFTER_BATCH = {field.name: field.after_batch for field in FIELDS if field.after_batch is not None}
DESCALES, OFFSETS, REALS = (
    tuple(name for name in KINDS if KINDS[name] is kind)
    for kind in (kinds.DESCALE, kinds.CU_SEQLENS, kinds.REAL_PER_HEAD)
)
_PARSERS = {name: kind.parse for name, kind in KINDS.items()}
_FOREIGN_NAMES = {
    "is_causal": "causal=True, q_offset=0",
    "softmax_scale": "scale",
    "sm_scale": "scale",
    "window_size": "window",
    "local_window_size": "window",
    "query_seq_lengths": "q_lengths",
    "key_value_seq_lengths": "kv_lengths",
    "seqused_q": "q_lengths",
    "seqused_k": "kv_lengths",
    "cache_seqlens": "kv_lengths",
    "cache_leftpad": "kv_starts",
    "block_table": "page_table",
    "attn_mask": "mask (for booleans) or bias",
    "attention_mask": "mask (for booleans) or bias",
    "attn_bias": "bias",
    "dropout_p": "dropout",
    "dropout_rate": "dropout",
    "attention_chunk": "chunk",
    "logits_soft_cap": "softcap",
    "s_aux": "sinks",
    "learnable_sink": "sinks",
    "block_indices": "indices",
    "gather_kv_indices": "indices",
    "return_max_logits": "return_max",
    "head_dim_v": "v_dim",
}


def shows_options(function: Function) -> Function:
    """Spell `**options` out in the signature that `help` and notebooks show."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    for name, kind in KINDS.items():
        named.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=kind.default))
    function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
    return function


def split(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options that were set: the plain numbers, and those that are to be arrays."""
    settings: dict[str, Any] = {}
    arrays: dict[str, Any] = {}
    for name, value in options.items():
        if name not in _PARSERS:
            _refuse_name(name)
        if value is not None:
            _PARSERS[name](name, value, settings, arrays)
    return settings, arrays


def from_list(name: str, values: int | Sequence[Any]) -> np.ndarray[Any, Any]:
    """Return an option's numbers as float64 or int64."""
    what = "numbers" if name in REALS else "integers"
    try:
        array = np.asarray(values)
    except (ValueError, TypeError) as error:
        raise ValueError(f"attention: {name} must be a regular list of {what}: {error}") from None
    if array.size > 0 and array.dtype.kind not in ("if" if name in REALS else "i"):
        raise wrong_type(name, values, f"64-bit {what}")
    return array.astype(np.float64 if name in REALS else np.int64)


def _refuse_name(name: str) -> NoReturn:
    close = difflib.get_close_matches(name, KINDS, n=1)
    meant = _FOREIGN_NAMES.get(name, close[0] if close else None)
    advice = f"Did you mean {meant}?" if meant else f"The options are {', '.join(KINDS)}."
    raise TypeError(f"attention: unexpected keyword argument {name!r}. {advice}")

"""Spells a function's signature as a schema. torch's `infer_schema` makes every int a SymInt."""

import functools
import string
import types
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Union, get_args, get_origin

import torch
from torch import Tensor

# An int that tracers may leave symbolic, and a tensor that the operator writes to.
SymInt = Annotated[int, "SymInt"]
Written = Annotated[Tensor, "Tensor(!)"]
# Results that are one of the `Written` arguments.
FirstWritten = Annotated[Tensor, "Tensor(a!)"]
SecondWritten = Annotated[Tensor, "Tensor(b!)"]
ThirdWritten = Annotated[Tensor, "Tensor(c!)"]

_NAMES = {None: "()", torch.device: "Device", torch.dtype: "ScalarType"}


def signature(function: Callable[..., Any]) -> str:
    """Gives all of a function's schema but the name.

    Parameters but `ops` must be positional and annotated.
    """
    hints = dict(function.__annotations__)
    hints.pop("ops", None)
    result = _spell(hints.pop("return"))
    defaults = dict(zip(reversed(hints), reversed(function.__defaults__ or ()), strict=False))
    arguments = ", ".join(
        f"{_spell(hint)} {name}" + (f"={defaults[name]!r}" if name in defaults else "")
        for name, hint in hints.items()
    )
    for alias_set in string.ascii_lowercase[: arguments.count("(!)")]:
        arguments = arguments.replace("(!)", f"({alias_set}!)", 1)
    return f"({arguments}) -> {result}"


@functools.cache
def _spell(hint: Any) -> str:
    """Gives the schema's word for a type annotation."""
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return str(parts[1])
    if origin in (Union, types.UnionType):
        (kind,) = set(parts) - {type(None)}
        return f"{_spell(kind)}?"
    if origin in (list, Sequence):
        return f"{_spell(parts[0])}[]"
    if origin is tuple:
        return f"({', '.join(map(_spell, parts))})"
    return _NAMES.get(hint) or str(hint.__name__)

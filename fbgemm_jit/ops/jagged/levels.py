"""Checks the levels of a jagged tensor, and copies it to and from its dense form.

Each of a list of offsets divides the segments of the next, and the last divides rows. The dense
form has an axis for the outermost segments and one for each level, which may cut segments short.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import checks, shortcut
from fbgemm_jit.ops.checks import require
from fbgemm_jit.ops.gradients import any_requires_grad
from fbgemm_jit.ops.launch import Integers, Operation, empty, has_no_data, read_size, run
from fbgemm_jit.ops.segments import SHARED_MESSAGES, fill_pattern
from fbgemm_jit.runtime.dispatch import may_skip_dispatcher

# The shared ones, but that an offset's bound is named.
OFFSET_MESSAGES = (*SHARED_MESSAGES[:3], SHARED_MESSAGES[3] + ", {limit}", *SHARED_MESSAGES[4:])
_COPY_LEVEL = Operation("steps", "padding", "CopyLevel", OFFSET_MESSAGES)

# The name of some offsets, those, and how many segments they bound.
Level = tuple[str, Tensor, int]


def level(name: str, offsets: Tensor, device: torch.device) -> Level:
    """Checks one level's offsets, and gives their name, the tensor and the number of segments."""
    offsets = checks.offsets(name, offsets, device)
    return name, offsets, offsets.numel() - 1


def levels_of(name: str, offsets: list[Tensor], device: torch.device) -> list[Level]:
    """Checks the offsets of all levels of a jagged tensor."""
    require(len(offsets) > 0, "{} is an empty list, but needs a tensor for each level", name)
    return [level(f"{name}[{i}]", tensor, device) for i, tensor in enumerate(offsets)]


def _limit_of(inner: Level) -> tuple[str, int]:
    """Gives the name and the value of the bound that a level puts on the offsets outside it."""
    return f"the number of segments in {inner[0]}", inner[2]


def check_dense_form(name: str, shape: Sequence[int], levels: list[Level]) -> None:
    """Checks that a shape can be the dense form of a jagged tensor with these levels."""
    if len(shape) <= len(levels):
        raise InputError(
            f"{name} has shape {list(shape)}, but needs an axis for the segments and one for each "
            f"of {len(levels)} levels of offsets"
        )
    offsets_name, _, segments = levels[0]
    message = "{} has {} segments, but {} has {}"
    require(shape[0] == segments, message, name, shape[0], offsets_name, segments)


def forward_for(
    ops: Any, function: Callable[..., Tensor], *tensors: Tensor
) -> Callable[..., Tensor]:
    """Gives the function, or the operator of its name if torch has a stake in these tensors."""
    is_direct = may_skip_dispatcher(*tensors) and not any_requires_grad(*tensors)
    if is_direct and not tensors[0].is_conj():
        return function
    return getattr(ops, function.__name__)  # type: ignore[no-any-return]


def padded(
    name: str, values: Tensor, levels: list[Level], lengths: Sequence[int], fill: float
) -> Tensor:
    """Copies a jagged tensor to its dense form. Tensors have to be as `checks` gives them."""
    rows, *row_shape = values.shape
    slots = levels[0][2]
    result = empty(values, (slots, *lengths, *row_shape))
    if has_no_data(result):
        return result
    # For each of the dense form's segments at a level, the jagged one that it holds, or -1.
    sources = None
    for i, inner in enumerate(levels[1:]):
        chosen = values.new_empty(slots, lengths[i], dtype=torch.int64)
        numbers = torch.arange(inner[2], device=values.device)
        _copy(True, levels[i], _limit_of(inner), slots, lengths[i], sources, numbers, chosen, 8, -1)
        sources, slots = chosen, chosen.numel()
    row_bytes = math.prod(row_shape) * values.itemsize
    limit, pattern = (f"the length of {name}", rows), fill_pattern(fill, values.dtype)
    _copy(True, levels[-1], limit, slots, lengths[-1], sources, values, result, row_bytes, pattern)
    return result


def unpadded(name: str, dense: Tensor, levels: list[Level], limit: tuple[str, int]) -> Tensor:
    """Copies a dense tensor to jagged rows, with zeros for those that are cut.

    `limit` is the name and the value of their number.
    """
    shape, depth = tuple(dense.shape), len(levels)
    check_dense_form(name, shape, levels)
    require(limit[1] >= 0, "{} is {}, but cannot be negative", *limit)
    slots, row_shape = shape[0], shape[depth + 1 :]
    result = empty(dense, (limit[1], *row_shape))
    if has_no_data(result):
        return result
    # For each jagged segment at a level, the dense form's one that holds it, or -1.
    sources = None
    for i, inner in enumerate(levels[1:]):
        chosen = dense.new_empty(inner[2], dtype=torch.int64)
        numbers = torch.arange(slots * shape[i + 1], device=dense.device)
        inner_limit = _limit_of(inner)
        _copy(False, levels[i], inner_limit, slots, shape[i + 1], sources, numbers, chosen, 8, -1)
        sources, slots = chosen, numbers.numel()
    row_bytes = math.prod(row_shape) * dense.itemsize
    _copy(False, levels[-1], limit, slots, shape[depth], sources, dense, result, row_bytes, 0)
    return result


def _copy(
    to_dense: bool,
    level: Level,
    limit: tuple[str, int],
    slots: int,
    length: int,
    sources: Tensor | None,
    source: Tensor,
    target: Tensor,
    row_bytes: int,
    fill: int,
) -> None:
    """Copies one level's rows to their dense form, or from it."""
    (name, offsets, segments), (limit_name, rows) = level, limit
    layout = segments, Integers(offsets), rows, slots, length, to_dense, row_bytes, fill, sources
    run(_COPY_LEVEL, target, source, *layout, target, offsets=name, limit=limit_name)


def padded_quickly(values: Tensor, offsets: Tensor, length: int, fill: float) -> Tensor | None:
    """Does `padded` for one level in less Python, or gives None for any unusual call."""
    head = shortcut.head(values, offsets)
    if not (head and length >= 0 and 0 < (dims := values.ndim) <= 2):
        return None
    slots, row_bytes, pattern = head[1], values.itemsize, fill_pattern(fill, values.dtype)
    if dims == 1:
        rows, result = values.numel(), values.new_empty(slots, length)
    else:
        rows, width = values.shape
        row_bytes, result = row_bytes * width, values.new_empty(slots, length, width)
    return shortcut.attempt(
        _COPY_LEVEL, result, *head, rows, slots, length, 1, row_bytes, pattern, 0
    )


def unpadded_quickly(dense: Tensor, offsets: Tensor, rows: int | None) -> Tensor | None:
    """Does `unpadded` for one level in less Python, or gives None for any unusual call."""
    head = shortcut.head(dense, offsets)
    if not (head and dense.ndim == 3):
        return None
    slots, length, width = dense.shape
    rows = read_size(offsets) if rows is None else rows
    if rows < 0 or slots != head[1]:
        return None
    result, row_bytes = dense.new_empty(rows, width), width * dense.itemsize
    return shortcut.attempt(_COPY_LEVEL, result, *head, rows, slots, length, 0, row_bytes, 0, 0)

"""Copies jagged tensors to and from their dense form.

Each of a list of offsets divides the segments of the next, and the last divides rows. The dense
form has an axis for the outermost segments and one for each level, which may cut segments short.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.errors import InputError
from fbgemm_jit.ops import checks
from fbgemm_jit.ops.checks import require
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.launch import Integers, Operation, empty, has_no_data, read_size, run
from fbgemm_jit.ops.segments import SHARED_MESSAGES, fill_pattern

# The shared ones, but that an offset's bound is named.
OFFSET_MESSAGES = (*SHARED_MESSAGES[:3], SHARED_MESSAGES[3] + ", {limit}", *SHARED_MESSAGES[4:])
_COPY_LEVEL = Operation("steps", "padding", "CopyLevel", OFFSET_MESSAGES)

# The name of some offsets, those, and how many segments they bound.
Level = tuple[str, Tensor, int]


def level(name: str, offsets: Tensor, device: torch.device) -> Level:
    offsets = checks.dense(name, offsets, device, 1, checks.INTEGERS)
    segments = offsets.numel() - 1
    require(segments >= 0, "{} is empty, but needs one entry more than there are segments", name)
    return name, offsets, segments


def levels_of(name: str, offsets: list[Tensor], device: torch.device) -> list[Level]:
    require(len(offsets) > 0, "{} is an empty list, but needs a tensor for each level", name)
    return [level(f"{name}[{i}]", tensor, device) for i, tensor in enumerate(offsets)]


def check_dense_form(name: str, shape: Sequence[int], levels: list[Level]) -> None:
    if len(shape) <= len(levels):
        raise InputError(
            f"{name} has shape {list(shape)}, but needs an axis for the segments and one for each "
            f"of {len(levels)} levels of offsets"
        )
    offsets_name, _, segments = levels[0]
    message = "{} has {} segments, but {} has {}"
    require(shape[0] == segments, message, name, shape[0], offsets_name, segments)


def call_forward(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Calls the operator of the function's name, directly if no tracer or gradient has a stake."""
    is_watched = torch._C._any_requires_grad(*arguments) or torch._C._len_torch_dispatch_stack()
    if is_watched or type(arguments[0]) is not Tensor:
        function = getattr(torch.ops.fbgemm_jit, function.__name__)
    return function(*arguments)


def padded(
    name: str, values: Tensor, levels: list[Level], lengths: Sequence[int], fill: float
) -> Tensor:
    """The dense form. Tensors have to be as `checks` gives them."""
    rows, *row_shape = values.shape
    slots = levels[0][2]
    result = empty(values, (slots, *lengths, *row_shape))
    if has_no_data(result):
        return result
    # For each of the dense form's segments at a level, the jagged one that it holds, or -1.
    sources = None
    for i, (inner_name, _, inner) in enumerate(levels[1:]):
        chosen = values.new_empty(slots, lengths[i], dtype=torch.int64)
        numbers = torch.arange(inner, device=values.device)
        limit = f"the number of segments in {inner_name}", inner
        _copy(True, levels[i], limit, slots, lengths[i], sources, numbers, chosen, 8, -1)
        sources, slots = chosen, chosen.numel()
    row_bytes = math.prod(row_shape) * values.itemsize
    limit, pattern = (f"the length of {name}", rows), fill_pattern(fill, values.dtype)
    _copy(True, levels[-1], limit, slots, lengths[-1], sources, values, result, row_bytes, pattern)
    return result


def unpadded(name: str, dense: Tensor, levels: list[Level], limit: tuple[str, int]) -> Tensor:
    """The jagged rows, with zeros for those that are cut. `limit` is their number and its name."""
    shape, depth = tuple(dense.shape), len(levels)
    check_dense_form(name, shape, levels)
    require(limit[1] >= 0, "{} is {}, but cannot be negative", *limit)
    slots, row_shape = shape[0], shape[depth + 1 :]
    result = empty(dense, (limit[1], *row_shape))
    if has_no_data(result):
        return result
    # For each jagged segment at a level, the dense form's one that holds it, or -1.
    sources = None
    for i, (inner_name, _, inner) in enumerate(levels[1:]):
        chosen = dense.new_empty(inner, dtype=torch.int64)
        numbers = torch.arange(slots * shape[i + 1], device=dense.device)
        inner_limit = f"the number of segments in {inner_name}", inner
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
    (name, offsets, segments), (limit_name, rows) = level, limit
    layout = int(to_dense), segments, slots, length, Integers(offsets), rows, sources
    run(
        _COPY_LEVEL,
        target,
        *layout,
        source,
        target,
        row_bytes,
        fill,
        offsets=name,
        limit=limit_name,
    )


def _padding_gradient(
    grad: Tensor, offsets: Tensor | list[Tensor], values_shape: torch.Size
) -> dict[str, Any]:
    levels = offsets if isinstance(offsets, list) else [offsets]
    unpad = torch.ops.fbgemm_jit.jagged_to_padded_dense_backward
    return {"values": unpad(grad, levels, values_shape[0])}


def _padded_like(grad: Tensor, offsets: list[Tensor], shape: torch.Size) -> Any:
    return torch.ops.fbgemm_jit.jagged_to_padded_dense(grad, offsets, shape[1 : len(offsets) + 1])


_PADDING = (
    "(Tensor values, Tensor[] offsets, SymInt[] max_lengths, float padding_value=0.) -> Tensor"
)


@operator(f"jagged_to_padded_dense{_PADDING}", gradient=_padding_gradient)
@operator(f"jagged_to_padded_dense_forward{_PADDING}", gradient=_padding_gradient)
def jagged_to_padded_dense(
    values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding_value: float = 0.0
) -> Tensor:
    """Gives the dense form of a jagged tensor, each level cut or padded to its `max_lengths`."""
    device = values.device
    levels = levels_of("offsets", offsets, device)
    message = "max_lengths is {}, but offsets has {} levels"
    require(len(max_lengths) == len(levels), message, max_lengths, len(levels))
    for length in max_lengths:
        require(length >= 0, "max_lengths has {}, but a length cannot be negative", length)
    values = checks.rows("values", values, device)
    return padded("values", values, levels, max_lengths, padding_value)


@operator(
    "jagged_to_padded_dense_backward(Tensor grad_output, Tensor[] offsets, SymInt total_L) "
    "-> Tensor",
    gradient=lambda grad, offsets, grad_output_shape: {
        "grad_output": _padded_like(grad, offsets, grad_output_shape)
    },
)
def jagged_to_padded_dense_backward(
    grad_output: Tensor, offsets: list[Tensor], total_L: int
) -> Tensor:
    """Gives the gradient of the `total_L` rows that `jagged_to_padded_dense` padded."""
    device = grad_output.device
    grad = checks.dense("grad_output", grad_output, device)
    return unpadded(
        "grad_output", grad, levels_of("offsets", offsets, device), ("total_L", total_L)
    )


def _pad_one_level(dims: int, values: Tensor, offsets: Tensor, length: int, fill: int) -> Tensor:
    device = values.device
    require(length >= 0, "max_sequence_length is {}, but cannot be negative", length)
    values = checks.dense("values", values, device, dims)
    return padded("values", values, [level("offsets", offsets, device)], [length], fill)


@operator(
    "jagged_1d_to_dense(Tensor values, Tensor offsets, SymInt max_sequence_length, "
    "int padding_value) -> Tensor",
    gradient=_padding_gradient,
)
def jagged_1d_to_dense(
    values: Tensor, offsets: Tensor, max_sequence_length: int, padding_value: int
) -> Tensor:
    """Gives a row for each segment of a vector, cut or padded to `max_sequence_length`."""
    return _pad_one_level(1, values, offsets, max_sequence_length, padding_value)


@operator(
    "jagged_2d_to_dense(Tensor values, Tensor offsets, SymInt max_sequence_length) -> Tensor",
    gradient=_padding_gradient,
)
def jagged_2d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: int) -> Tensor:
    """Gives a matrix for each segment of rows, cut or zero-padded to `max_sequence_length`."""
    return _pad_one_level(2, values, offsets, max_sequence_length, 0)


_UNPADDING = "(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None)"


@operator(
    f"dense_to_jagged_forward{_UNPADDING} -> Tensor",
    gradient=lambda grad, x_offsets, dense_shape: {
        "dense": _padded_like(grad, x_offsets, dense_shape)
    },
)
def dense_to_jagged_forward(
    dense: Tensor, x_offsets: list[Tensor], total_L: int | None = None
) -> Tensor:
    """Gives the values of `dense_to_jagged` without the offsets."""
    device = dense.device
    levels = levels_of("x_offsets", x_offsets, device)
    if total_L is None:
        limit = "the last offset", read_size(levels[-1][1])
        require(limit[1] >= 0, "{} ends with {}, but cannot be negative", levels[-1][0], limit[1])
    else:
        limit = "total_L", total_L
    return unpadded("dense", checks.dense("dense", dense, device), levels, limit)


@operator(f"dense_to_jagged{_UNPADDING} -> (Tensor, Tensor[])", composite=True)
def dense_to_jagged(
    dense: Tensor, x_offsets: list[Tensor], total_L: int | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Gives the jagged rows that `dense` holds, with zeros for any it lacks, and the offsets."""
    return call_forward(dense_to_jagged_forward, dense, x_offsets, total_L), x_offsets

"""The operators that turn a jagged tensor into its dense form, and back."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.checks import require
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.jagged.levels import (
    forward_for,
    level,
    levels_of,
    padded,
    padded_quickly,
    unpadded,
    unpadded_quickly,
)
from fbgemm_jit.ops.launch import read_size
from fbgemm_jit.ops.schema import SymInt


def _padding_gradient(
    grad: Tensor, offsets: Tensor | list[Tensor], values_shape: torch.Size
) -> dict[str, Any]:
    levels = offsets if isinstance(offsets, list) else [offsets]
    unpad = torch.ops.fbgemm_jit.jagged_to_padded_dense_backward
    return {"values": unpad(grad, levels, values_shape[0])}


def _padded_like(grad: Tensor, offsets: list[Tensor], shape: torch.Size) -> Any:
    return torch.ops.fbgemm_jit.jagged_to_padded_dense(grad, offsets, shape[1 : len(offsets) + 1])


@operator("jagged_to_padded_dense", gradient=_padding_gradient)
@operator("jagged_to_padded_dense_forward", gradient=_padding_gradient)
def jagged_to_padded_dense(
    values: Tensor, offsets: list[Tensor], max_lengths: list[SymInt], padding_value: float = 0.0
) -> Tensor:
    """Gives the dense form of a jagged tensor, each level cut or padded to its `max_lengths`."""
    if len(offsets) == len(max_lengths) == 1 and (
        (result := padded_quickly(values, offsets[0], max_lengths[0], padding_value)) is not None
    ):
        return result
    device = values.device
    levels = levels_of("offsets", offsets, device)
    message = "max_lengths is {}, but offsets has {} levels"
    require(len(max_lengths) == len(levels), message, max_lengths, len(levels))
    for length in max_lengths:
        require(length >= 0, "max_lengths has {}, but a length cannot be negative", length)
    values = checks.rows("values", values, device)
    return padded("values", values, levels, max_lengths, padding_value)


@operator(
    "jagged_to_padded_dense_backward",
    gradient=lambda grad, offsets, grad_output_shape: {
        "grad_output": _padded_like(grad, offsets, grad_output_shape)
    },
)
def jagged_to_padded_dense_backward(
    grad_output: Tensor, offsets: list[Tensor], total_L: SymInt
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


@operator("jagged_1d_to_dense", gradient=_padding_gradient)
def jagged_1d_to_dense(
    values: Tensor, offsets: Tensor, max_sequence_length: SymInt, padding_value: int
) -> Tensor:
    """Gives a row for each segment of a vector, cut or padded to `max_sequence_length`."""
    return _pad_one_level(1, values, offsets, max_sequence_length, padding_value)


@operator("jagged_2d_to_dense", gradient=_padding_gradient)
def jagged_2d_to_dense(values: Tensor, offsets: Tensor, max_sequence_length: SymInt) -> Tensor:
    """Gives a matrix for each segment of rows, cut or zero-padded to `max_sequence_length`."""
    return _pad_one_level(1 if values.dim() == 1 else 2, values, offsets, max_sequence_length, 0)


@operator(
    "dense_to_jagged_forward",
    gradient=lambda grad, x_offsets, dense_shape: {
        "dense": _padded_like(grad, x_offsets, dense_shape)
    },
)
def dense_to_jagged_forward(
    dense: Tensor, x_offsets: list[Tensor], total_L: SymInt | None = None
) -> Tensor:
    """Gives the values of `dense_to_jagged` without the offsets."""
    if len(x_offsets) == 1 and (
        (result := unpadded_quickly(dense, x_offsets[0], total_L)) is not None
    ):
        return result
    device = dense.device
    levels = levels_of("x_offsets", x_offsets, device)
    if total_L is None:
        limit = "the last offset", read_size(levels[-1][1])
        require(limit[1] >= 0, "{} ends with {}, but cannot be negative", levels[-1][0], limit[1])
    else:
        limit = "total_L", total_L
    return unpadded("dense", checks.dense("dense", dense, device), levels, limit)


@operator("dense_to_jagged", composite=True)
def dense_to_jagged(
    dense: Tensor, x_offsets: list[Tensor], total_L: SymInt | None = None, *, ops: Any
) -> tuple[Tensor, list[Tensor]]:
    """Gives the jagged rows that `dense` holds, with zeros for any it lacks, and the offsets."""
    forward = forward_for(ops, dense_to_jagged_forward, dense, *x_offsets)
    return forward(dense, x_offsets, total_L), x_offsets

"""Sums and products of a jagged tensor `x` and dense ones. Nothing broadcasts, but dtypes mix.

They are torch's own arithmetic on copies.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.checks import check_shape
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.gradients import no_second_derivative
from fbgemm_jit.ops.jagged.levels import (
    check_dense_form,
    forward_for,
    levels_of,
    padded,
    unpadded,
)
from fbgemm_jit.ops.launch import has_no_data
from fbgemm_jit.runtime.backends import backend_of

Jagged = tuple[Tensor, list[Tensor]]

_ops = torch.ops.fbgemm_jit


def _rows_shape(x_shape: torch.Size, depth: int, y_shape: torch.Size) -> tuple[int, ...]:
    """Gives the shape in which to read the values of `x`.

    If `y` has rows of one axis, FBGEMM takes all the other axes of `x` for its rows.
    """
    if len(y_shape) == depth + 2 and len(x_shape) > 2:
        return math.prod(x_shape[:-1]), x_shape[-1]
    return tuple(x_shape)


class _Operands:
    """`x` and a dense `y` that fits it, each of which can take the other's form."""

    def __init__(self, x_values: Tensor, x_offsets: list[Tensor], name: str, y: Tensor) -> None:
        device, depth = checks.device_of(x_values, y), len(x_offsets)
        x = checks.rows("x_values", x_values, device)
        self.name, self.y = name, checks.dense(name, y, device)
        self.x = x.view(_rows_shape(x.shape, depth, y.shape)) if x.dim() > 2 else x
        self.levels = levels_of("x_offsets", x_offsets, device)
        check_dense_form(name, y.shape, self.levels)
        self.lengths = y.shape[1 : depth + 1]
        shape = *y.shape[: depth + 1], *self.x.shape[1:]
        check_shape(name, y, shape, "rows like those of x_values")

    def dense(self, rows: Tensor) -> Tensor:
        """Pads jagged rows to the form of `y`."""
        return padded("x_values", rows, self.levels, self.lengths, 0)

    def rows(self, dense: Tensor) -> Tensor:
        """Takes from a dense tensor the rows that `x` has."""
        return unpadded(self.name, dense, self.levels, ("the length of x_values", self.x.shape[0]))

    def zero_cut_rows(self, rows: Tensor) -> Tensor:
        """Zeroes, in place, the rows for which `y` is too short."""
        marks = self.y.new_ones(self.y.shape[: len(self.levels) + 1], dtype=torch.bool)
        is_kept = self.rows(marks)
        # The host would have to wait for a GPU to know.
        if has_no_data(rows) or (not backend_of(rows).is_gpu and is_kept.all()):
            return rows
        return rows.masked_fill_(is_kept.logical_not_().view(-1, *[1] * (rows.dim() - 1)), 0)


def _into(own: Tensor, operation: Callable[..., Tensor], first: Tensor, second: Tensor) -> Tensor:
    """Applies an operation, and overwrites its operand `own` if that has the result's dtype."""
    fits = own.dtype is torch.promote_types(first.dtype, second.dtype)
    return operation(first, second, out=own) if fits else operation(first, second)


def _dense_like(rows: Tensor, x_offsets: list[Tensor], y_shape: torch.Size) -> Any:
    depth = len(x_offsets)
    rows = rows.reshape(_rows_shape(rows.shape, depth, y_shape))
    return _ops.jagged_to_padded_dense(rows, x_offsets, y_shape[1 : depth + 1])


def _dense_sum_gradient(
    grad: Tensor, x_offsets: list[Tensor], x_values_shape: torch.Size
) -> dict[str, Any]:
    rows = _rows_shape(x_values_shape, len(x_offsets), grad.shape)[0]
    x_grad = _ops.jagged_to_padded_dense_backward(grad, x_offsets, rows)
    return {"x_values": x_grad.view(x_values_shape), "y": grad}


@operator("jagged_dense_elementwise_add", gradient=_dense_sum_gradient)
def add(x_values: Tensor, x_offsets: list[Tensor], y: Tensor) -> Tensor:
    """Gives the dense sum of `y` and `x`, which is cut or padded with zeros to its shape."""
    both = _Operands(x_values, x_offsets, "y", y)
    dense = both.dense(both.x)
    return _into(dense, torch.add, dense, both.y)


def _sum_gradient(grads: Jagged, x_offsets: list[Tensor], y_shape: torch.Size) -> dict[str, Any]:
    return {"x_values": grads[0], "y": _dense_like(grads[0], x_offsets, y_shape)}


@operator("jagged_dense_elementwise_add_jagged_output", gradient=_sum_gradient)
def add_to_jagged(x_values: Tensor, x_offsets: list[Tensor], y: Tensor) -> Jagged:
    """Gives the jagged sum of `x` and `y`, in which rows that `y` lacks stay as they are."""
    both = _Operands(x_values, x_offsets, "y", y)
    rows = both.rows(both.y)
    total = _into(rows, torch.add, rows, both.x).view(x_values.shape)
    # Copies, since a compiled graph takes an operator's results for its own to overwrite.
    return total, [offsets.clone() for _, offsets, _ in both.levels]


def _two_sums_gradient(
    grad: Tensor, x_offsets: list[Tensor], y_0_shape: torch.Size
) -> dict[str, Any]:
    y_grad = _dense_like(grad, x_offsets, y_0_shape)
    return {"x_values": grad, "y_0": y_grad, "y_1": y_grad}


@operator("jagged_dense_dense_elementwise_add_jagged_output_forward", gradient=_two_sums_gradient)
def jagged_dense_dense_elementwise_add_jagged_output_forward(
    x_values: Tensor, x_offsets: list[Tensor], y_0: Tensor, y_1: Tensor
) -> Tensor:
    """Gives the values of the jagged sum of `x`, `y_0` and `y_1`, without the offsets."""
    x_values = checks.rows("x_values", x_values, checks.device_of(x_values, y_0, y_1))
    first = _Operands(x_values, x_offsets, "y_0", y_0)
    second = _Operands(x_values, x_offsets, "y_1", y_1)
    check_shape("y_1", y_1, y_0.shape, "that of y_0")
    total = first.rows(first.y)
    for term in (first.x, second.rows(second.y)):
        total = _into(total, torch.add, total, term)
    return total.view(x_values.shape)


@operator("jagged_dense_dense_elementwise_add_jagged_output", composite=True)
def add_two(
    x_values: Tensor, x_offsets: list[Tensor], y_0: Tensor, y_1: Tensor, *, ops: Any
) -> Jagged:
    """Gives the jagged sum of `x`, `y_0` and `y_1`, in which rows they lack stay as they are."""
    function = jagged_dense_dense_elementwise_add_jagged_output_forward
    forward = forward_for(ops, function, x_values, *x_offsets, y_0, y_1)
    return forward(x_values, x_offsets, y_0, y_1), x_offsets


def _product_gradient(
    grad: Tensor, x_values: Tensor, x_offsets: list[Tensor], y: Tensor
) -> dict[str, Any]:
    return {
        "x_values": _ops.jagged_dense_elementwise_mul_forward(grad, x_offsets, y),
        "y": _dense_like(grad * x_values, x_offsets, y.shape),
    }


@operator("jagged_dense_elementwise_mul_forward", gradient=_product_gradient)
def jagged_dense_elementwise_mul_forward(
    x_values: Tensor, x_offsets: list[Tensor], y: Tensor
) -> Tensor:
    """Gives the values of the jagged product of `x` and `y`, without the offsets."""
    both = _Operands(x_values, x_offsets, "y", y)
    rows = both.rows(both.y)
    # A row that is cut gives 0 even if it is infinite.
    return both.zero_cut_rows(_into(rows, torch.mul, both.x, rows)).view(x_values.shape)


@operator("jagged_dense_elementwise_mul", composite=True)
def multiply(x_values: Tensor, x_offsets: list[Tensor], y: Tensor, *, ops: Any) -> Jagged:
    """Gives the jagged product of `x` and `y`, in which rows that `y` lacks are zero."""
    forward = forward_for(ops, jagged_dense_elementwise_mul_forward, x_values, *x_offsets, y)
    return forward(x_values, x_offsets, y), x_offsets


@operator("jagged_dense_elementwise_mul_backward", gradient=no_second_derivative)
def multiply_backward(
    grad_output: Tensor, x_offsets: list[Tensor], y: Tensor, x_values: Tensor
) -> tuple[Tensor, Tensor]:
    """Gives the gradients of `x_values` and `y` in `jagged_dense_elementwise_mul`."""
    both = _Operands(x_values, x_offsets, "y", y)
    grad = checks.dense("grad_output", grad_output, both.x.device)
    check_shape("grad_output", grad, x_values.shape, "that of x_values")
    y_grad = both.dense(grad.view(both.x.shape) * both.x)
    x_grad = jagged_dense_elementwise_mul_forward(grad, x_offsets, y)
    return x_grad.to(x_values.dtype), y_grad.to(y.dtype)

"""Sums and products of a jagged tensor `x` and dense ones. Nothing broadcasts, but dtypes mix.

They are torch's own arithmetic on copies, and so are their gradients.
"""

import torch
from torch import Tensor

from fbgemm_jit.ops import checks
from fbgemm_jit.ops.checks import check_shape, require
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.jagged.levels import check_dense_form, check_levels, levels_of

Jagged = tuple[Tensor, list[Tensor]]

_ops = torch.ops.fbgemm_jit


def _lengths(x_values: Tensor, x_offsets: list[Tensor], name: str, y: Tensor) -> list[int]:
    """Those that `y` cuts each level to, once it is known to fit `x`."""
    device, shape = x_values.device, list(y.shape)
    require(x_values.dim() > 0, "x_values must have at least 1 dimension, but has 0")
    checks.check_operand("x_values", x_values, None, None, device)
    checks.check_operand(name, y, None, None, device)
    # The operators that follow check all this too, but under other names.
    if not any(map(checks.is_wrapper, x_offsets)):
        levels = levels_of("x_offsets", x_offsets, device)
        check_dense_form(name, shape, levels)
        check_levels(levels, ("the length of x_values", x_values.shape[0]))
    outer = shape[: len(x_offsets) + 1]
    check_shape(name, y, (*outer, *x_values.shape[1:]), "rows like those of x_values")
    return outer[1:]


def _rows_of(y: Tensor, x_values: Tensor, x_offsets: list[Tensor]) -> Tensor:
    rows: Tensor = _ops.dense_to_jagged_forward(y.to(x_values.device), x_offsets, x_values.shape[0])
    return rows


@operator("jagged_dense_elementwise_add", composite=True)
def add(x_values: Tensor, x_offsets: list[Tensor], y: Tensor) -> Tensor:
    """Gives the dense sum of `y` and `x`, which is cut or padded with zeros to its shape."""
    lengths = _lengths(x_values, x_offsets, "y", y)
    x: Tensor = _ops.jagged_to_padded_dense(x_values, x_offsets, lengths)
    check_shape("y", y, x.shape, "that of the dense form of x")
    return x + y.to(x.device)


@operator("jagged_dense_elementwise_add_jagged_output", composite=True)
def add_to_jagged(x_values: Tensor, x_offsets: list[Tensor], y: Tensor) -> Jagged:
    """Gives the jagged sum of `x` and `y`, in which rows that `y` lacks stay as they are."""
    _lengths(x_values, x_offsets, "y", y)
    return _rows_of(y, x_values, x_offsets) + x_values, x_offsets


@operator("jagged_dense_dense_elementwise_add_jagged_output_forward", composite=True)
def add_two_forward(x_values: Tensor, x_offsets: list[Tensor], y_0: Tensor, y_1: Tensor) -> Tensor:
    """Gives the values of the jagged sum of `x`, `y_0` and `y_1`, without the offsets."""
    _lengths(x_values, x_offsets, "y_0", y_0)
    _lengths(x_values, x_offsets, "y_1", y_1)
    check_shape("y_1", y_1, y_0.shape, "that of y_0")
    total = _rows_of(y_0, x_values, x_offsets) + x_values
    return total + _rows_of(y_1, x_values, x_offsets)


@operator("jagged_dense_dense_elementwise_add_jagged_output", composite=True)
def add_two(x_values: Tensor, x_offsets: list[Tensor], y_0: Tensor, y_1: Tensor) -> Jagged:
    """Gives the jagged sum of `x`, `y_0` and `y_1`, in which rows they lack stay as they are."""
    return add_two_forward(x_values, x_offsets, y_0, y_1), x_offsets


@operator("jagged_dense_elementwise_mul_forward", composite=True)
def multiply_forward(x_values: Tensor, x_offsets: list[Tensor], y: Tensor) -> Tensor:
    """Gives the values of the jagged product of `x` and `y`, without the offsets."""
    lengths = _lengths(x_values, x_offsets, "y", y)
    # In the dense form, so that a row which is cut gives 0 even if it is infinite.
    x = _ops.jagged_to_padded_dense(x_values, x_offsets, lengths)
    check_shape("y", y, x.shape, "that of the dense form of x")
    return _rows_of(x * y.to(x.device), x_values, x_offsets)


@operator("jagged_dense_elementwise_mul", composite=True)
def multiply(x_values: Tensor, x_offsets: list[Tensor], y: Tensor) -> Jagged:
    """Gives the jagged product of `x` and `y`, in which rows that `y` lacks are zero."""
    return multiply_forward(x_values, x_offsets, y), x_offsets


@operator("jagged_dense_elementwise_mul_backward", composite=True)
def multiply_backward(
    grad_output: Tensor, x_offsets: list[Tensor], y: Tensor, x_values: Tensor
) -> tuple[Tensor, Tensor]:
    """Gives the gradients of `x_values` and `y` in `jagged_dense_elementwise_mul`."""
    lengths = _lengths(x_values, x_offsets, "y", y)
    checks.check_operand("grad_output", grad_output, None, None, x_values.device)
    check_shape("grad_output", grad_output, x_values.shape, "that of x_values")
    y_grad = _ops.jagged_to_padded_dense(grad_output * x_values, x_offsets, lengths)
    return multiply_forward(grad_output, x_offsets, y).to(x_values.dtype), y_grad.to(y.dtype)

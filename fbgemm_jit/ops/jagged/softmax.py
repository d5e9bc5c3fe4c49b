"""Softmax down each column of each segment. Rows past the first `max_L` of a segment give zeros."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.ops import checks, shortcut
from fbgemm_jit.ops.checks import check_shape
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.gradients import no_second_derivative
from fbgemm_jit.ops.jagged.arithmetic import by_dtype, jagged_fields
from fbgemm_jit.ops.jagged.levels import forward_for, level
from fbgemm_jit.ops.launch import empty, run

_SOFTMAX = by_dtype("jagged_softmax", "Softmax")


def _softmax(name: str, values: Tensor, grad: Tensor | None, offsets: Tensor, max_L: int) -> Tensor:
    device = values.device
    values = checks.dense(name, values, device, 2, checks.REALS)
    rows, width = values.shape
    jagged = jagged_fields(level("x_offsets", offsets, device), rows, max_L)
    result = empty(values, (rows, width))
    fields = values, *jagged, width, grad, result
    run(_SOFTMAX[values.dtype], result, *fields, offsets="x_offsets", limit=f"the length of {name}")
    return result


def _gradient(grad: Tensor, result: Tensor, x_offsets: Tensor, max_L: int) -> dict[str, Any]:
    return {"values": torch.ops.fbgemm_jit.jagged_softmax_backward(grad, result, x_offsets, max_L)}


@operator("jagged_softmax_forward", gradient=_gradient)
def jagged_softmax_forward(values: Tensor, x_offsets: Tensor, max_L: int) -> Tensor:
    """Gives the values of `jagged_softmax` without the offsets."""
    head, softmax = shortcut.head(values, x_offsets), _SOFTMAX.get(values.dtype)
    if head and softmax and max_L >= 0 and values.ndim == 2:
        rows, width = values.shape
        result = values.new_empty(rows, width)
        if shortcut.attempt(softmax, result, *head, rows, max_L, 0, width, 0) is not None:
            return result
    return _softmax("values", values, None, x_offsets, max_L)


@operator("jagged_softmax", composite=True)
def jagged_softmax(
    values: Tensor, x_offsets: Tensor, max_L: int, *, ops: Any
) -> tuple[Tensor, Tensor]:
    """Gives the softmax down each column of each segment's first `max_L` rows, and the offsets."""
    forward = forward_for(ops, jagged_softmax_forward, values, x_offsets)
    return forward(values, x_offsets, max_L), x_offsets


@operator("jagged_softmax_backward", gradient=no_second_derivative)
def jagged_softmax_backward(
    grad_output: Tensor, output: Tensor, x_offsets: Tensor, max_L: int
) -> Tensor:
    """Gives the gradient of the values from which `jagged_softmax` made `output`."""
    output = checks.dense("output", output, checks.device_of(output, grad_output))
    grad = checks.dense("grad_output", grad_output, output.device, 2, (output.dtype,))
    check_shape("grad_output", grad, output.shape, "that of output")
    return _softmax("output", output, grad, x_offsets, max_L)

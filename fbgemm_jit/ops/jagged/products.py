"""Matrix products, one for each segment. Rows past the first `max_L` of a segment take no part."""

from typing import Any

import torch
from torch import Tensor

from fbgemm_jit.ops import checks, shortcut
from fbgemm_jit.ops.checks import check_shape, require
from fbgemm_jit.ops.declare import operator
from fbgemm_jit.ops.gradients import fitted, no_second_derivative
from fbgemm_jit.ops.jagged.arithmetic import by_dtype, jagged_fields
from fbgemm_jit.ops.jagged.levels import Level, forward_for, level, padded, unpadded
from fbgemm_jit.ops.launch import empty, run

_PRODUCTS = by_dtype("jagged_products", "Products")
_ops = torch.ops.fbgemm_jit


def _multiply(
    x: Tensor,
    y: Tensor,
    shape: tuple[int, ...],
    segments: Level,
    max_L: int,
    sizes: tuple[int, int, int, int],
    name: str = "x_values",
) -> Tensor:
    """Runs the kernel of the products.

    `sizes` are sums_rows, heads, x_width and width of the C++ struct `Products`.
    """
    result = empty(x, shape)
    fields = x, *jagged_fields(segments, x.shape[0], max_L), *sizes, y, result
    run(_PRODUCTS[x.dtype], result, *fields, offsets=segments[0], limit=f"the length of {name}")
    return result


def _multiply_quickly(
    sums_rows: bool, x: Tensor, y: Tensor, offsets: Tensor, max_L: int
) -> Tensor | None:
    head, y_address = shortcut.head(x, offsets), shortcut.address_of(y, 3 - sums_rows)
    products = _PRODUCTS.get(dtype := x.dtype)
    if not (head and y_address and products and y.dtype is dtype and max_L >= 0 and x.ndim == 2):
        return None
    (rows, depth), y_shape = x.shape, y.shape
    width = y_shape[-1]
    if y_shape != ((rows, width) if sums_rows else (head[1], depth, width)):
        return None
    result = x.new_empty(head[1], depth, width) if sums_rows else x.new_empty(rows, width)
    return shortcut.attempt(
        products, result, *head, rows, max_L, 0, sums_rows, 1, depth, width, y_address
    )


def _dense_gradient(
    grad: Tensor, x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: int
) -> dict[str, Any]:
    return {
        "x_values": _ops.jagged_dense_bmm_forward(grad, x_offsets, y.mT, max_L),
        "y": fitted(_ops.jagged_jagged_bmm(x_values, grad, x_offsets, max_L), y.shape),
    }


@operator("jagged_dense_bmm_forward", gradient=_dense_gradient)
def jagged_dense_bmm_forward(x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: int) -> Tensor:
    """Gives the values of `jagged_dense_bmm` without the offsets."""
    if (result := _multiply_quickly(False, x_values, y, x_offsets, max_L)) is not None:
        return result
    device = x_values.device
    x = checks.dense("x_values", x_values, device, 2, checks.REALS)
    y = checks.dense("y", y, device, 3, (x.dtype,))
    segments = level("x_offsets", x_offsets, device)
    (rows, x_width), (count, depth, width) = x.shape, y.shape
    message = "y has shape [{}, {}, {}], but x_offsets has {} segments and x_values {} columns"
    fits = (count >= segments[2]) & (depth == x_width)
    require(fits, message, count, depth, width, segments[2], x_width)
    return _multiply(x, y, (rows, width), segments, max_L, (0, 1, x_width, width))


@operator("jagged_dense_bmm", composite=True)
def jagged_dense_bmm(
    x_values: Tensor, x_offsets: Tensor, y: Tensor, max_L: int, *, ops: Any
) -> tuple[Tensor, Tensor]:
    """Gives each segment's first `max_L` rows times its own matrix of `y`, and the offsets."""
    forward = forward_for(ops, jagged_dense_bmm_forward, x_values, x_offsets, y)
    return forward(x_values, x_offsets, y, max_L), x_offsets


def _jagged_gradient(
    grad: Tensor, x_values: Tensor, y_values: Tensor, x_offsets: Tensor, max_L: int
) -> dict[str, Any]:
    x_grad = _ops.jagged_dense_bmm_forward(y_values, x_offsets, grad.mT, max_L)
    y_grad = _ops.jagged_dense_bmm_forward(x_values, x_offsets, grad, max_L)
    return {"x_values": fitted(x_grad, x_values.shape), "y_values": fitted(y_grad, y_values.shape)}


@operator("jagged_jagged_bmm", gradient=_jagged_gradient)
@operator("jagged_jagged_bmm_forward", gradient=_jagged_gradient)
def jagged_jagged_bmm(x_values: Tensor, y_values: Tensor, x_offsets: Tensor, max_L: int) -> Tensor:
    """Gives for each segment its first `max_L` rows of `x`, transposed, times those of `y`."""
    if (result := _multiply_quickly(True, x_values, y_values, x_offsets, max_L)) is not None:
        return result
    device = x_values.device
    x = checks.dense("x_values", x_values, device, 2, checks.REALS)
    y = checks.dense("y_values", y_values, device, 2, (x.dtype,))
    segments = level("x_offsets", x_offsets, device)
    (rows, x_width), (y_rows, width) = x.shape, y.shape
    x, shorter = (x[:y_rows], "y_values") if checks.holds(y_rows < rows) else (x, "x_values")
    shape, sizes = (segments[2], x_width, width), (1, 1, x_width, width)
    return _multiply(x, y, shape, segments, max_L, sizes, shorter)


def _by_head(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> tuple[Tensor, Tensor, Level, int]:
    """Gives `v` as a weight for each row and head, `a`, its segments, and the width of a head."""
    device = checks.device_of(a_values, v)
    a = checks.dense("a_values", a_values, device, 2, checks.REALS)
    v = checks.dense("v", v, device, 2, (a.dtype,))
    segments = level("a_offsets", a_offsets, device)
    (rows, columns), (vectors, length), count = a.shape, v.shape, segments[2]
    # With no segments, the number of heads is unknown.
    heads = vectors // count if count else 1
    message = "v has {} rows, but needs one for each head of each of {} segments"
    require((heads > 0) & (heads * count == vectors), message, vectors, count)
    message = "a_values has {} columns, which the {} heads of v cannot share evenly"
    require(columns % heads == 0, message, columns, heads)
    by_row = v.view(count, heads, length).mT.contiguous()
    weights = unpadded("v", by_row, [segments], ("the length of a_values", rows))
    return weights, a, segments, columns // heads


def _vector_gradient(
    grad: Tensor, v: Tensor, a_values: Tensor, a_offsets: Tensor
) -> dict[str, Any]:
    grads = _ops.batched_dense_vec_jagged_2d_mul_backward(grad, v, a_values, a_offsets)
    return {"v": grads[0], "a_values": grads[1]}


@operator("batched_dense_vec_jagged_2d_mul", gradient=_vector_gradient)
@operator("batched_dense_vec_jagged_2d_mul_forward", gradient=_vector_gradient)
def vector_products(v: Tensor, a_values: Tensor, a_offsets: Tensor) -> Tensor:
    """Gives for each segment and head the sum of its rows of `a`, weighted by its row of `v`."""
    weights, a, segments, width = _by_head(v, a_values, a_offsets)
    (vectors, length), sizes = v.shape, (1, weights.shape[1], 1, width)
    return _multiply(weights, a, (vectors, width), segments, length, sizes, "a_values")


@operator("batched_dense_vec_jagged_2d_mul_backward", gradient=no_second_derivative)
def vector_products_backward(
    grad_output: Tensor, v: Tensor, a_values: Tensor, a_offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Gives the gradients of `v` and `a_values` in `batched_dense_vec_jagged_2d_mul`."""
    weights, a, segments, width = _by_head(v, a_values, a_offsets)
    (vectors, length), heads = v.shape, weights.shape[1]
    grad = checks.dense("grad_output", grad_output, a.device, 2, (a.dtype,))
    check_shape("grad_output", grad, (vectors, width), "that of the product")
    by_row = _multiply(a, grad, weights.shape, segments, length, (0, heads, width, 1), "a_values")
    v_grad = padded("a_values", by_row, [segments], [length], 0).mT.contiguous().view(v.shape)
    sizes = 0, heads, 1, width
    return v_grad, _multiply(weights, grad, a.shape, segments, length, sizes, "a_values")

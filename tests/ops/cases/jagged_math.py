"""The references work in float64, a segment at a time."""

import itertools

import torch

from tests.ops.cases import case
from tests.ops.cases.jagged_dense import nested, with_forward


def kept_rows(offsets, most):
    return [slice(a, min(b, a + most)) for a, b in itertools.pairwise(offsets.tolist())]


def width(draw):
    """Less than a vector, or whole ones and a part."""
    return draw.size(draw.choice([2, 6, 40]))


def softmax(values, x_offsets, max_L):
    result = torch.zeros_like(values)
    for rows in kept_rows(x_offsets, max_L):
        result[rows] = values[rows].double().softmax(0)
    return result, x_offsets


def softmax_gradient(grad_output, output, x_offsets, max_L):
    result = torch.zeros_like(output)
    for rows in kept_rows(x_offsets, max_L):
        grad, shares = grad_output[rows].double(), output[rows].double()
        result[rows] = (grad - (grad * shares).sum(0)) * shares
    return result


def softmax_arguments(draw):
    (offsets,), rows, (_, most) = nested(draw, 1)
    # The wheel leaves rows that are cut uninitialised.
    most = 4 if draw.for_wheel else most
    return {"values": draw.floats(rows, width(draw)), "x_offsets": offsets, "max_L": most}


with_forward("jagged_softmax", softmax, differentiable=("values",), exact=False)(softmax_arguments)


@case("jagged_softmax_backward", reference=softmax_gradient, exact=False)
def _(draw):
    arguments = softmax_arguments(draw)
    output, _ = softmax(**arguments)
    del arguments["values"]
    return dict(grad_output=draw.floats(*output.shape), output=output, **arguments)


def dense_products(x_values, x_offsets, y, max_L):
    result = x_values.new_zeros(len(x_values), y.shape[2])
    for rows, matrix in zip(kept_rows(x_offsets, max_L), y, strict=True):
        result[rows] = x_values[rows].double() @ matrix.double()
    return result, x_offsets


@with_forward("jagged_dense_bmm", dense_products, differentiable=("x_values", "y"), exact=False)
def _(draw):
    (offsets,), rows, (count, most) = nested(draw, 1)
    x = draw.floats(rows, width(draw))
    y = draw.floats(count, x.shape[1], width(draw))
    return {"x_values": x, "x_offsets": offsets, "y": y, "max_L": most}


def jagged_products(x_values, y_values, x_offsets, max_L):
    result = x_values.new_empty(len(x_offsets) - 1, x_values.shape[1], y_values.shape[1])
    for i, rows in enumerate(kept_rows(x_offsets, max_L)):
        result[i] = x_values[rows].double().T @ y_values[rows].double()
    return result


@case(
    "jagged_jagged_bmm",
    "jagged_jagged_bmm_forward",
    reference=jagged_products,
    differentiable=("x_values", "y_values"),
    exact=False,
)
def _(draw):
    (offsets,), rows, (_, most) = nested(draw, 1)
    x, y = draw.floats(rows, width(draw)), draw.floats(rows, width(draw))
    return {"x_values": x, "y_values": y, "x_offsets": offsets, "max_L": most}


def vector_products(v, a_values, a_offsets):
    segments = kept_rows(a_offsets, v.shape[1])
    heads = len(v) // len(segments) if segments else 1
    columns = a_values.shape[1] // heads
    result = v.new_zeros(len(v), columns)
    for i, weights in enumerate(v):
        matrix = a_values[segments[i // heads]].narrow(1, i % heads * columns, columns)
        result[i] = weights[: len(matrix)].double() @ matrix.double()
    return result


def vector_gradients(grad_output, v, a_values, a_offsets):
    inputs = v.double().requires_grad_(), a_values.double().requires_grad_()
    loss = (vector_products(*inputs, a_offsets) * grad_output).sum()
    grads = torch.autograd.grad(loss + 0 * sum(x.sum() for x in inputs), inputs)
    return tuple(grad.to(v.dtype) for grad in grads)


def vector_arguments(draw):
    (offsets,), rows, (count, most) = nested(draw, 1)
    heads, columns = draw.size(3, least=1) if count else 1, width(draw)
    v, a = draw.floats(count * heads, most), draw.floats(rows, heads * columns)
    grad = {"grad_output": draw.floats(len(v), columns)} if "backward" in draw.name else {}
    return dict(**grad, v=v, a_values=a, a_offsets=offsets)


_NAME = "batched_dense_vec_jagged_2d_mul"
case(
    _NAME,
    f"{_NAME}_forward",
    reference=vector_products,
    differentiable=("v", "a_values"),
    exact=False,
)(vector_arguments)
case(f"{_NAME}_backward", reference=vector_gradients, exact=False)(vector_arguments)

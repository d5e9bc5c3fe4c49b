import torch

from tests.ops.cases import case, offsets_of


def places(offsets, lengths):
    """For each row that is not cut, its place in the dense form."""
    found = {segment: (segment,) for segment in range(len(offsets[0]) - 1)}
    for bounds, most in zip((level.tolist() for level in offsets), lengths, strict=True):
        found = {
            bounds[segment] + i: (*place, i)
            for segment, place in found.items()
            for i in range(min(bounds[segment + 1] - bounds[segment], most))
        }
    return found


def padded(values, offsets, max_lengths, padding_value=0):
    dense = values.new_empty(len(offsets[0]) - 1, *max_lengths, *values.shape[1:])
    dense.fill_(padding_value if values.is_floating_point() else int(padding_value))
    for row, place in places(offsets, max_lengths).items():
        dense[place] = values[row]
    return dense


def picked(dense, x_offsets, total_L=None):
    axes = len(x_offsets) + 1
    rows = int(x_offsets[-1][-1]) if total_L is None else total_L
    values = dense.new_zeros(rows, *dense.shape[axes:])
    for row, place in places(x_offsets, dense.shape[1:axes]).items():
        values[row] = dense[place]
    return values


def spare(draw):
    """How many items lie before the first segment, or after the last."""
    return 0 if draw.for_wheel else draw.choice([0, 0, 2])


def nested(draw, levels=None):
    """Offsets, how many rows they divide, and the shape of a dense form but for the rows' own."""
    count, offsets = draw.size(5), []
    shape = [count]
    for _ in range(levels or draw.choice([1, 1, 2, 3])):
        dtype = None if draw.for_wheel else draw.choice([torch.int32, torch.int64])
        offsets.append(offsets_of(draw.lengths(count, most=4, dtype=dtype)) + spare(draw))
        count = int(offsets[-1][-1]) + spare(draw)
        shape.append(draw.size(5))
    return offsets, count, shape


def row_shape(draw):
    return [draw.size() for _ in range(1 if draw.for_wheel else draw.choice([0, 1, 1, 2]))]


def numbers(draw, *shape):
    return draw.floats(*shape) if draw.plain or draw.flag() else draw.ints(100, *shape)


def first_of(reference):
    return lambda **arguments: reference(**arguments)[0]


def with_forward(name, reference, **fields):
    """For an operator that also gives its offsets, and its `_forward`, which does not."""
    forward = case(f"{name}_forward", reference=first_of(reference), **fields)
    return lambda make: case(name, reference=reference, **fields)(forward(make))


@case(
    "jagged_to_padded_dense",
    "jagged_to_padded_dense_forward",
    reference=padded,
    differentiable=("values",),
)
def _(draw):
    offsets, rows, shape = nested(draw)
    values = numbers(draw, rows, *row_shape(draw)[: draw.choice([0, 2, 2])])
    paddings = [0.0, -1.7, 3.0, *[-torch.inf] * values.is_floating_point()]
    padding = draw.choice(paddings)
    return {
        "values": values,
        "offsets": offsets,
        "max_lengths": shape[1:],
        "padding_value": padding,
    }


@case(
    "jagged_to_padded_dense_backward",
    reference=lambda grad_output, offsets, total_L: picked(grad_output, offsets, total_L),
    differentiable=("grad_output",),
)
def _(draw):
    offsets, rows, shape = nested(draw)
    grad = draw.floats(*shape, *row_shape(draw)[: draw.choice([0, 2, 2])])
    return {"grad_output": grad, "offsets": offsets, "total_L": rows}


@case(
    "jagged_1d_to_dense",
    "jagged_2d_to_dense",
    reference=lambda values, offsets, max_sequence_length, padding_value=0: padded(
        values, [offsets], [max_sequence_length], padding_value
    ),
    differentiable=("values",),
)
def _(draw):
    (offsets,), rows, (_, length) = nested(draw, 1)
    shared = {"offsets": offsets, "max_sequence_length": length}
    if "2d" in draw.name:
        return dict(values=numbers(draw, rows, draw.size()), **shared)
    return dict(values=numbers(draw, rows), **shared, padding_value=draw.randint(-2, 2))


@with_forward(
    "dense_to_jagged",
    lambda dense, x_offsets, total_L: (picked(dense, x_offsets, total_L), x_offsets),
    differentiable=("dense",),
    waits=lambda total_L, **_: total_L is None,
)
def _(draw):
    offsets, rows, shape = nested(draw)
    dense = numbers(draw, *shape, *row_shape(draw))
    return {"dense": dense, "x_offsets": offsets, "total_L": draw.choice([None, rows, rows + 3])}


def padded_keys(values, lengths, offset_per_key, max_lengths_per_key, padding_value):
    offsets = [offsets_of(row) for row in lengths]
    keys = zip(offset_per_key, offsets, max_lengths_per_key, strict=False)
    return [padded(values[at:], [own], [most], padding_value) for at, own, most in keys], offsets


def stacked(draw):
    keys = draw.size(3, least="backward" in draw.name)
    lengths, starts = draw.lengths(keys, draw.size()), [spare(draw)]
    for row in lengths:
        starts.append(starts[-1] + int(row.sum()) + spare(draw))
    row = [] if "1d" in draw.name else [draw.size()]
    return {
        "values": numbers(draw, starts[-1] + spare(draw), *row),
        "lengths": lengths,
        "offset_per_key": starts,
        "max_lengths_per_key": [draw.size() for _ in range(keys)],
        "padding_value": draw.randint(-2, 2),
    }


case(
    "stacked_jagged_1d_to_dense",
    "stacked_jagged_2d_to_dense",
    reference=first_of(padded_keys),
    differentiable=("values",),
)(stacked)
case(
    "stacked_jagged_2d_to_dense_forward",
    reference=padded_keys,
    wheel=False,
    differentiable=("values",),
)(stacked)


def picked_keys(B, D, total_L, grad_padded_values_per_key, offsets_tensor_per_key, offset_per_key):
    grads = grad_padded_values_per_key
    values = grads[0].new_zeros(total_L, D)
    for grad, offsets, at in zip(grads, offsets_tensor_per_key, offset_per_key, strict=False):
        values[at : at + int(offsets[-1])] = picked(grad, [offsets])
    return values


@case("stacked_jagged_2d_to_dense_backward", reference=picked_keys, wheel=False)
def _(draw):
    forward = stacked(draw)
    (rows, width), count = forward["values"].shape, forward["lengths"].shape[1]
    grads = [draw.floats(count, most, width) for most in forward["max_lengths_per_key"]]
    return {
        "B": count,
        "D": width,
        "total_L": rows,
        "grad_padded_values_per_key": grads,
        "offsets_tensor_per_key": [offsets_of(row) for row in forward["lengths"]],
        "offset_per_key": forward["offset_per_key"],
    }


def operands(draw):
    offsets, rows, shape = nested(draw)
    row = row_shape(draw)
    names = ("y_0", "y_1") if "dense_dense" in draw.name else ("y",)
    dense = {name: draw.floats(*shape, *row) for name in names}
    return dict(x_values=draw.floats(rows, *row), x_offsets=offsets, **dense)


def dense_sum(x_values, x_offsets, y):
    return padded(x_values, x_offsets, y.shape[1 : len(x_offsets) + 1]) + y


def jagged_sum(x_values, x_offsets, **dense):
    return sum((picked(y, x_offsets, len(x_values)) for y in dense.values()), x_values), x_offsets


def product(x_values, x_offsets, y):
    return x_values * picked(y, x_offsets, len(x_values)), x_offsets


def product_gradients(grad_output, x_offsets, y, x_values):
    y_grad = padded(grad_output * x_values, x_offsets, y.shape[1 : len(x_offsets) + 1])
    return product(grad_output, x_offsets, y)[0], y_grad


_ADD, _INPUTS = "elementwise_add_jagged_output", ("x_values", "y", "y_0", "y_1")
case("jagged_dense_elementwise_add", reference=dense_sum, differentiable=_INPUTS)(operands)
case(f"jagged_dense_{_ADD}", reference=jagged_sum, differentiable=_INPUTS)(operands)
with_forward(f"jagged_dense_dense_{_ADD}", jagged_sum, differentiable=_INPUTS, exact=False)(
    operands
)
with_forward("jagged_dense_elementwise_mul", product, differentiable=_INPUTS)(operands)


@case("jagged_dense_elementwise_mul_backward", reference=product_gradients)
def _(draw):
    if draw.for_wheel and draw.float is torch.bfloat16:
        draw.float = torch.float32
    arguments = operands(draw)
    return dict(grad_output=draw.floats(*arguments["x_values"].shape), **arguments)

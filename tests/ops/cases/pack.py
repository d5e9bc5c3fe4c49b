import torch

from tests.ops.cases import bags_of, case


def packed(t_in, lengths, max_length, pad_minf=False, return_presence_mask=False):
    result = t_in.new_full((len(lengths), max_length, *t_in.shape[1:]), pad_minf and -torch.inf)
    mask = torch.zeros(len(lengths), max_length, dtype=torch.bool)
    for j, bag in enumerate(bags_of(t_in, lengths)):
        result[j, : len(bag)] = bag[:max_length]
        mask[j, : len(bag)] = True
    return result, mask if return_presence_mask else None


@case("pack_segments", reference=lambda **all: packed(**all)[0], differentiable=("t_in",))
def bags(draw):
    lengths = draw.lengths(draw.size())
    rows = int(lengths.sum()) + (0 if draw.for_wheel else draw.size(2))
    shape = rows, *(draw.size(3) for _ in range(draw.randint(0, 2)))
    is_real = draw.random() < 0.7
    t_in = draw.floats(*shape) if is_real else draw.ints(99, *shape, dtype=torch.int32)
    return {"t_in": t_in, "lengths": lengths, "max_length": draw.size(7)}


@case("pack_segments_v2", reference=packed, differentiable=("t_in",))
def _(draw):
    arguments = bags(draw)
    pad_minf = arguments["t_in"].is_floating_point() and draw.flag()
    return arguments | {"pad_minf": pad_minf, "return_presence_mask": draw.flag()}


def unpacked(data, lengths, total_length, max_length):
    result = data.new_zeros(total_length, *data.shape[2:])
    for rows, bag in zip(data, bags_of(result, lengths), strict=True):
        bag[:max_length] = rows[: len(bag)]
    return result


@case("pack_segments_backward", reference=unpacked)
def _(draw):
    lengths = draw.lengths(draw.size())
    max_length = draw.size(7, least=5 * draw.for_wheel)
    row_shape = [draw.size(3) for _ in range(draw.randint(0, 2))]
    return {
        "data": draw.floats(len(lengths), max_length, *row_shape),
        "lengths": lengths,
        "total_length": int(lengths.sum()) + (0 if draw.for_wheel else draw.size(2)),
        "max_length": max_length,
    }

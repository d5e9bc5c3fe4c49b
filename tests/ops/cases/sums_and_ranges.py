import itertools

import torch

from tests.ops.cases import bags_of, case, offsets_of


def numbers(draw, *shape):
    """Whole numbers, whose sums are exact in every dtype."""
    return draw.ints(6, *shape, least=-4, dtype=draw.float if draw.random() < 0.3 else None)


def running(terms):
    return torch.tensor([0, *itertools.accumulate(terms.flatten().tolist())], dtype=terms.dtype)


def complete(t_in):
    if t_in.dim() == 1:
        return running(t_in)
    sums = t_in.new_zeros(len(t_in), t_in.shape[1] + 1)
    for i, row in enumerate(t_in):
        sums[i] = running(row)
    return sums


@case("asynchronous_complete_cumsum", reference=complete)
def _(draw):
    return {"t_in": numbers(draw, *[draw.size()][: draw.flag()], draw.size(40))}


@case("asynchronous_batched_complete_cumsum", reference=lambda values: complete(values))
def _(draw):
    return {"values": numbers(draw, draw.size(), draw.size(40))}


@case("asynchronous_exclusive_cumsum", reference=lambda t_in: running(t_in)[:-1].view_as(t_in))
@case("asynchronous_inclusive_cumsum", reference=lambda t_in: running(t_in)[1:].view_as(t_in))
def _(draw):
    return {"t_in": numbers(draw, *(draw.size() for _ in range(draw.size(3))))}


def segment_sums(batch_size, csr_seg, values):
    bounds = itertools.pairwise((batch_size * csr_seg).tolist())
    return values.new_tensor([sum(values[first:end].tolist()) for first, end in bounds])


@case("segment_sum_csr", reference=segment_sums)
def _(draw):
    batch_size, bounds = draw.size(3), offsets_of(draw.lengths(draw.size())) + draw.size(2)
    values = numbers(draw, batch_size * int(bounds[-1]) + draw.size(2))
    return {"batch_size": batch_size, "csr_seg": bounds, "values": values}


def distances(offsets, range_size):
    starts = offsets.tolist()
    return offsets.new_tensor(
        [at - max((s for s in starts if s <= at), default=at) for at in range(range_size)]
    )


@case("offsets_range", reference=distances)
def _(draw):
    offsets = offsets_of(draw.lengths(draw.size())) + (0 if draw.for_wheel else draw.size(2))
    return {"offsets": offsets if draw.flag() else offsets[:-1], "range_size": int(offsets[-1])}


def ranges(t_in, shape):
    return t_in.new_tensor([k for length in t_in.tolist() for k in range(length)])


def has_no_shape(shape, **_):
    return shape is None


@case("lengths_range", reference=ranges, waits=has_no_shape)
def lengths_and_shape(draw):
    lengths = 2 * draw.lengths(draw.size())
    total = int(lengths.sum())
    return {"t_in": lengths, "shape": draw.choice([None, [total], [2, total // 2]])}


def ranges_into(output, **arguments):
    result = ranges(**arguments)
    return output.resize_(result.shape).copy_(result)


@case("lengths_range_out", reference=ranges_into, waits=has_no_shape)
def _(draw):
    arguments = lengths_and_shape(draw)
    total = int(arguments["t_in"].sum())
    # A tracer cannot resize its input.
    if draw.plain:
        return {"output": draw.ints(9, total), **arguments, "shape": [total]}
    return {"output": draw.ints(9, draw.choice([0, 3, total])), **arguments}


@case("invert_permute", reference=lambda permute: permute.argsort().to(permute.dtype))
def _(draw):
    return {"permute": draw.permutation(draw.size(20))}


def expanded(permute, input_offset, output_offset, output_size):
    bags = bags_of(torch.arange(int(input_offset[-1])), input_offset.diff())
    return input_offset.new_tensor([at for i in permute for at in bags[i].tolist()])


@case("expand_into_jagged_permute", reference=expanded)
def _(draw):
    count = draw.size()
    lengths = draw.lengths(count)
    permute = draw.ints(count, count) if draw.flag() else draw.permutation(count)
    output_offset = offsets_of(lengths[permute.long()])
    return {
        "permute": permute,
        "input_offset": offsets_of(lengths),
        "output_offset": output_offset,
        "output_size": int(output_offset[-1]),
    }
